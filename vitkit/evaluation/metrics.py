"""Scores for a classifier, gathered batch by batch with a few bytes per image. They need no network."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..task import Task


def decide(logits: Tensor, task: Task) -> Tensor:
    return logits > 0 if task is Task.MULTI_LABEL else logits.argmax(1)


def is_right(logits: Tensor, targets: Tensor, task: Task) -> Tensor:
    """Per image; with several labels, every one must be right."""
    return (decide(logits, task) == targets).reshape(len(logits), -1).all(1)


def bootstrap_f1(scores: "Scorecard", rounds: int = 300) -> tuple[float, float]:
    """The 95% confidence interval of macro F1, from the spread over resampled images."""
    from scipy.sparse import csr_array

    def as_rows(values: np.ndarray) -> Any:
        cells = np.nonzero(values) if scores.task is Task.MULTI_LABEL else (np.arange(scores.count), values)
        return csr_array((np.ones(len(cells[0])), cells), shape=(scores.count, len(scores.classes)))

    truth, predicted = as_rows(scores["truth"]), as_rows(scores["predicted"])
    hits, both = 2 * (truth * predicted), truth + predicted

    def f1(weights: np.ndarray) -> float:
        totals = weights @ both
        return float(((weights @ hits)[totals > 0] / totals[totals > 0]).mean()) if totals.any() else 0.0

    # Weights, not counts: a class with one image would drop out of resamples, and drag the mean away.
    rng = np.random.default_rng(0)
    samples = np.array([f1(rng.exponential(size=scores.count)) for _ in range(rounds)])
    spread = np.quantile(samples - samples.mean(), (0.025, 0.975))
    low, high = np.clip(f1(np.ones(scores.count)) + spread, 0, 1)
    return float(low), float(high)


def wilson_interval(right: float, count: int) -> tuple[float, float]:
    """The 95% confidence interval of a proportion."""
    z = 1.959964
    centre, half = right + z * z / 2, z * (right * (count - right) / count + z * z / 4) ** 0.5
    return max(0.0, (centre - half) / (count + z * z)), min(1.0, (centre + half) / (count + z * z))


class Scorecard:
    """What was true and what was predicted for each image so far."""

    def __init__(self, classes: Sequence[str], task: Task = Task.SINGLE_LABEL) -> None:
        self.classes, self.task = list(classes), task
        self.count = 0
        self._batches: list[dict[str, np.ndarray]] = []
        # Two classes with one name (ImageNet's "crane") are one class to labels that are matched by name.
        first = {name: i for i, name in reversed(list(enumerate(classes)))}
        self._first = torch.tensor([first[name] for name in classes])

    def add(self, logits: Tensor, targets: Tensor) -> dict[str, np.ndarray]:
        """`targets` are class ids, or multi-hot rows. Returns what was kept of each image."""
        if not logits.isfinite().all():
            raise FloatingPointError("the model's outputs are not finite; its weights are damaged")
        self.count += len(logits)
        if self.task is Task.MULTI_LABEL:
            batch = {"truth": targets > 0.5, "predicted": logits > 0, "confidence": logits.abs().sigmoid().prod(1)}
        else:
            truth, top = self._first[targets.long()], self._first[logits.topk(min(5, logits.shape[1])).indices]
            batch = {"truth": truth, "predicted": top[:, 0], "in_top5": (top == truth[:, None]).any(1)}
            batch["confidence"] = logits.softmax(1).amax(1)
        batch["right"] = (batch["truth"] == batch["predicted"]).reshape(len(logits), -1).all(1)
        self._batches.append({name: values.numpy().copy() for name, values in batch.items()})
        return self._batches[-1]

    def __getitem__(self, name: str) -> np.ndarray:
        """Per image: "truth", "predicted", "right" or "confidence"."""
        return np.concatenate([batch[name] for batch in self._batches])

    def calibration(self, bins: int = 10) -> list[tuple[float, float, int]]:
        """Mean confidence, accuracy and count, for each band of confidence that has images."""
        confidence, right = self["confidence"], self["right"]
        bands = np.minimum((confidence * bins).astype(int), bins - 1)
        masks = (bands == band for band in np.unique(bands))
        return [(float(confidence[mask].mean()), float(right[mask].mean()), int(mask.sum())) for mask in masks]

    def summary(self) -> dict[str, Any]:
        """Fractions. `f1` is the macro mean over the classes that occur in the labels or the predictions.

        `balanced_accuracy` is the mean recall of the classes in the labels.
        """
        predicted, truth = (self[name].reshape(self.count, -1).astype(np.int32) for name in ("predicted", "truth"))
        metric = _metric()(keep_in_memory=True)
        scores = metric.compute(predictions=predicted, references=truth, classes=self.classes)
        recalls = [each["recall"] for each in scores["per_class"].values() if each["count"]]
        top5 = {"top5_accuracy": float(self["in_top5"].mean())} if self.task is Task.SINGLE_LABEL else {}
        return {
            "accuracy": scores["accuracy"],
            **top5,
            "balanced_accuracy": float(np.mean(recalls)) if recalls else 0.0,
            "f1": scores["f1"],
            "count": self.count,
            "accuracy_interval": wilson_interval(int(self["right"].sum()), self.count),
            "calibration_error": sum(abs(sure - right) * n for sure, right, n in self.calibration()) / self.count,
            "per_class": scores["per_class"],
        }


@cache
def _metric() -> Any:
    """A local `evaluate` metric, since `evaluate.load` downloads its code. Made late: the import is slow."""
    import datasets
    import evaluate
    from sklearn.metrics import precision_recall_fscore_support

    class Classification(evaluate.Metric):
        def _info(self) -> Any:
            row = datasets.List(datasets.Value("int32"))
            features = datasets.Features({"predictions": row, "references": row})
            return evaluate.MetricInfo("Accuracy, macro F1 and per-class scores", "", features)

        def _compute(self, predictions: Any, references: Any, classes: list[str]) -> dict[str, Any]:
            predicted, truth = np.array(list(predictions)), np.array(list(references))
            accuracy = float((predicted == truth).all(1).mean())
            if truth.shape[1] == 1:
                predicted, truth, seen = predicted[:, 0], truth[:, 0], np.union1d(predicted, truth)
            else:
                seen = np.flatnonzero((predicted | truth).any(0)) if truth.any() else np.arange(len(classes))
            scores = precision_recall_fscore_support(truth, predicted, labels=seen, zero_division=0)
            per_class = {
                classes[i]: {"precision": float(p), "recall": float(r), "f1": float(f1), "count": int(count)}
                for i, p, r, f1, count in zip(seen, *scores, strict=True)
            }
            return {"accuracy": accuracy, "f1": float(scores[2].mean()), "per_class": per_class}

    return Classification
