"""How unlike a model's usual answers one answer is, and whether a whole batch has drifted.

A calibrated score saturates where left-out images show few mistakes, and a photo from another scene or of another class
then scores as high as any. Two things still give it away: its logits are not those of a clean answer, and its vector
lies far from every class's mean. Only statistics of whole classes are kept.
"""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .tasks import Classification

FEWEST_FOR_DRIFT = 30  # photos
LEAST_DISTANCE, _LEAST_SPREAD = 1e-4, 1e-2
_FEWEST_RIGHT = 8  # left-out answers, to learn what is usual from
_SHARES = np.array([1.0, 0.8])  # of the misfit and the distance, in a score
_PRIOR_IMAGES = 3  # A class's usual values are drawn towards those of all classes, as if by this many images.
# In standard deviations: the most that one photo counts for, and what a batch's mean must pass
_MOST_SCORE, _USUAL_DRIFT = 3.0, 0.25
_ONE_SIDED_95, _ONE_SIDED_99 = 1.645, 2.326


@dataclass(frozen=True)
class OutOfDistribution:
    """An answer's signals are its misfit, and the log of its distance to the nearest class mean."""

    task: Classification
    heights: np.ndarray  # (2,): for the task's `misfit`
    usual: np.ndarray  # (classes, 2): the signals of right answers
    counts: np.ndarray  # (classes,): how many answers those come from
    weights: np.ndarray  # (2,): what gives the scores of left-out images a standard deviation of 1
    centre: float  # and a mean of 0
    threshold: float  # An answer that scores higher is out of distribution.
    # (2, classes): the mean and the standard deviation of how far right answers lead. Earlier releases kept none.
    leads: np.ndarray | None = None

    @classmethod
    def fit(
        cls, task: Classification, logits: np.ndarray, right: np.ndarray, distances: np.ndarray, contamination: float
    ) -> "OutOfDistribution | None":
        """From answers to unseen images, of which that share will pass the threshold. None if too few are right."""
        if right.sum() < _FEWEST_RIGHT:
            return None
        heights, answers = task.usual_heights(logits[right]), logits.argmax(1)
        signals = _signals(task, logits, distances, heights)
        counts = np.bincount(answers[right], minlength=logits.shape[1])

        def by_class(values: np.ndarray) -> np.ndarray:
            sums = np.bincount(answers[right], values[right], len(counts))
            return (sums + _PRIOR_IMAGES * values[right].mean()) / (counts + _PRIOR_IMAGES)

        usual, leads = np.stack(list(map(by_class, signals.T)), axis=1), _leads(task, logits)
        spreads = np.sqrt(by_class((leads - by_class(leads)[answers]) ** 2)).clip(_LEAST_SPREAD)
        excess = signals - usual[answers]
        weights = _SHARES / excess[right].std(0, ddof=1).clip(_LEAST_SPREAD)
        weights /= max((excess @ weights).std(ddof=1), _LEAST_SPREAD)
        scores = excess @ weights
        threshold = np.quantile(scores - scores.mean(), 1 - contamination) if contamination > 0 else math.inf
        return cls(
            task,
            heights,
            usual,
            counts,
            weights,
            float(scores.mean()),
            float(threshold),
            np.stack([by_class(leads), spreads]),
        )

    def score_samples(self, logits: np.ndarray, distances: np.ndarray) -> np.ndarray:
        """Per image, in standard deviations above the left-out images."""
        excess = _signals(self.task, logits, distances, self.heights) - self.usual[logits.argmax(1)]
        return excess @ self.weights - self.centre

    def overshoots(self, logits: np.ndarray) -> np.ndarray:
        """Per image, in standard deviations: how much further it leads than right answers of that class did.

        A move along the head's own direction makes answers look clean, but too clear. No share of the classes does.
        """
        if self.leads is None:
            return np.zeros(len(logits))
        usual, spreads = self.leads[:, logits.argmax(1)]
        return (_leads(self.task, logits) - usual) / spreads


def _leads(task: Classification, logits: np.ndarray) -> np.ndarray:
    return abs(task.leads(logits)).mean(1)


def _signals(task: Classification, logits: np.ndarray, distances: np.ndarray, heights: np.ndarray) -> np.ndarray:
    return np.stack([task.misfit(logits, heights), np.log(distances.clip(LEAST_DISTANCE))], axis=1)


@dataclass
class Drift:
    """Whether photos, taken together, are unlike the training photos. It keeps only sums."""

    _scores: float = 0.0
    _overshoots: float = 0.0
    _answers: Counter[int] = field(default_factory=Counter)
    _known: dict[int, float] = field(default_factory=dict)  # the images behind each class's usual values

    def add(self, detector: OutOfDistribution, logits: np.ndarray, distances: np.ndarray) -> None:
        self._scores += float(detector.score_samples(logits, distances).clip(-_MOST_SCORE, _MOST_SCORE).sum())
        self._overshoots += float(detector.overshoots(logits).clip(-_MOST_SCORE, _MOST_SCORE).sum())
        for answer in logits.argmax(1).tolist():
            self._answers[answer] += 1
            self._known[answer] = float(detector.counts[answer]) + _PRIOR_IMAGES

    def take_sums(self) -> dict[str, Any]:
        """As a job stores them, for `add_sums`. It then starts again from nothing."""
        answers = [(answer, count, self._known[answer]) for answer, count in self._answers.items()]
        sums = {"strangeness": self._scores, "overshoots": self._overshoots, "answers": answers}
        self._scores, self._overshoots, self._answers = 0.0, 0.0, Counter()
        return sums

    def add_sums(self, sums: dict[str, Any]) -> None:
        self._scores += sums["strangeness"]
        self._overshoots += sums.get("overshoots", 0.0)  # An earlier release's job has none.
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
        tests = (self._scores, _ONE_SIDED_95), (self._overshoots, _ONE_SIDED_99)
        return any(total / count > _USUAL_DRIFT + luck * math.sqrt(variance) for total, luck in tests)
