"""The fastest engine for a model. torch is imported only if it is to do the work."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ...formats.arrays import NetworkArrays
from ...formats.network_graph import ANSWERS, Wanted
from ...preprocessor import Preprocessor
from . import Engine, openvino
from .onnx_runtime import OnnxEngine

if TYPE_CHECKING:
    from ...network import Network


def engine_for(
    model: "Network | NetworkArrays",
    device: str,
    precision: str = "fp32",
    compile: bool = False,
    batch_size: int | None = None,
    wanted: Wanted = ANSWERS,
) -> Engine:
    """The arguments are those of `TorchEngine`, and the model may be changed in place."""
    if not compile and openvino.suits(model, device, precision, wanted):
        arrays = model if isinstance(model, NetworkArrays) else NetworkArrays.of(model)
        return openvino.OpenVinoEngine(arrays, precision, batch_size, wanted)
    from .pytorch import TorchEngine

    network = model.in_torch() if isinstance(model, NetworkArrays) else model
    return TorchEngine(network, device, precision, compile, batch_size, wanted)


def int8_engine(
    graph: bytes, processor: Preprocessor, batch_size: int | None = None, file: Path | None = None
) -> Engine:
    """`file` is where the graph came from."""
    return OnnxEngine(graph, processor, batch_size, file)


def warm_up(engine: Engine, pixels: np.ndarray) -> None:
    """Bring it to its full speed, before it is timed or has to answer quickly. A few images are enough."""
    if isinstance(engine, openvino.OpenVinoEngine):
        engine.compile()
    engine(pixels)
