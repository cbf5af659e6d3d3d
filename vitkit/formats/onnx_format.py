"""A model as an ONNX graph: `pixel_values` in, `logits` out."""

import json
import logging
import warnings
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from ..network import Network
from .arrays import NetworkArrays
from .network_graph import NetworkGraph
from .onnx_session import require_onnx

if TYPE_CHECKING:  # Running a graph needs no transformers.
    from ..modeling import ViTForImageClassification


class _Outputs(nn.Module):
    def __init__(self, model: "ViTForImageClassification", names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, pixel_values: Tensor) -> tuple[Tensor, ...]:
        outputs = self.model.outputs(pixel_values)
        return tuple(getattr(outputs, name) for name in self.names)


def to_onnx(model: "ViTForImageClassification", card: str | None = None, with_pooled: bool = False) -> bytes:
    """For any runtime and batch size, with the labels, preprocessing and card in its metadata."""
    require_onnx()
    require_one_file(model)
    processor, names = model.image_processor, ["logits", "pooled"] if with_pooled else ["logits"]
    example = torch.zeros(2, processor.num_channels, *processor.output_size)
    exporter = logging.getLogger("torch.onnx")
    level = exporter.level
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # About torch's own internals.
            exporter.setLevel(logging.ERROR)
            program = torch.onnx.export(
                _Outputs(model, names).eval(),
                (example,),
                input_names=["pixel_values"],
                output_names=names,
                dynamic_shapes=({0: "batch"},),
                opset_version=20,  # The first with a Gelu operator.
                verbose=False,
            )
    finally:
        exporter.setLevel(level)
    assert program is not None
    for node in program.model.graph:
        node.metadata_props.clear()  # Stack traces, with this machine's paths.
    program.model.metadata_props.update(notes_of(model))
    program.model.doc_string = card
    return bytes(program.model_proto.SerializeToString())


def to_engine_graph(model: NetworkArrays) -> bytes:
    """For an `Int8Model`: one image in, and its `logits` and `pooled` vector out. Layers may be quantised."""
    require_onnx()
    require_one_file(model)
    return NetworkGraph(model).graph.serialised(notes_of(model))


def require_one_file(model: Network | NetworkArrays) -> None:
    tensors = model.tensors if isinstance(model, NetworkArrays) else model.state_dict()
    if sum(tensor.nbytes for tensor in tensors.values()) > 2**31 - 2**24:
        raise NotImplementedError("more than 2 GB of weights in one file")


def notes_of(model: Network | NetworkArrays) -> dict[str, str]:
    notes = {
        "labels": model.config.labels,
        "problem_type": model.config.problem_type,
        "preprocessing": model.image_processor.settings(),
    }
    notes |= {"measured": model.config.measured} if model.config.measured else {}
    return {name: json.dumps(value) for name, value in notes.items()}
