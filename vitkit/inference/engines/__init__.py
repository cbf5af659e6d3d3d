"""Ways to run a model, one to a file. Each turns a batch of uint8 pixels into float32 outputs on the host."""

from typing import Protocol

import torch
from torch import Tensor


class Engine(Protocol):
    device: torch.device
    batch_size: int

    def __call__(self, pixels: Tensor) -> Tensor: ...


def usual_batch_size(tokens: int, device: torch.device) -> int:
    """For images of this many tokens. On a CPU, a batch whose activations stay in the cache beats a larger one."""
    return max(1, (1050 if device.type == "cpu" else 25_000) // tokens)
