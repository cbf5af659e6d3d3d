"""The order in which to label photos: those that stand for many others which the head is unsure of.

This is uncertainty herding (Bae et al., 2025). A photo is covered as far as it is like the nearest labelled one, and
each step takes the photo that adds most to the cover of the pool.
"""

import numpy as np

from ..heads.features import unit_length

MOST_RANKED = 1000  # The rest follow by doubt alone.
_MOST_TO_COVER = 1000  # A sample stands for a larger pool, so that the cost grows no faster than the pool.
_SHARPNESS = 3.0  # How fast likeness falls with the cosine. It was chosen on held-out parts of training sets.


def most_useful_first(features: np.ndarray, known: int, doubt: np.ndarray) -> list[int]:
    """The first `known` rows of the centred `features` have labels. The others are numbered from 0, as in `doubt`."""
    vectors = unit_length(features)
    sample = np.random.default_rng(0).permutation(len(doubt))[:_MOST_TO_COVER]
    likeness = np.exp(_SHARPNESS * (vectors[known:][sample] @ vectors.T - 1))  # (sample, all photos)
    cover = likeness[:, :known].max(1) if known else np.zeros(len(sample), np.float32)
    likeness, weights = likeness[:, known:], doubt[sample]
    gains = weights @ (likeness - cover[:, None]).clip(0)
    chosen: list[int] = []
    for _ in range(min(len(doubt), MOST_RANKED)):
        chosen.append(best := int(gains.argmax()))
        nearer = np.flatnonzero(likeness[:, best] > cover)  # Only these change what the others could gain.
        before, after = cover[nearer, None], likeness[nearer, best, None]
        gains -= weights[nearer] @ (likeness[nearer].clip(before, after) - before)
        cover[nearer], gains[best] = after[:, 0], -np.inf
    return list(dict.fromkeys(chosen + np.argsort(-doubt, kind="stable").tolist()))
