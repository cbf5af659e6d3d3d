"""Where a model's training images lie, as one mean for each class, which gives no image away."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..architecture import Architecture
from .features import unit_length

FEWEST_IN_A_MEAN, MOST_IN_ALL_MEANS = 5, 4000  # images
_SAME_IMAGE = 2e-3  # the distance between the unit vectors of two copies, in half precision
_USUAL_SHARE = 0.95
# Later photos are taken in other light, on other days, so they may lie well beyond the usual distance: three times as
# far, or a quarter of the way to an unrelated picture, whichever is less.
_ALLOWANCE, _WAY_TO_UNRELATED = 3.0, 0.25


@dataclass(frozen=True)
class KnownRegion:
    means: np.ndarray  # (some classes, width), at unit length, each of several different images
    radius: float  # a cosine distance
    unrelated: float = 1.0  # the usual one between unrelated pictures; it bears only on widening

    def distances(self, pooled: np.ndarray) -> np.ndarray:
        """To the nearest mean."""
        return 1 - (unit_length(pooled) @ self.means.T).max(1)

    def holds(self, pooled: np.ndarray) -> np.ndarray:
        return self.distances(pooled) <= self.radius

    def widened_to(self, distances: np.ndarray) -> "KnownRegion":
        """So that it also holds photos like some that lie at these distances."""
        return KnownRegion(self.means, max(self.radius, radius_for(distances, self.unrelated)), self.unrelated)

    def holding(self, pooled: np.ndarray) -> "KnownRegion":
        """So that it holds most of these images, with no allowance, since nobody has vouched for them."""
        usual = float(np.quantile(self.distances(pooled), _USUAL_SHARE))
        return replace(self, radius=max(self.radius, min(usual, self.unrelated * (1 - _WAY_TO_UNRELATED))))


def unrelated_distance(config: Architecture) -> float:
    """Half of a SigLIP vector is the same for every photo. Its attention pooling tells it from the other families."""
    return 0.5 if config.pooling == "attention" else 1.0


def radius_for(distances: np.ndarray, unrelated: float = 1.0) -> float:
    """From those of images that had no part in what they are measured against."""
    usual = max(float(np.quantile(distances, _USUAL_SHARE)), 1e-3)  # Vectors may have been stored in half precision.
    return min(_ALLOWANCE * usual, usual + _WAY_TO_UNRELATED * max(unrelated - usual, 0))


@dataclass(frozen=True)
class ClassMeans:
    """It has a row for each image, so that a group can be left out. Only its `region` is ever saved."""

    vectors: np.ndarray  # (images, width), at unit length
    classes: np.ndarray  # (images,): the mean that each is part of
    groups: np.ndarray  # (images,)
    unrelated: float

    @classmethod
    def fit(
        cls, pooled: np.ndarray, labels: Sequence[Hashable], groups: np.ndarray, unrelated: float = 1.0
    ) -> "ClassMeans | None":
        """None if there are too few images to hide each among the others."""
        vectors = unit_length(pooled)
        kept = _first_copies(vectors)
        if len(kept) < FEWEST_IN_A_MEAN:
            return None
        numbers: dict[Hashable, int] = {}
        classes = np.array([numbers.setdefault(labels[index], len(numbers)) for index in kept])
        return cls(vectors[kept], _merge_small(vectors[kept], classes), groups[kept], unrelated)

    def region(self) -> KnownRegion:
        means = unit_length(_sums(self.vectors, self.classes))
        return KnownRegion(means, 0.0, self.unrelated).widened_to(self.left_out_distances(self.vectors, self.groups))

    def left_out_distances(self, pooled: np.ndarray, groups: np.ndarray) -> np.ndarray:
        """Each image's cosine distance to the nearest mean of the images outside its group."""
        sums, vectors = _sums(self.vectors, self.classes), unit_length(pooled)
        cosines = vectors @ unit_length(sums).T  # (images, means)
        asking = _places(groups.tolist())
        for (group, mean), inside in _places(list(zip(self.groups.tolist(), self.classes, strict=True))).items():
            if rows := asking.get(group):
                is_whole_class = len(inside) == (self.classes == mean).sum()
                others = unit_length(sums[mean] - self.vectors[inside].sum(0))
                cosines[rows, mean] = 0.0 if is_whole_class else vectors[rows] @ others
        return 1 - cosines.max(1)


def _places(keys: Sequence) -> dict:
    places = defaultdict(list)
    for index, key in enumerate(keys):
        places[key].append(index)
    return places


def _first_copies(vectors: np.ndarray) -> np.ndarray:
    """The mean of one image's copies would be that image."""
    exact = unit_length(vectors.astype(float))
    is_copy = np.tril(exact @ exact.T > 1 - _SAME_IMAGE**2 / 2, -1).any(1)
    return np.flatnonzero(~is_copy)


def _merge_small(vectors: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Numbers from 0 up. A class with too few images joins the one that is most like it."""
    classes, sums = classes.copy(), _sums(vectors, classes)
    while (counts := np.bincount(classes)).min() < FEWEST_IN_A_MEAN:
        small = counts.argmin()
        likeness = unit_length(sums) @ sums[small]
        likeness[small] = -np.inf
        nearest = likeness.argmax()
        sums[nearest] += sums[small]
        sums = np.delete(sums, small, axis=0)
        classes[classes == small] = nearest
        classes[classes > small] -= 1
    return classes


def _sums(vectors: np.ndarray, classes: np.ndarray) -> np.ndarray:
    sums = np.zeros((classes.max() + 1, vectors.shape[1]), vectors.dtype)
    np.add.at(sums, classes, vectors)
    return sums
