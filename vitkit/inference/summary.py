"""What a published model knows of its training images: statistics of whole classes, and no record of any one."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import Tensor

from ..formats.opening import open_model
from .class_means import ClassMeans, answered_classes
from .habits import Habits
from .training_set import TrainingSet, farthest_known


@dataclass(frozen=True)
class Summary:
    """All that a push, a Space or an export may take from a `TrainingSet`."""

    means: Tensor  # (some classes, width), at unit length, each of several different images
    farthest: float  # from the nearest of those
    least_confidence: float
    habits: Habits | None

    @classmethod
    def of_model(cls, source: str | Path) -> "Summary | None":
        """None if it cannot abstain, or has too few images to hide each among the others."""
        known = TrainingSet.if_any(source)
        if known is None:
            return None
        if known.is_summary:
            return cls(known.vectors, known.farthest, known.least_confidence, known.habits)
        if known.habits is None:
            classes = answered_classes(known.vectors, open_model(source))
        else:
            classes = (known.vectors @ known.habits.means.T).argmax(1).tolist()
        found = ClassMeans.of(known.vectors, classes, groups=np.arange(len(classes)))
        if found is None:
            return None
        distances = found.distances(found.vectors, found.groups)
        farthest = max(farthest_known(distances), known.farthest)  # The old one allows for held-out images too.
        # Two sets of means that differ by one image would give that image away.
        means = found.means if known.habits is None else known.habits.means
        return cls(means, farthest, known.least_confidence, known.habits)

    def write(self, file: Path, weights: Path) -> None:
        """In the format of a training set, which is how the published model reads it."""
        no_digests = np.empty(0, np.uint64)
        thresholds = self.farthest, self.least_confidence
        TrainingSet(no_digests, self.means, *thresholds, None, self.habits, is_summary=True).write(file, weights)


def write_summary(folder: Path, file: Path, weights: Path) -> None:
    """What a push sends in place of the folder's training set, if anything. `weights` are those that it sends."""
    if summary := Summary.of_model(folder):
        summary.write(file, weights)
