"""What a regression model measures: from its head's output to a value, and from a value to its interval."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

COVERAGE = 0.9  # of an interval
ROOTS = 1, 2, 4
SNAPS = 2  # Each draws a value nearer to a whole number.
SNAPPED_SHARE = 0.9  # The rest keeps the order of any two values, so that errors do not tie at a whole grade.


@dataclass(frozen=True)
class Quantity:
    root: int = 1  # The head gives this root of the value.
    snaps: bool = False  # to grades
    least: float | None = None
    most: float | None = None
    margin: float = 0.0  # half of an interval, on the head's scale
    unit: str = ""

    def __post_init__(self) -> None:
        if self.root not in ROOTS or not self.margin >= 0 or not self.bounds[0] < self.bounds[1]:
            raise ValueError("a quantity needs a root of 1, 2 or 4, a margin from 0 up, and its least below its most")

    @property
    def bounds(self) -> tuple[float, float]:
        return -math.inf if self.least is None else self.least, math.inf if self.most is None else self.most

    def scaled(self, values: np.ndarray) -> np.ndarray:
        """On the head's scale. A value that the head was not fitted to may be negative."""
        return np.sign(values) * abs(values) ** (1 / self.root)

    def unscaled(self, outputs: Any) -> Any:
        return outputs if self.root == 1 else outputs.clip(0) ** self.root

    def values(self, outputs: Any, library: Any = np) -> Any:
        """`library` is numpy or torch, whichever the head's outputs are of."""
        values = snapped = self.unscaled(outputs)
        if self.snaps:
            for _ in range(SNAPS):
                snapped = snapped - library.sin(math.tau * snapped) / math.tau
            values = values + SNAPPED_SHARE * (snapped - values)
        return values if self.least is self.most is None else values.clip(self.least, self.most)

    def intervals(self, values: np.ndarray) -> np.ndarray:
        """(..., 2): where the true value lies, nine times in ten."""
        ends = self.scaled(values.astype(float))[..., None] + [-self.margin, self.margin]
        return self.unscaled(ends).clip(*self.bounds)

    def estimate(self, value: float) -> dict[str, Any]:
        """The keys that it adds to an answer."""
        return {"value": value, "interval": self.intervals(np.array(value)).tolist()}
