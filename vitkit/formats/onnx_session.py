"""Open a graph in ONNX Runtime. This needs no torch."""

import importlib
from pathlib import Path
from typing import Any

from ..support.machine import cores
from .runtime import import_onnxruntime


def require_onnx(to_write: bool = True) -> None:
    try:
        import_onnxruntime()  # First, so that no exporter imports it with its telemetry on.
        for module in ("onnx", "onnxscript") if to_write else ():
            importlib.import_module(module)
    except ImportError:
        raise ImportError(
            "ONNX and int8 need the extra vitkit[onnx]; run `pip install onnx onnxscript onnxruntime`"
        ) from None


def open_session(graph: bytes | Path, threads: int = 0, file: Path | None = None) -> Any:
    """`file` is where bytes came from."""
    require_onnx(to_write=False)
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads or cores(), 3
    try:
        return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's errors share no base class.
        name = graph if isinstance(graph, Path) else file or "the ONNX graph"
        raise OSError(f"{name} is truncated or damaged ({error}); copy or make it again") from error
