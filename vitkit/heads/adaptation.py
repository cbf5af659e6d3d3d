"""Decide how far a head may follow its own guesses about photos from another scene.

Self-training takes every class to be there. A batch of mostly one class would be torn apart, so the old head keeps all
of its say unless the batch is as varied as a mix. Where the photos have not moved as a whole, guesses lose as often as
they win.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.optimize import nnls

from .ridge import Linear, Problem
from .self_training import means_by_class, self_trained

_FEWEST_PHOTOS, _FEWEST_A_CLASS, _ENOUGH_A_CLASS = 20, 2, 7
_FEWEST_FOR_TWO_CLASSES = 60  # Their logits vary in one direction, so fewer cannot tell one class from a mix.
_MOST_SAY = 0.75
_ONE_CLASS, _A_MIX = 1.05, 1.4  # the variance of a batch's logits, over that within a class
# A new scene widens a single class too. So that variance must also be as near a mix's as a class's, by their ratios.
_NEARER_ONE_CLASS, _NEARER_A_MIX = 0.75, 0.9
_CORE = 0.88  # of a batch. If nine tenths are of one class, the others lie outside it.
_MOVED = 3.0  # times what sampling explains


@dataclass(frozen=True)
class Seen:
    """Some images, as a head has met them."""

    vectors: np.ndarray  # centred on the labelled images, whose mean squared length is 1
    logits: np.ndarray  # for labelled images, the left-out ones of those that are scored

    @property
    def levels(self) -> np.ndarray:
        """The logits, less each image's mean."""
        return self.logits - self.logits.mean(1, keepdims=True)


@dataclass(frozen=True)
class Adaptation:
    """The new logits are `linear(vectors) + old_share * old_logits`."""

    linear: Linear
    old_share: float
    left_out: np.ndarray  # of the labelled images

    @classmethod
    def fit(cls, known: Seen, problem: Problem, new: Seen) -> "Adaptation | str":
        """Or why the head is better left as it is. `problem` has the known vectors' rows."""
        ids, classes = problem.truth.argmax(1), len(problem.counts)
        fewest = _FEWEST_FOR_TWO_CLASSES if classes == 2 else max(_FEWEST_PHOTOS, _FEWEST_A_CLASS * classes)
        if len(new.vectors) < fewest:
            return f"that needs at least {fewest} of them"
        if not problem.counts.all():
            return "a class has no labelled photo, and would be lost"
        spaces = (known.vectors[problem.scored], new.vectors), (known.levels, new.levels)
        if not any(_has_moved(before, ids, after) for before, after in spaces):
            return "on average they are much like the labelled ones; only labels for a few of them would help"
        if not (say := _say_of_guesses(known, ids, new)):
            return "they seem to be mostly of one class, or to hold classes that the model lacks"

        linear, left_out, offset = self_trained(known.vectors, problem, new.vectors)
        temperature, _ = problem.calibrate(left_out)
        left_out = say * left_out / temperature + (1 - say) * known.logits
        sharper, shifts = problem.calibrate(left_out)
        scale = say / temperature / sharper
        shifts = shifts - scale * offset
        linear = Linear(scale * linear.weight, scale * linear.bias + shifts)
        return cls(linear, (1 - say) / sharper, left_out / sharper + shifts)

    def applied(self, old: Linear) -> Linear:
        """`old` reads the same vectors, and perhaps more features after them."""
        weight = self.old_share * old.weight
        weight[:, : self.linear.weight.shape[1]] += self.linear.weight
        return Linear(weight, self.old_share * old.bias + self.linear.bias)


def _say_of_guesses(known: Seen, ids: np.ndarray, new: Seen) -> float:
    """From 0 up. Unrelated pictures vary more in every way, which does not count."""
    members = [known.levels[ids == each] for each in np.unique(ids)]
    within = float(np.mean([_spread(each) for each in members if len(each) > 1] or [math.inf]))
    variance, midway = _spread(new.levels), math.sqrt(within * _spread(known.levels))
    widening = max(1, new.vectors.var(0).sum() / known.vectors.var(0).sum())
    is_a_mix = min(
        np.interp(variance / widening / max(within, 1e-9), (_ONE_CLASS, _A_MIX), (0, 1)),
        np.interp(variance / max(midway, 1e-9), (_NEARER_ONE_CLASS, _NEARER_A_MIX), (0, 1)),
    )
    return float(_MOST_SAY * is_a_mix * min(1, len(new.vectors) / len(members) / _ENOUGH_A_CLASS))


def _spread(levels: np.ndarray) -> float:
    """The variance, without the few rows that lie farthest out."""
    distances = np.square(levels - np.median(levels, axis=0)).sum(1)
    return float(levels[np.argsort(distances)[: math.ceil(_CORE * len(levels))]].var(0, ddof=1).sum())


def _has_moved(known: np.ndarray, ids: np.ndarray, new: np.ndarray) -> bool:
    """Whether the new mean is none that other shares of the classes would give."""
    means, counts = means_by_class(known, ids), np.unique(ids, return_counts=True)[1]
    offsets = means - new.mean(0)
    shares = nnls(np.vstack([offsets.T, np.ones(len(means))]), np.append(np.zeros(known.shape[1]), 1))[0]
    shares /= shares.sum()  # The point of the means' hull that is nearest
    within = np.square(known - means[np.unique(ids, return_inverse=True)[1]]).sum() / max(len(ids) - len(means), 1)
    return bool(np.square(shares @ offsets).sum() > _MOVED * within * (1 / len(new) + (1 / counts).mean()))
