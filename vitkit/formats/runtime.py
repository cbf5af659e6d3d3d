"""ONNX Runtime and OpenVINO, which report to their makers by default. Import them through here, and nowhere else."""

import importlib
import os
import sys
from types import ModuleType
from typing import Any

_CONVERTER = "openvino.tools.ovc"


def import_onnxruntime() -> ModuleType:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It is read once, as the library starts.
    onnxruntime = importlib.import_module("onnxruntime")
    onnxruntime.disable_telemetry_events()  # For Windows' own tracing, and a program that has imported it before.
    return onnxruntime


def import_openvino() -> ModuleType:
    """Without its model converter, which holds all of its telemetry and sends a report as soon as it is imported."""
    if "openvino" in sys.modules:
        return importlib.import_module("openvino")
    sys.modules[_CONVERTER] = None  # type: ignore[assignment]  # Its import then fails, which OpenVINO allows.
    try:
        openvino = importlib.import_module("openvino")
    finally:
        del sys.modules[_CONVERTER]
    vars(openvino).setdefault("__getattr__", _converter_on_demand)
    return openvino


def _converter_on_demand(name: str) -> Any:
    """For a program that uses OpenVINO itself, after vitkit."""
    if name != "convert_model":
        raise AttributeError(f"module 'openvino' has no attribute {name!r}")
    return importlib.import_module(_CONVERTER).convert_model
