"""How a model usually answers photos that it has not seen, and so how strange an answer or a whole batch is.

A calibrated score saturates where left-out images show few mistakes, and a photo from another scene or of another class
then scores as high as any. Two things still give it away: its logits are not those of a clean answer, and its vector
lies far from every class's mean. Only statistics of whole classes are kept, so a pushed model has them too.
"""

import math
from collections import Counter
from dataclasses import dataclass, field, fields, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..architecture import Task

FEWEST_FOR_DRIFT = 30  # photos
_FEWEST_RIGHT = 8  # left-out answers, to learn any habit from
_SHARES = torch.tensor([1.0, 0.5])  # of the misfit and the distance, in an answer's strangeness
_PRIOR_IMAGES = 3  # A class's usual values are drawn towards those of all classes, as if by this many images.
LEAST_DISTANCE, _LEAST_SPREAD = 1e-4, 1e-2
_NO_DOUBT_UP_TO = 0.8  # Past this target accuracy, each point more casts doubt on a point more of the usual photos.
# In standard deviations of strangeness: the most that one photo counts for, and what a batch's mean must pass
_MOST_STRANGENESS, _USUAL_DRIFT = 3.0, 0.25
_ONE_SIDED_95 = 1.645


@dataclass(frozen=True)
class Habits:
    means: Tensor  # (some classes, width), at unit length
    heights: Tensor  # (2,): how far a label's logit usually lies above the rest; with several labels, above and below 0
    usual: Tensor  # (classes, 2): the misfit and the log distance of right answers
    counts: Tensor  # (classes,): how many answers those come from
    weights: Tensor  # (2,): what gives the strangeness of left-out images a standard deviation of 1
    centre: Tensor  # (): and a mean of 0
    most: Tensor  # (): A stranger answer is not sure.

    @classmethod
    def of(
        cls, logits: Tensor, right: Tensor, distances: Tensor, means: Tensor, task: Task, target_accuracy: float
    ) -> "Habits | None":
        """From answers to unseen images, and their distances to the nearest mean. None if too few are right."""
        if right.sum() < _FEWEST_RIGHT:
            return None
        heights, answers = _usual_heights(logits[right], task), logits.argmax(1)
        signs = _signs(logits, distances, heights, task)
        counts = answers[right].bincount(minlength=logits.shape[1]).float()
        sums = torch.zeros(len(counts), 2).index_add_(0, answers[right], signs[right])
        usual = (sums + _PRIOR_IMAGES * signs[right].mean(0)) / (counts + _PRIOR_IMAGES)[:, None]
        excess = signs - usual[answers]
        weights = _SHARES / excess[right].std(0).clamp(min=_LEAST_SPREAD)
        weights /= (excess @ weights).std().clamp(min=_LEAST_SPREAD)
        centre = (excess @ weights).mean()
        doubted = target_accuracy - _NO_DOUBT_UP_TO
        most = (excess @ weights - centre).quantile(1 - doubted) if doubted > 0 else torch.tensor(math.inf)
        return cls(means, heights, usual, counts, weights, centre, most)

    def distances(self, pooled: Tensor) -> Tensor:
        return 1 - (F.normalize(pooled) @ self.means.T).amax(1)

    def strangeness(self, logits: Tensor, distances: Tensor, task: Task) -> Tensor:
        """Per image, in standard deviations above that of the left-out images."""
        excess = _signs(logits, distances, self.heights, task) - self.usual[logits.argmax(1)]
        return excess @ self.weights - self.centre

    def allowing(self, strangeness: float) -> "Habits":
        """For a variant of the model whose answers are that much stranger."""
        return replace(self, centre=self.centre + strangeness)

    def tensors(self) -> dict[str, Tensor]:
        return {f"habits.{each.name}": getattr(self, each.name).contiguous() for each in fields(self)}

    @classmethod
    def among(cls, tensors: dict[str, Tensor]) -> "Habits | None":
        return cls(*(tensors[f"habits.{each.name}"] for each in fields(cls))) if "habits.means" in tensors else None


def _above_the_rest(logits: Tensor) -> tuple[Tensor, Tensor]:
    """How far the top logit lies above the mean of the others; and how far each of those lies from their mean."""
    ranked = logits.sort(1, descending=True).values
    rest = ranked[:, 1:].mean(1, keepdim=True)
    return ranked[:, :1] - rest, ranked[:, 1:] - rest


def _usual_heights(logits: Tensor, task: Task) -> Tensor:
    if task is Task.MULTI_LABEL:
        return torch.stack([side[side > 0].median().nan_to_num() for side in (logits, -logits)])
    return _above_the_rest(logits)[0].median().repeat(2)


def _signs(logits: Tensor, distances: Tensor, heights: Tensor, task: Task) -> Tensor:
    """(images, 2). The misfit is how far the logits are from a clean answer: its labels high, and all others level."""
    if task is Task.MULTI_LABEL:
        gaps = torch.where(logits > 0, heights[0] - logits, heights[1] + logits).relu()
    else:
        height, unevenness = _above_the_rest(logits)
        gaps = torch.cat([(heights[0] - height).relu(), unevenness], dim=1)
    return torch.stack([gaps.norm(dim=1), distances.clamp(min=LEAST_DISTANCE).log()], dim=1)


@dataclass
class Drift:
    """Whether photos, taken together, are unlike the training photos. It keeps only sums."""

    _strangeness: float = 0.0
    _answers: Counter[int] = field(default_factory=Counter)
    _known: dict[int, float] = field(default_factory=dict)  # the images behind each class's usual values

    def add(self, habits: Habits, logits: Tensor, pooled: Tensor, task: Task) -> None:
        """One photo."""
        strangeness = habits.strangeness(logits[None], habits.distances(pooled[None]), task)
        answer = int(logits.argmax())
        self._strangeness += float(strangeness.clamp(-_MOST_STRANGENESS, _MOST_STRANGENESS))
        self._answers[answer] += 1
        self._known[answer] = float(habits.counts[answer]) + _PRIOR_IMAGES

    def take_sums(self) -> dict[str, Any]:
        """As JSON, for `add_sums`. It then starts again from nothing."""
        answers = [(answer, count, self._known[answer]) for answer, count in self._answers.items()]
        sums = {"strangeness": self._strangeness, "answers": answers}
        self._strangeness, self._answers = 0.0, Counter()
        return sums

    def add_sums(self, sums: dict[str, Any]) -> None:
        self._strangeness += sums["strangeness"]
        for answer, count, known in sums["answers"]:
            self._answers[answer] += count
            self._known[answer] = known

    @property
    def is_found(self) -> bool:
        """The mean is uncertain both for this batch and for the few images of its classes, more so if it has one."""
        count = self._answers.total()
        if count < FEWEST_FOR_DRIFT:
            return False
        variance = 1 / count + sum((each / count) ** 2 / self._known[answer] for answer, each in self._answers.items())
        return self._strangeness / count > _USUAL_DRIFT + _ONE_SIDED_95 * math.sqrt(variance)
