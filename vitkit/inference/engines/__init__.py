"""Ways to run a model, one to a file. Each turns a batch of uint8 pixels into float32 arrays."""

from collections.abc import Callable, Iterator, Sequence
from itertools import repeat
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

_ABSENT = np.empty(0, np.float32)


class EngineOutputs(NamedTuple):
    """Of a batch, or without that dimension of one image. What an engine does not compute is empty."""

    logits: np.ndarray = _ABSENT  # (batch, labels)
    pooled: np.ndarray = _ABSENT  # (batch, `pooled_width`)
    summaries: np.ndarray = _ABSENT  # (batch, *`summary_shape`)
    patches: np.ndarray = _ABSENT  # (batch, *`patches_shape`)
    tokens: np.ndarray = _ABSENT  # (batch, tokens, width), as they enter some block

    @classmethod
    def of_tensors(cls, **tensors: "Tensor") -> "EngineOutputs":
        return cls(**{name: each.float().cpu().numpy() for name, each in tensors.items()})

    @classmethod
    def joined(cls, batches: Sequence["EngineOutputs"]) -> "EngineOutputs":
        return batches[0] if len(batches) == 1 else cls(*map(np.concatenate, zip(*batches, strict=True)))

    def map(self, function: Callable[[np.ndarray], np.ndarray]) -> "EngineOutputs":
        return EngineOutputs(*(function(each) if each.size else each for each in self))

    @property
    def size(self) -> int:
        """The images of a batch."""
        return max(map(len, self))

    def rows(self) -> Iterator["EngineOutputs"]:
        return map(EngineOutputs, *(each if each.size else repeat(_ABSENT, self.size) for each in self))


class Engine(Protocol):
    device: str  # as torch names it
    batch_size: int

    def __call__(self, pixels: np.ndarray) -> EngineOutputs: ...


def usual_batch_size(tokens: int, device: str) -> int:
    """For images of this many tokens. On a CPU, a batch whose activations stay in the cache beats a larger one."""
    return max(1, (1050 if device == "cpu" else 25_000) // tokens)
