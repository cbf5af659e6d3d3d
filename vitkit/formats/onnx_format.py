"""A model as an ONNX graph: `pixel_values` in, `logits` out, with any batch size."""

import importlib
import json
import logging
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ..support.machine import cores
from .runtime import import_onnxruntime

if TYPE_CHECKING:  # Running a graph needs no transformers.
    from ..modeling import ViTForImageClassification


class _Outputs(nn.Module):
    def __init__(self, model: "ViTForImageClassification", count: int) -> None:
        super().__init__()
        self.model, self.count = model, count

    def forward(self, pixel_values: Tensor) -> tuple[Tensor, ...]:
        outputs = self.model.outputs(pixel_values)
        return (outputs.logits, outputs.pooled)[: self.count]


def require_onnx(to_write: bool = True) -> None:
    try:
        import_onnxruntime()  # First, so that no exporter imports it with its telemetry on.
        for module in ("onnx", "onnxscript") if to_write else ():
            importlib.import_module(module)
    except ImportError:
        raise ImportError(
            "ONNX and int8 need the extra vitkit[onnx]; run `pip install onnx onnxscript onnxruntime`"
        ) from None


def to_onnx(
    model: "ViTForImageClassification", any_batch: bool = True, card: str | None = None, with_pooled: bool = False
) -> bytes:
    """The graph, with the labels, preprocessing and card in its metadata. Without `any_batch` it takes one image."""
    require_onnx()
    if sum(tensor.nbytes for tensor in model.state_dict().values()) > 2**31 - 2**24:
        raise NotImplementedError("more than 2 GB of weights in one file")
    processor, outputs = model.image_processor, ["logits", "pooled"] if with_pooled else ["logits"]
    example = torch.zeros(2 if any_batch else 1, processor.num_channels, *processor.output_size)
    exporter = logging.getLogger("torch.onnx")
    level = exporter.level
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # About torch's own internals.
            exporter.setLevel(logging.ERROR)
            program = torch.onnx.export(
                _Outputs(model, len(outputs)).eval(),
                (example,),
                input_names=["pixel_values"],
                output_names=outputs,
                dynamic_shapes=({0: "batch"},) if any_batch else None,
                opset_version=20,  # The first with a Gelu operator.
                verbose=False,
            )
    finally:
        exporter.setLevel(level)
    assert program is not None
    for node in program.model.graph:
        node.metadata_props.clear()  # Stack traces, with this machine's paths.
    notes = {
        "labels": model.config.labels,
        "problem_type": model.config.problem_type,
        "preprocessing": processor.settings(),
    }
    program.model.metadata_props.update({name: json.dumps(value) for name, value in notes.items()})
    program.model.doc_string = card
    return bytes(program.model_proto.SerializeToString())


def open_session(graph: bytes | Path, threads: int = 0) -> Any:
    require_onnx(to_write=False)
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads or cores(), 3
    try:
        return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's errors share no base class.
        name = graph if isinstance(graph, Path) else "the ONNX graph"
        raise OSError(f"{name} is truncated or damaged ({error}); copy or make it again") from error
