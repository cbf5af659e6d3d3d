"""From one image's logits to its answer. This file needs only numpy."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..architecture import Task

SOME_UNREADABLE = "{} of the files could not be read; each is reported on its own line"
USUAL_TOP_K = 5
STATUSES = "sure", "unsure", "unknown"
Predictions = list[dict[str, Any]]


def to_scores(logits: np.ndarray, problem_type: str | None) -> np.ndarray:
    """Probabilities, as transformers' pipeline gives them; for regression, the values themselves."""
    if problem_type == Task.REGRESSION.value:
        return logits
    if problem_type == Task.MULTI_LABEL.value or len(logits) == 1:
        return np.exp(-np.logaddexp(0, -logits))
    odds = np.exp(logits - logits.max())
    return odds / odds.sum()


def ranked(logits: np.ndarray, labels: Sequence[str], problem_type: str | None, top_k: int) -> Predictions:
    """The best first. A multi-label answer says which labels apply, and has all of those even past `top_k`."""
    scores, order = to_scores(logits, problem_type), np.argsort(-logits, kind="stable")
    if problem_type != Task.MULTI_LABEL.value:
        return [{"label": labels[i], "score": float(scores[i])} for i in order[:top_k]]
    applies = scores > 0.5
    kept = order[: max(top_k, applies.sum())]
    return [{"label": labels[i], "score": float(scores[i]), "applies": bool(applies[i])} for i in kept]


def as_record(path: str, answer: Predictions | dict[str, Any] | Exception) -> dict[str, Any]:
    """A line of `predict --json`."""
    if isinstance(answer, Exception):
        return {"path": path, "error": str(answer).removeprefix(f"{path}: ")}
    return {"path": path, **answer} if isinstance(answer, dict) else {"path": path, "predictions": answer}
