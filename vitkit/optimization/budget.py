"""How much accuracy a candidate loses against the exact model, and how much it may lose on new images."""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit

from ..evaluation.paired import paired_difference
from ..heads.tasks import Classification
from ..results.optimization import Loss

_SOFTNESS = 0.5  # in logits: an answer this near to changing counts as partly changed
_STANDARD_ERRORS = 1.5  # A one-sided 93%, since there is more than one try at 90%.
_UNSEEN_CHANGES = 0.5  # Where no answer has changed yet, some still may.


@dataclass(frozen=True)
class Reference:
    """The exact model's answers, as if it had learnt from none of the images."""

    task: Classification
    logits: np.ndarray
    labels: np.ndarray | None
    groups: np.ndarray

    def __getitem__(self, rows: np.ndarray) -> "Reference":
        labels = None if self.labels is None else self.labels[rows]
        return Reference(self.task, self.logits[rows], labels, self.groups[rows])

    @property
    def _truth(self) -> np.ndarray:
        return self.task.decide(self.logits).astype(np.float32) if self.labels is None else self.labels

    def loss(self, logits: np.ndarray) -> Loss:
        """As `evaluate --against` finds it. The bound is its interval's far end, without the luck in a gain."""
        was_right, is_right = (self.task.is_right(each, self._truth) for each in (self.logits, logits))
        test = paired_difference(was_right.astype(int) - is_right, self.groups)
        drop, low, high = (100 * each for each in (test.difference, *test.difference_interval))
        changed = 100 * float((self.task.decide(logits) != self.task.decide(self.logits)).any(1).mean())
        accuracy = None if self.labels is None else float(is_right.mean())
        luck = min(max(-drop, 0), _STANDARD_ERRORS * (high - drop) / 1.96)
        return Loss(len(logits), changed, drop, (low, high), max(high + luck, 0), accuracy)

    def rounding_loss(self, moves: np.ndarray, are_given: bool) -> Loss:
        """Of a lower precision, which moves the logits only a little. A count could not vouch for that on few images.

        So an answer counts by how close it is to being wrong. And since rounding knows nothing of the labels, and
        might as well have gone the other way, both ways count. Answers that `are_given` must fit by their count too.
        """
        before, after, opposite = (self.task.margins(self.logits + sign * moves, self._truth) for sign in (0, 1, -1))
        sizes = np.tanh(np.abs(after - before) / (2 * _SOFTNESS))  # what each move would cost on the boundary
        if self.labels is None:  # A change counts whole, so it is the chance of one that shrinks with the move.
            losses, unseen = np.mean([after < 0, opposite < 0], axis=0), sizes.mean()
        else:
            losses = soft_rightness(before) - (soft_rightness(after) + soft_rightness(opposite)) / 2
            unseen = np.square(sizes).mean()
        drop = 100 * float(losses.mean())
        error = 100 * math.sqrt(len(losses) * losses.var() + _UNSEEN_CHANGES * unseen) / len(losses)
        counted, bound = self.loss(self.logits + moves), drop + _STANDARD_ERRORS * error
        if are_given:
            return replace(counted, most_drop=max(counted.drop, bound))
        return replace(counted, drop=drop, interval=(drop - 1.96 * error, drop + 1.96 * error), most_drop=bound)


def soft_rightness(margins: np.ndarray) -> np.ndarray:
    """From 0 to 1. Its mean varies far less between samples than the share of right answers does."""
    return expit(margins / _SOFTNESS)
