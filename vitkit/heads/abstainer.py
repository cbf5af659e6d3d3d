"""Whether an answer is sure, unsure or unknown. deploying/status_graph.py writes the same rule as a graph."""

from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Any

import numpy as np

from ..support.answers import STATUSES
from .class_means import KnownRegion
from .out_of_distribution import Drift, OutOfDistribution
from .tasks import Classification, dense

SURE, UNSURE, UNKNOWN = STATUSES
_PAST_A_TIE = 1e-6
_NEVER = 2.0  # No score reaches that.
_NO_DOUBT_UP_TO = 0.8  # Past this target accuracy, each point more casts doubt on a point more of the usual photos.


@dataclass(frozen=True)
class Abstainer:
    """It holds statistics of whole classes and nothing of any one image, so it may be published as it is."""

    task: Classification
    region: KnownRegion  # An image outside it is unknown.
    least_confidence: np.ndarray  # by the class with the highest logit. Below this an answer is unsure.
    out_of_distribution: OutOfDistribution | None  # None with very few images, and from model format 2

    @classmethod
    def fit(
        cls,
        task: Classification,
        region: KnownRegion,
        logits: np.ndarray,
        labels: Any,
        distances: np.ndarray | None,
        target_accuracy: float,
    ) -> "Abstainer":
        """From images that the head has not learnt from, and if possible their distances to means of other images."""
        right = task.is_right(logits, labels)
        overall = least_confidence(task.confidence(logits), right, target_accuracy)
        least = _for_each_true_class(task, logits, dense(labels), overall, target_accuracy)
        if distances is None:
            return cls(task, region, least, None)
        detector = OutOfDistribution.fit(task, logits, right, distances, target_accuracy - _NO_DOUBT_UP_TO)
        return cls(task, region.widened_to(distances), least, detector)

    def sure_of_at_most(self, share: float, logits: np.ndarray) -> "Abstainer":
        least = np.quantile(self.task.confidence(logits), 1 - share) if share else _NEVER
        return replace(self, least_confidence=self.least_confidence.clip(least))

    def statuses(self, logits: np.ndarray, pooled: np.ndarray, drift: Drift | None = None) -> list[str]:
        """The images are also added to `drift`."""
        distances = self.region.distances(pooled)
        if drift and self.out_of_distribution:
            drift.add(self.out_of_distribution, logits, distances)
        if_known = np.where(self.is_sure(logits, distances), SURE, UNSURE)
        return np.where(self.region.holds(pooled), if_known, UNKNOWN).tolist()

    def is_sure(self, logits: np.ndarray, distances: np.ndarray | None) -> np.ndarray:
        is_sure = self.task.confidence(logits) >= self.least_confidence[logits.argmax(1)]
        if distances is not None and (detector := self.out_of_distribution):
            is_sure &= detector.score_samples(logits, distances) <= detector.threshold
        return is_sure


def least_confidence(confidences: np.ndarray, right: np.ndarray, target: float) -> float:
    """The lowest threshold above which the answers reach the target: as they turned out, and by their own scores."""
    order = np.argsort(-confidences, kind="stable")
    counts = np.arange(1, len(order) + 1)
    accuracies = np.minimum(np.cumsum(right[order]), np.cumsum(confidences[order], dtype=float)) / counts
    ends_a_tie = np.append(np.diff(confidences[order]) < 0, True)
    enough = np.flatnonzero((accuracies >= target) & ends_a_tie)
    threshold = float(confidences[order[enough[-1]]]) if len(enough) else _NEVER
    # A few images may hold no high score at all. Scores from here to 1 average the target, unless they prove wrong.
    high = 2 * target - 1
    is_high = confidences >= high
    return min(threshold, high) if right[is_high].sum() >= target * is_high.sum() and high > 0.5 else threshold


def _for_each_true_class(
    task: Classification, logits: np.ndarray, labels: np.ndarray, overall: float, target: float
) -> np.ndarray:
    """Raise the threshold of whatever a class is taken for, until its sure answers also reach the target.

    Among many classes, some fall short by luck alone, so each may miss by as much as the unluckiest would.
    """
    classes, confidences, best = logits.shape[1], task.confidence(logits), logits.argmax(1)
    has_class = task.applying(labels)
    is_missed = has_class & ~task.decide(logits)
    least, luck = np.full(classes, overall), NormalDist().inv_cdf(1 - 1 / max(classes, 2))
    while True:
        is_sure = confidences >= least[best]
        sure, missed = has_class[is_sure].sum(0), is_missed[is_sure].sum(0)
        falls_short = missed > (1 - target) * sure + luck * np.sqrt(target * (1 - target) * sure) + 1e-9
        if not falls_short.any():
            return least
        mistakes = np.flatnonzero(is_sure & is_missed[:, falls_short].any(1))
        weakest = mistakes[confidences[mistakes].argmin()]
        raised = slice(None) if task.is_multi_label else best[weakest]  # A missed label may be missed beside any other.
        least[raised] = confidences[weakest] + _PAST_A_TIE
