"""The order in which to label photos: those that stand for many others which the head is unsure of.

This is uncertainty herding (Bae et al., 2025). A photo is covered as far as it is like the nearest labelled one, and
each step takes the photo that adds most to the cover of the pool.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

MOST_RANKED = 1000  # The rest follow by doubt alone.
_MOST_TO_COVER = 1000  # A sample stands for a larger pool, so that the cost grows no faster than the pool.
_SHARPNESS = 3.0  # How fast likeness falls with the cosine. It was chosen on held-out parts of training sets.


def most_useful_first(features: Tensor, known: int, doubt: Tensor) -> list[int]:
    """The first `known` rows of the centred `features` have labels. The others are numbered from 0, as in `doubt`."""
    vectors = F.normalize(features)
    sample = np.random.default_rng(0).permutation(len(doubt))[:_MOST_TO_COVER]
    likeness = (vectors[known:][sample] @ vectors.T).sub_(1).mul_(_SHARPNESS).exp_()  # (sample, all photos)
    cover = likeness[:, :known].amax(1) if known else torch.zeros(len(sample))
    likeness, weights = likeness[:, known:], doubt[sample]
    gains = weights @ (likeness - cover[:, None]).clamp_(min=0)
    chosen: list[int] = []
    for _ in range(min(len(doubt), MOST_RANKED)):
        chosen.append(best := int(gains.argmax()))
        nearer = (likeness[:, best] > cover).nonzero()[:, 0]  # Only these change what the others could gain.
        before, after = cover[nearer, None], likeness[nearer, best, None]
        gains -= weights[nearer] @ likeness[nearer].clamp_(before, after).sub_(before)
        cover[nearer], gains[best] = after[:, 0], -torch.inf
    return list(dict.fromkeys(chosen + doubt.argsort(descending=True, stable=True).tolist()))
