"""The fastest engine for a model. torch is imported only if it is to do the work."""

from typing import TYPE_CHECKING

import numpy as np

from ...formats.arrays import NetworkArrays, arrays_of
from ...formats.network_graph import ANSWERS, Wanted
from . import Engine, openvino
from .onnx_runtime import Int8Model, OnnxEngine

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
    """The arguments are those of `TorchEngine`. The model stays as it is."""
    if not compile and openvino.suits(model, device, precision, wanted):
        return openvino.OpenVinoEngine(arrays_of(model), precision, batch_size, wanted)
    from .layers import light_copy
    from .pytorch import TorchEngine

    network = model.in_torch() if isinstance(model, NetworkArrays) else light_copy(model)
    return TorchEngine(network, device, precision, compile, batch_size, wanted)


def int8_engine(model: Int8Model, batch_size: int | None = None) -> Engine:
    if not (model.is_standard and openvino.suits(model, "cpu", "int8")):
        return OnnxEngine(model.graph, model.image_processor, batch_size, model.file)
    engine = openvino.OpenVinoEngine(model, "int8", batch_size)
    engine.compile()  # A damaged graph shows now.
    return engine


def warm_up(engine: Engine, pixels: np.ndarray) -> None:
    """Bring it to its full speed, before it is timed or has to answer quickly. A few images are enough."""
    if isinstance(engine, openvino.OpenVinoEngine):
        engine.compile()
    engine(pixels)
