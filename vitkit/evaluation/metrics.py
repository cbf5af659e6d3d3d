"""Scores for a classifier, gathered batch by batch with a few bytes per image. They need no network."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array, eye_array, vstack

from ..architecture import Architecture
from ..heads.operating_points import recall_in
from ..heads.tasks import Classification, classification_of, dense
from ..results.scores import Abstention, ClassScores, Interval, OperatingPoint, Scores, wilson_interval
from .curves import Curve


class Judged(NamedTuple):
    """Per image. `truth` and `predicted` have ones for its classes."""

    truth: csr_array
    predicted: csr_array
    right: np.ndarray
    confidence: np.ndarray


def grouped_interval(
    share: float, count: int, groups: np.ndarray | None, weights: np.ndarray | None = None
) -> Interval:
    """The images of one of the `groups` tend to be right or wrong together, so they count for less.

    So do all images, if a few of them have most of the `weights` in the share.
    """
    group = np.arange(count) if groups is None else np.unique(groups, return_inverse=True)[1]
    sizes = np.bincount(group, weights)
    independent = float(sizes.sum() ** 2 / (sizes**2).sum())  # Kish's effective sample size
    return wilson_interval(share * independent, independent)


def f1_interval(f1: float, scorecard: "Scorecard", groups: np.ndarray | None) -> Interval:
    """Of macro F1, in which the images of a small class weigh as much as those of a large.

    A bootstrap would be too narrow, since it can never draw a mistake for a class that has shown none.
    """
    truth = scorecard.truth
    weights = truth @ (1 / np.maximum(truth.sum(0), 1))
    return grouped_interval(f1, scorecard.count, groups, weights)


def with_interval(accuracy: float, count: int) -> str:
    low, high = wilson_interval(accuracy * count, count)
    return f"{accuracy:.1%} of {count} images (95% interval {low:.1%} to {high:.1%})"


def class_ids(rows: csr_array) -> list[list[int]]:
    return [ids.tolist() for ids in np.split(rows.indices, rows.indptr[1:-1])]


class Scorecard:
    """What was true and what was predicted for each image so far."""

    def __init__(
        self,
        classes: Sequence[str],
        task: Classification,
        recall: Mapping[str, float] | None = None,
        normal: str | None = None,
    ) -> None:
        """`recall` is what was asked of some classes."""
        self.classes, self.task, self._recall, self._normal = list(classes), task, dict(recall or {}), normal
        is_either_or = len(classes) == 2 and not task.is_multi_label
        self._watched = [i for i, name in enumerate(classes) if is_either_or or name in self._recall or name == normal]
        self._leads: list[np.ndarray] = []  # of those classes
        self.count = 0
        self._batches: list[Judged] = []
        self._task_totals = Counter[str]()
        # Two classes with one name (ImageNet's "crane") are one class to labels that are matched by name.
        first = {name: i for i, name in reversed(list(enumerate(classes)))}
        self._to_first = eye_array(len(classes), dtype=bool, format="csr")[[first[name] for name in classes]]

    @classmethod
    def of(cls, model: Architecture) -> "Scorecard":
        return cls(model.labels, classification_of(model), recall_in(model), model.normal_label)

    def add(self, logits: np.ndarray, labels: Any) -> Judged:
        if not np.isfinite(logits).all():
            raise FloatingPointError("the model's outputs are not finite; its weights are damaged")
        truth = csr_array(self.task.applying(dense(labels))) @ self._to_first
        predicted = csr_array(self.task.decide(logits)) @ self._to_first
        for name, values in self.task.metrics(logits, (truth @ self._to_first.T).toarray()).items():
            self._task_totals[name] += values.sum().item()
        self._batches.append(Judged(truth, predicted, (truth != predicted).sum(1) == 0, self.task.confidence(logits)))
        if self._watched:
            self._leads.append(self.task.leads(logits)[:, self._watched])
        self.count += len(logits)
        return self._batches[-1]

    @property
    def truth(self) -> csr_array:
        return _stacked([batch.truth for batch in self._batches])

    @property
    def predicted(self) -> csr_array:
        return _stacked([batch.predicted for batch in self._batches])

    @property
    def right(self) -> np.ndarray:
        return np.concatenate([batch.right for batch in self._batches])

    @property
    def confidence(self) -> np.ndarray:
        return np.concatenate([batch.confidence for batch in self._batches])

    def names(self, rows: csr_array) -> list[str | list[str]]:
        """Each image's classes in `truth` or `predicted`."""
        return [self.task.as_json([self.classes[i] for i in ids]) for ids in class_ids(rows)]

    def calibration(self, bins: int = 10) -> list[tuple[float, float, int]]:
        """Mean confidence, accuracy and count, for each band of confidence that has images."""
        confidences, right = self.confidence, self.right
        bands = np.minimum((confidences * bins).astype(int), bins - 1)
        masks = (bands == band for band in np.unique(bands))
        return [(float(confidences[mask].mean()), float(right[mask].mean()), int(mask.sum())) for mask in masks]

    def curves(self) -> list[Curve]:
        """Of whatever is not normal, and of each class with an operating point; or else of the rarer of two classes."""
        watched = self._watched_curves()
        chosen = {name: watched[name] for name in self._recall}
        if self._normal:
            others = [name for name in self.classes if name != self._normal]
            name, normal = others[0] if len(others) == 1 else f"not {self._normal}", watched[self._normal]
            chosen = {name: Curve(name, ~normal.is_sought, -normal.leads)} | chosen
        curves = list(chosen.values()) or sorted(watched.values(), key=lambda each: each.is_sought.sum())[:1]
        return [each for each in curves if 0 < each.is_sought.sum() < self.count]

    def _watched_curves(self) -> dict[str, Curve]:
        if not self._watched:
            return {}
        names, truth = [self.classes[i] for i in self._watched], self.truth[:, self._watched].toarray() > 0
        return dict(zip(names, map(Curve, names, truth.T, np.concatenate(self._leads).T), strict=True))

    def _operating_points(self) -> dict[str, OperatingPoint]:
        points, watched = {}, self._watched_curves()
        for name, asked in self._recall.items():
            if examples := int(watched[name].is_sought.sum()):
                false_alarms = watched[name].false_alarms if examples < self.count else None
                points[name] = OperatingPoint(asked, watched[name].found, examples, false_alarms)
        return points

    def summary(self, groups: np.ndarray | None = None) -> Scores:
        per_class, accuracy = self._per_class(), float(self.right.mean())
        labelled = [each for each in per_class.values() if each.count]
        task_scores: dict[str, Any] = {name: total / self.count for name, total in self._task_totals.items()}
        curves, normal = self.curves(), per_class.get(self._normal or "")
        return Scores(
            auroc=curves[0].area if curves else None,
            false_alarms=1 - normal.recall if normal and normal.count else None,
            operating_points=self._operating_points() or None,
            accuracy=accuracy,
            balanced_accuracy=float(np.mean([each.recall for each in labelled])) if labelled else 0.0,
            f1=float(np.mean([each.f1 for each in labelled])) if labelled else 0.0,
            count=self.count,
            accuracy_interval=grouped_interval(accuracy, self.count, groups),
            largest_class_share=max(Counter(map(tuple, class_ids(self.truth))).values()) / self.count,
            calibration_error=sum(abs(sure - right) * n for sure, right, n in self.calibration()) / self.count,
            per_class=per_class,
            **task_scores,
        )

    def abstention(self, is_sure: np.ndarray, groups: np.ndarray | None = None) -> Abstention:
        right = self.right[is_sure]
        if not len(right):
            return Abstention(0.0, 0)
        accuracy, own_groups = float(right.mean()), None if groups is None else groups[is_sure]
        interval = grouped_interval(accuracy, len(right), own_groups)
        truth = self.truth[np.flatnonzero(is_sure)]
        sure, found = truth.sum(0), (truth * self.predicted[np.flatnonzero(is_sure)]).sum(0)
        per_class = {self.classes[i]: float(found[i] / sure[i]) for i in np.flatnonzero(sure)}
        return Abstention(len(right) / self.count, len(right), accuracy, interval, per_class=per_class)

    def _per_class(self) -> dict[str, ClassScores]:
        truth, predicted = self.truth, self.predicted
        hits, labelled, said = (truth * predicted).sum(0), truth.sum(0), predicted.sum(0)
        occurring = np.flatnonzero(labelled + said).tolist() or range(len(self.classes))
        return {
            self.classes[i]: ClassScores(
                precision=float(hits[i] / max(said[i], 1)),
                recall=float(hits[i] / max(labelled[i], 1)),
                f1=float(2 * hits[i] / max(labelled[i] + said[i], 1)),
                count=int(labelled[i]),
            )
            for i in occurring
        }


def _stacked(batches: list[csr_array]) -> csr_array:
    return vstack(batches, format="csr").astype(float).sorted_indices()
