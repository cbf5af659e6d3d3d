"""Ways to run a model, one to a file. Each turns a batch of uint8 pixels into float32 outputs on the host."""

from collections.abc import Callable, Iterator, Sequence
from itertools import repeat
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

_ABSENT = torch.empty(0)


class EngineOutputs(NamedTuple):
    """Of a batch, or without that dimension of one image. What an engine does not compute is empty."""

    logits: Tensor = _ABSENT  # (batch, labels)
    pooled: Tensor = _ABSENT  # (batch, `pooled_width`)
    summaries: Tensor = _ABSENT  # (batch, *`summary_shape`)
    patches: Tensor = _ABSENT  # (batch, *`patches_shape`)
    tokens: Tensor = _ABSENT  # (batch, tokens, width), as they enter some block

    @classmethod
    def joined(cls, batches: Sequence["EngineOutputs"]) -> "EngineOutputs":
        return batches[0] if len(batches) == 1 else cls(*map(torch.cat, zip(*batches, strict=True)))

    def map(self, function: Callable[[Tensor], Tensor]) -> "EngineOutputs":
        return EngineOutputs(*(function(each) if each.numel() else each for each in self))

    @property
    def size(self) -> int:
        """The images of a batch."""
        return max(map(len, self))

    def rows(self) -> Iterator["EngineOutputs"]:
        return map(EngineOutputs, *(each if each.numel() else repeat(_ABSENT, self.size) for each in self))


class Engine(Protocol):
    device: torch.device
    batch_size: int

    def __call__(self, pixels: Tensor) -> EngineOutputs: ...


def usual_batch_size(tokens: int, device: torch.device) -> int:
    """For images of this many tokens. On a CPU, a batch whose activations stay in the cache beats a larger one."""
    return max(1, (1050 if device.type == "cpu" else 25_000) // tokens)
