"""Choose among heads by their left-out answers, and score that choice without flattering it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

FEW_MISTAKES = 0.15  # Below this log loss an image, nothing that is less sturdy can show that it is better.
_FOLDS = 10


@dataclass(frozen=True)
class OutOfFold:
    logits: Tensor  # (images, classes), left out
    losses: Tensor  # (images,), times any handicap

    def with_handicap(self, factor: float) -> "OutOfFold":
        """A hundred images are a noisy judge, so one that is usually worse must win by this factor."""
        return OutOfFold(self.logits, self.losses * factor)

    def only(self, images: np.ndarray) -> "OutOfFold":
        return OutOfFold(self.logits[images], self.losses[images])

    @property
    def loss(self) -> float:
        return float(self.losses.sum())


def cross_selected(candidates: Sequence[OutOfFold], groups: np.ndarray) -> Tensor:
    """Each image's logits from the candidate that the other images would choose.

    The winner's own are too good, since it won partly by luck on these very images.
    """
    folds = torch.from_numpy(np.unique(groups, return_inverse=True)[1] % _FOLDS)
    logits = torch.empty_like(candidates[0].logits)
    for fold in folds.unique():
        inside = folds == fold
        chosen = min(candidates, key=lambda candidate: float(candidate.losses[~inside].sum()))
        logits[inside] = chosen.logits[inside]
    return logits
