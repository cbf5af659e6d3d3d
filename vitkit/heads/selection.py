"""Choose among heads by their left-out answers, and score that choice without flattering it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

FEW_MISTAKES = 0.15  # Below this log loss an image, nothing that is less robust can show that it is better.
_FOLDS = 10


@dataclass(frozen=True)
class OutOfFold:
    """Each image's answer by a fit that never saw its group."""

    logits: np.ndarray  # (images, classes)
    losses: np.ndarray  # (images,): weighted, with any handicap; 0 where an answer says nothing

    @property
    def loss(self) -> float:
        return float(self.losses.mean())

    def with_handicap(self, factor: float, allowance: float = 0.0) -> "OutOfFold":
        """A hundred images are a noisy judge, so one that is usually worse must win by this factor."""
        return OutOfFold(self.logits, self.losses * factor - allowance)


def cross_selected(candidates: Sequence[OutOfFold], groups: np.ndarray) -> np.ndarray:
    """Each image's logits from the candidate that the other images would choose.

    The winner's own are too good, since it won partly by luck on these very images.
    """
    folds = np.unique(groups, return_inverse=True)[1] % _FOLDS
    logits = np.empty_like(candidates[0].logits)
    for fold in np.unique(folds):
        inside = folds == fold
        chosen = min(candidates, key=lambda candidate: candidate.losses[~inside].sum())
        logits[inside] = chosen.logits[inside]
    return logits
