"""From (images, classes) logits to ranked labels, for any model that transformers' pipeline takes.

A standalone export copies this file. `problem_type` is as in a config, where it may be missing.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..architecture import ProblemType
from ..quantity import Quantity
from ..support.answers import Prediction
from .tasks import MULTI_LABEL, SINGLE_LABEL, Classification, Task, task_for


def to_scores(logits: np.ndarray, problem_type: str | None) -> np.ndarray:
    """Probabilities; for regression, the values themselves."""
    task = _stated_task(problem_type)
    if not isinstance(task, Classification):
        return logits
    return (MULTI_LABEL if logits.shape[1] == 1 else task).chances(logits)  # A lone logit is a yes or a no.


def answers_of(
    logits: np.ndarray, labels: Sequence[str], problem_type: str | None, quantity: Quantity | None, top_k: int
) -> list[dict[str, Any]]:
    """Each image's "predictions". For a quantity, its "value" and "interval" stand both in those and beside them."""
    if quantity is None:
        return [{"predictions": each} for each in ranked(logits, labels, problem_type, top_k)]
    estimates = map(quantity.estimate, logits[:, 0].tolist())
    return [{**each, "predictions": [{"label": labels[0], "score": each["value"], **each}]} for each in estimates]


def ranked(logits: np.ndarray, labels: Sequence[str], problem_type: str | None, top_k: int) -> list[list[Prediction]]:
    """The best first. A multi-label answer says which labels apply, and has all of those even past `top_k`."""
    task, scores = _stated_task(problem_type), to_scores(logits, problem_type)
    applies = MULTI_LABEL.decide(logits) if task.is_multi_label else None
    counts = np.full(len(logits), top_k) if applies is None else applies.sum(1).clip(min=top_k)
    orders = np.argsort(-logits, axis=1, kind="stable")

    def prediction(image: int, label: int) -> Prediction:
        scored = Prediction(label=labels[label], score=float(scores[image, label]))
        return scored if applies is None else {**scored, "applies": bool(applies[image, label])}

    return [[prediction(image, label) for label in orders[image, :count]] for image, count in enumerate(counts)]


def _stated_task(problem_type: str | None) -> Task:
    return task_for(ProblemType(problem_type)) if problem_type else SINGLE_LABEL
