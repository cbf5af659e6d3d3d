"""Images that are unlike all the others."""

import numpy as np

from ..data.splits import Split
from ..heads.class_means import radius_for
from ..heads.features import unit_length
from ..support.machine import batched

_MOST_COMPARED = 4000
_NEIGHBOURS = 3  # so that two strays of a kind cannot vouch for each other
_LEAST_DISTANCE = 0.02  # Nearer than this, two pictures look alike whatever the rest of the set is like.
_FAR_OUT = 3  # interquartile ranges above the third quartile, as Tukey has it


def find_outliers(images: Split, pooled: np.ndarray) -> dict[int, float]:
    """Each one's mean cosine distance to its nearest images outside its own group, the farthest first."""
    vectors, groups = unit_length(pooled), np.asarray(images.groups)
    others = images.even_order(seed=0)[:_MOST_COMPARED]
    distances = np.empty(len(images))
    for rows in batched(range(len(images)), 1024):
        cosines = np.where(groups[rows, None] == groups[others], 0, vectors[rows] @ vectors[others].T)
        distances[rows] = 1 - np.sort(cosines)[:, -_NEIGHBOURS:].mean(1)
    low, high = np.quantile(distances, [0.25, 0.75])
    fence = max(high + _FAR_OUT * (high - low), 2 * high)
    fence = max(min(fence, radius_for(distances)), _LEAST_DISTANCE)
    farthest_first = np.argsort(-distances, kind="stable").tolist()
    return {index: float(distances[index]) for index in farthest_first if distances[index] > fence}
