"""Raise a class's logit until a required share of its images is found."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.special import bdtr

from ..results.scores import examples_needed
from ..support.text import first_few
from .tasks import Classification

_ASSURANCE = 0.8
_ROUNDS, _PAST_A_TIE, _TAIL_EXAMPLES = 100, 1e-3, 5


def fit_shifts(
    task: Classification, logits: np.ndarray, labels: np.ndarray, classes: Sequence[str], recall: Mapping[str, float]
) -> np.ndarray:
    """For each class, from answers to images that the model has not learnt from. None is ever lowered."""
    shifts, has_class = np.zeros(len(classes), np.float32), task.applying(labels)
    ids = {classes.index(name): share for name, share in recall.items()}
    if lacking := [classes[i] for i in ids if not has_class[:, i].any()]:
        raise ValueError(f"--recall names {first_few(lacking)}, of which no image could be scored; add some")
    for _ in range(_ROUNDS):  # With one label an image, what one class gains another may lose.
        before = shifts.copy()
        for i, share in ids.items():
            if (floor := _floor(task.leads(logits + shifts)[has_class[:, i], i], share)) <= 0:
                shifts[i] += _PAST_A_TIE - floor
        if (shifts == before).all():
            return shifts
    raise ValueError(
        f"no threshold finds that much of each of {first_few(recall)}, since they are taken for each other; "
        "give --recall for one of them, or ask for less"
    )


def _floor(leads: np.ndarray, recall: float) -> float:
    """What that share of new images will pass, in `_ASSURANCE` of all the samples that these might have been."""
    count, needed = len(leads), examples_needed(recall)
    if count < needed:
        return lowest_of(needed, leads)
    rank = np.searchsorted(bdtr(np.arange(count + 1), count, 1 - recall), 1 - _ASSURANCE)
    return float(np.sort(leads)[rank - 1])


def lowest_of(count: int, few: np.ndarray) -> float:
    """An estimate from fewer values than that, whose lowest are taken for the start of an exponential tail."""
    *lowest, start = np.sort(few)[: _TAIL_EXAMPLES + 1].tolist()
    tail = start - float(np.mean(lowest)) if lowest else 1.0
    return float(few.min()) - tail * math.log(count / len(few))


def require_classes(recall: Mapping[str, float], classes: Sequence[str]) -> None:
    if unknown := [name for name in recall if name not in classes]:
        raise ValueError(f"--recall names {first_few(map(repr, unknown))}; choose among {first_few(classes)}")


def as_option(classes: Sequence[str], recall: Mapping[str, float], shifts: np.ndarray) -> dict[str, Any] | None:
    """A config's `operating_points`."""
    points = {name: {"recall": share, "shift": float(shifts[classes.index(name)])} for name, share in recall.items()}
    return points or None


def recall_in(config: Any) -> dict[str, float]:
    return {name: point["recall"] for name, point in (config.operating_points or {}).items()}


def shifts_in(config: Any) -> np.ndarray:
    points = config.operating_points or {}
    return np.array([points[name]["shift"] if name in points else 0 for name in config.labels], np.float32)
