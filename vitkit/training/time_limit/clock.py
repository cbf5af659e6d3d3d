"""How much of a time limit is left, and how long each piece of work will take on this machine."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch

from ...features.variant import Variant
from ...heads.features import MOST_WHOLE_ROWS
from ...support.machine import fast_half_precision
from ..methods.stored_tokens import first_tuned_block

_SAFETY = 1.1  # times every estimate
_SECONDS_TO_LOAD, _SECONDS_TO_SAVE = 3.0, 6.0
# A training step, in forward passes of the same tokens: the backward pass, the optimiser, and weights not packed.
# With bf16 both are quicker, the forward pass more so.
_STEP_COST, _HALF_PRECISION_STEP_COST = 4.0, 4.5


class OutOfTime(Exception):
    pass


@dataclass
class Clock:
    minutes: float
    started: float  # by `time.monotonic`
    device: torch.device
    _latest_rate: float = math.inf  # multiply-adds a second
    _rates: dict[str, float] = field(default_factory=dict)  # by backbone, since a wide one is more efficient

    @property
    def used(self) -> float:
        return time.monotonic() - self.started

    @property
    def left(self) -> float:
        return 60 * self.minutes - self.used - _SECONDS_TO_SAVE

    def require_time(self) -> None:
        if self.left < -0.04 * 60 * self.minutes:  # Work that is nearly done is worth a little of the 10% allowed.
            raise OutOfTime

    @contextmanager
    def paused(self) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        finally:
            self.started += time.monotonic() - start

    def time_encoding(self, variant: Variant, seconds_per_image: float) -> None:
        self._rates[variant.backbone] = self._latest_rate = variant.cost / seconds_per_image

    def encoding(self, variant: Variant, images: int, speedup: float = 1.0) -> float:
        """Seconds, with loading the model."""
        return images * self.per_image(variant) / speedup + _SECONDS_TO_LOAD

    def per_image(self, variant: Variant) -> float:
        return _SAFETY * variant.cost / self._rates.get(variant.backbone, self._latest_rate)

    def images_per_second(self, variant: Variant) -> float:
        return _SAFETY / self.per_image(variant)

    def solving(self, rows: int) -> float:
        rows = min(rows, MOST_WHOLE_ROWS)
        return _SAFETY * 45 * rows**2 * (rows + 1000) / self._latest_rate

    def tuning(self, variant: Variant, images: int, epochs: int) -> float:
        """Seconds to tune the last blocks once, and to fit the head before."""
        step = _HALF_PRECISION_STEP_COST if fast_half_precision(self.device) else _STEP_COST
        passes = epochs * step + 2.5
        tuned = replace(variant, depth=variant.depth - first_tuned_block(variant.config))
        return images * passes * self.per_image(tuned) + self.solving(images * len(variant.views))
