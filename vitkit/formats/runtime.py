"""ONNX Runtime, which reports to its maker unless it is told not to. Import it through here, and nowhere else."""

import importlib
import os
from types import ModuleType


def import_onnxruntime() -> ModuleType:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It is read once, as the library starts.
    onnxruntime = importlib.import_module("onnxruntime")
    onnxruntime.disable_telemetry_events()  # For Windows' own tracing, and a program that has imported it before.
    return onnxruntime
