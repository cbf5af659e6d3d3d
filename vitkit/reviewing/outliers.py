"""Images that are unlike all the others."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.splits import Split
from ..inference.training_set import MOST_VECTORS, distances_to_other_groups, farthest_known

_NEIGHBOURS = 3  # so that two strays of a kind cannot vouch for each other
_LEAST_DISTANCE = 0.02  # Nearer than this, two pictures look alike whatever the rest of the set is like.
_FAR_OUT = 3  # interquartile ranges above the third quartile, as Tukey has it


def find_outliers(images: Split, pooled: Tensor) -> dict[int, float]:
    """Each one's mean cosine distance to its nearest images, the farthest first."""
    reference = images.even_order(seed=0)[:MOST_VECTORS]
    distances = distances_to_other_groups(F.normalize(pooled), np.asarray(images.groups), reference, _NEIGHBOURS)
    low, high = distances.quantile(torch.tensor([0.25, 0.75])).tolist()
    fence = max(high + _FAR_OUT * (high - low), 2 * high)
    fence = max(min(fence, farthest_known(distances)), _LEAST_DISTANCE)
    farthest_first = distances.argsort(descending=True, stable=True).tolist()
    return {index: float(distances[index]) for index in farthest_first if distances[index] > fence}
