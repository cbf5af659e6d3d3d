"""The fastest engine for a model."""

import torch
from torch import Tensor

from ...network import Network
from . import Engine, openvino
from .pytorch import TorchEngine


def engine_for(
    model: Network,
    device: torch.device,
    precision: str = "fp32",
    compile: bool = False,
    batch_size: int | None = None,
    *,
    features_only: bool = False,
    tokens_before: int | None = None,
) -> Engine:
    """The arguments are those of `TorchEngine`, and the model may be changed in place."""
    if not compile and openvino.suits(model, device, precision):
        return openvino.OpenVinoEngine(
            model, precision, batch_size, features_only=features_only, tokens_before=tokens_before
        )
    return TorchEngine(
        model, device, precision, compile, batch_size, features_only=features_only, tokens_before=tokens_before
    )


def warm_up(engine: Engine, pixels: Tensor) -> None:
    """Bring it to its full speed, before it is timed or has to answer quickly. A few images are enough."""
    if isinstance(engine, openvino.OpenVinoEngine):
        engine.compile()
    engine(pixels)
