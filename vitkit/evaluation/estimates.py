"""A regression's answers for some images, beside their true values."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ..data.splits import Split
from ..quantity import Quantity
from ..results.scores import Basis, Errors

_TWO_SIDED_95 = 1.96


@dataclass(frozen=True)
class Estimates:
    images: Split  # with their values
    predicted: np.ndarray  # (images,)
    quantity: Quantity | None  # A model from `Trainer` has none, and so no interval.
    basis: Basis

    @property
    def truth(self) -> np.ndarray:
        return np.asarray(self.images.values)

    @property
    def misses(self) -> np.ndarray:
        return abs(self.predicted - self.truth)

    @property
    def are_covered(self) -> np.ndarray:
        assert self.quantity is not None
        low, high = self.quantity.intervals(self.predicted).T
        return (low <= self.truth) & (self.truth <= high)

    @cached_property
    def errors(self) -> Errors:
        """The images of one group tend to err together, so the interval counts groups."""
        truth, count, mae = self.truth, len(self.images), float(self.misses.mean())
        groups = np.arange(count) if self.images.groups is None else self.images.groups
        by_group = np.bincount(np.unique(groups, return_inverse=True)[1], self.misses - mae)
        half = _TWO_SIDED_95 * float(np.linalg.norm(by_group)) / count
        coverage = float(self.are_covered.mean()) if self.quantity else None
        median_mae = float(abs(truth - np.median(truth)).mean())
        return Errors(mae, (max(0.0, mae - half), mae + half), median_mae, count, coverage, self.basis)

    @cached_property
    def answers(self) -> list[dict[str, Any]]:
        rows = enumerate(zip(self.truth.tolist(), self.predicted.tolist(), strict=True))
        return [{"file": self.images.describe(i), "label": true, "predicted": said} for i, (true, said) in rows]
