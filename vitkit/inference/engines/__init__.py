"""Ways to run a model, one to a file. Each turns a batch of uint8 pixels into float32 outputs on the host."""

from typing import Protocol

import torch
from torch import Tensor

from ...image_processing import VitkitImageProcessor


class Engine(Protocol):
    device: torch.device
    batch_size: int

    def __call__(self, pixels: Tensor) -> Tensor: ...


def usual_batch_size(tokens: int, device: torch.device) -> int:
    """For images of this many tokens. On a CPU, a batch whose activations stay in the cache beats a larger one."""
    return max(1, (600 if device.type == "cpu" else 25_000) // tokens)


def normalisation(processor: VitkitImageProcessor, device: torch.device) -> tuple[Tensor, Tensor]:
    """The offset and gain, each (channels, 1, 1), that turn 0-255 pixels into the model's input."""
    black = torch.zeros(processor.num_channels, 1, 1, device=device)
    offset = processor.standardize(black)
    return offset, (processor.standardize(black + 255) - offset) / 255
