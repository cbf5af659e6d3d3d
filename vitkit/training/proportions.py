"""Whether to pad images, which keeps their proportions, or to stretch them, which uses every pixel."""

import math
from collections import defaultdict

import numpy as np

from ..data.splits import Split

_ALIKE = math.log(1.1)  # Shapes within this factor are stretched alike, so nothing is lost.
_FAR_APART = math.log(3)  # Past this, a round thing in one image is stretched beyond a long one in another.
_WIDEST_CAMERA = math.log(1.8)
_CLEAR = 4  # standard errors


def needs_padding(train: Split, aspects: np.ndarray) -> bool:
    """Where stretching would hide what may tell the classes apart. `aspects` are widths over heights."""
    shapes = np.log(aspects)
    is_one_camera = _range(abs(shapes)) < _ALIKE / 2 and np.median(abs(shapes)) < _WIDEST_CAMERA  # held either way
    if _range(shapes) <= _ALIKE or is_one_camera:
        return False
    return _range(shapes) > _FAR_APART or _differ_by_class(shapes, train) or _differ_by_class(abs(shapes), train)


def _range(values: np.ndarray) -> float:
    """Without the odd one out."""
    return float(np.ptp(np.quantile(values, [0.02, 0.98])))


def _differ_by_class(values: np.ndarray, train: Split) -> bool:
    by_class = defaultdict(list)
    for value, labels in zip(values, train.labels, strict=True):
        by_class[labels].append(value)
    means, counts = (np.array([each(values) for values in by_class.values()]) for each in (np.mean, len))
    squares = sum(np.var(values) * len(values) for values in by_class.values())
    if len(values) == len(means):
        return False
    errors = np.sqrt(squares / (len(values) - len(means)) * (1 / counts - 1 / len(values)))
    gaps = abs(means - values.mean())
    return bool(((gaps > _ALIKE / 2) & (gaps > _CLEAR * errors) & (counts > 1)).any())
