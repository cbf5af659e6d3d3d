"""Time a variant against the exact model."""

import statistics
import time
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..inference.engines import Engine
from ..inference.engines.choice import warm_up
from ..inference.engines.workers import worker_count

_ROUNDS, _LEAST_SECONDS = 3, 0.25


class Runner(NamedTuple):
    engine: Engine
    pixels: Tensor  # a few images, at the engine's size

    def rate(self) -> float:
        """Images a second. A CPU is at work with an image a core, and a longer turn would tell little more."""
        size = self.engine.batch_size
        if self.engine.device.type == "cpu":
            size = min(size, worker_count())
        batch = self.pixels[torch.arange(size) % len(self.pixels)]
        start, count = time.perf_counter(), 0
        while time.perf_counter() - start < _LEAST_SECONDS:
            self.engine(batch)
            count += size
        return count / (time.perf_counter() - start)


def race(variant: Runner, exact: Runner) -> dict[str, Any]:
    """Time the two in turns, so that a change in the machine's load falls on both. The exact one is warm already."""
    is_exact = variant.engine is exact.engine
    warm_up(variant.engine, variant.pixels[:2])
    own, exact_rates = [], []
    for _ in range(_ROUNDS):
        own.append(variant.rate())
        exact_rates.append(own[-1] if is_exact else exact.rate())
    ratios = sorted(rate / base for rate, base in zip(own, exact_rates, strict=True))
    return {
        "images_per_second": statistics.median(own),
        "speed_range": (min(own), max(own)),
        # Other work only ever slows a round down, and not both alike, so the best rounds are compared.
        "speedup": max(own) / max(exact_rates),
        "faster": ratios[1] > 1.03,  # in all rounds but one, and by more than noise
    }
