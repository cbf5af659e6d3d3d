"""Survive running out of memory, by cutting batches into smaller pieces."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from torch import Tensor

from .engines import EngineOutputs

T = TypeVar("T")
_MESSAGES = "out of memory", "outofmemory", "can't allocate memory", "not enough memory", "bad_alloc"
logger = logging.getLogger("vitkit")


@dataclass
class MemoryGuard:
    may_retry: bool = True
    pieces: int = 1  # into how many the work must cut its batch

    def in_pieces(self, function: Callable[[Tensor], EngineOutputs], batch: Tensor) -> EngineOutputs:
        return self.run(lambda: EngineOutputs.joined([function(each) for each in batch.chunk(self.pieces)]), len(batch))

    def run(self, work: Callable[[], T], batch_size: int) -> T:
        """Do the work, doubling `pieces` and trying again for as long as memory runs out."""
        while True:
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                if not (isinstance(error, MemoryError) or any(each in repr(error).lower() for each in _MESSAGES)):
                    raise
                if self.pieces >= batch_size or not self.may_retry:
                    raise MemoryError(
                        f"out of memory at a batch of {math.ceil(batch_size / self.pieces)}; "
                        "choose a smaller model, image size or batch, or another --device"
                    ) from error
            self.pieces *= 2
            smaller = math.ceil(batch_size / self.pieces)
            logger.warning(f"out of memory; retrying with a smaller batch of {smaller}, in {self.pieces} parts")
