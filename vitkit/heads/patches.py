"""A head that scores every patch: by how far it lies from the normal class's patches, and by any defects it was shown.

An image's patches are (blocks, patches, width). Only statistics of many images are kept, and no image's own patch.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from scipy.linalg import solve_triangular

from ..architecture import CENTROIDS, TOP_PATCHES
from .calibration import fit_temperature
from .class_means import FEWEST_IN_A_MEAN
from .features import unit_gain
from .operating_points import lowest_of
from .ridge import Linear, Ridge
from .tasks import SINGLE_LABEL

FALSE_ALARMS = 0.05
FEWEST_FOR_THRESHOLD = round(1 / FALSE_ALARMS) - 1  # normal images: a new one passes the highest of n once in n + 1
_SAMPLED_IMAGES, _SAMPLED_PATCHES, _ROUNDS = 200, 8000, 6  # of k-means
_PENALTY = 1.0
_STRENGTH = 3.0  # of what the defects teach, in standard deviations of normal images' novelty
_SHRINKAGE = 10.0  # A direction counts half once usual patches vary along it this many times as much as along others.
_FREAK = 4  # A score is one if the others foretell none so high in this many times the images.
_PAST_A_TIE = 1e-3
_MOST_ROOM = 2.0  # standard deviations by which the threshold may rise towards the defects

Read = Callable[[np.ndarray], Iterable[np.ndarray]]  # the patches of some images, whose numbers ascend


@dataclass(frozen=True)
class Usual:
    """What the patches of normal images are like."""

    metric: np.ndarray  # (blocks, width, width): it shrinks the few directions in which they vary most, such as light
    centroids: np.ndarray  # (blocks, `CENTROIDS`, width), after that

    @classmethod
    def fit(cls, sample: np.ndarray, images: np.ndarray) -> "Usual":
        """`images` says which image each of the sampled patches is from."""
        centroids = np.stack([_centroids(block, images) for block in sample])
        rests = sample - np.take_along_axis(centroids, _gaps(sample, centroids).argmin(-1)[..., None], axis=1)
        variances, directions = np.linalg.eigh(rests.mT @ rests)
        usual = _SHRINKAGE * variances.mean(-1, keepdims=True).clip(1e-6)
        metric = directions / np.sqrt(1 + variances / usual)[:, None]
        return cls(metric, centroids @ metric)

    def distances(self, patches: np.ndarray) -> np.ndarray:
        """(patches, blocks): the mean squared distance to the nearest centroid."""
        points = patches @ self.metric
        return (_gaps(points, self.centroids).min(-1) + np.square(points).sum(-1)).T / points.shape[-1]


@dataclass
class PatchHead:
    """A patch's logit for a defect is its novelty, plus a linear score of the patch. For the normal class it is 0."""

    classes: int
    normal: int

    # What `fit` learns
    usual: Usual = field(init=False)
    linear: Linear = field(init=False)  # on a patch's distances, followed by the patch in each block
    temperature: float = field(init=False)
    left_out: np.ndarray = field(init=False)  # each image's logits, by a fit without its fold

    def fit(self, read: Read, ids: np.ndarray, folds: np.ndarray) -> Self:
        """Each image has a class id and a fold. The images are read up to three times, and never held together."""
        is_normal, rows = ids == self.normal, np.arange(len(ids))
        sample, owners = _sample(read, rows[is_normal])
        self.usual = Usual.fit(sample, owners)
        gains = 1 / self.usual.distances(sample).std(0).clip(1e-6)  # The blocks count alike.
        outside = {fold: folds[owners] != fold for fold in np.unique(folds)}
        usual_without = {fold: Usual.fit(sample[:, kept], owners[kept]) for fold, kept in outside.items()}

        novelties, oddest = [], []
        for patches, fold in zip(read(rows), folds, strict=True):
            patches = patches.astype(np.float32)
            novelties.append(usual_without[fold].distances(patches) @ gains)
            oddest.append(patches[:, np.argsort(novelties[-1])[-TOP_PATCHES:]].mean(1).ravel())
        spread = max(_top_mean(np.array(novelties)[is_normal].T).std(), 1e-3)
        novelty = np.array(novelties) / spread  # (images, patches)

        if is_normal.all():
            scorer = Linear(np.zeros((self.classes, len(oddest[0])), np.float32), np.zeros(self.classes, np.float32))
            scores = _top_mean(novelty.T)[:, None].repeat(self.classes, 1)
        else:
            teaching = _Teaching(np.array(oddest), ids, _side_by_side(sample), self.classes, self.normal)
            scorer, without = teaching.scorer(rows), {fold: teaching.scorer(rows[folds != fold]) for fold in outside}
            learnt = (without[fold](_side_by_side(patches)) for patches, fold in zip(read(rows), folds, strict=True))
            scores = np.stack([_top_mean(own[:, None] + more) for own, more in zip(novelty, learnt, strict=True)])

        is_defect = np.arange(self.classes) != self.normal
        highest = scores[:, is_defect].max(1)
        threshold = _threshold(highest[is_normal], highest[~is_normal])
        logits, labels = (scores - threshold) * is_defect, np.eye(self.classes)[ids]
        self.temperature = 1.0 if is_normal.all() else fit_temperature(logits, labels, SINGLE_LABEL)
        self.left_out, scale = logits / self.temperature, is_defect / np.float32(self.temperature)
        weight = np.hstack([np.tile(gains / spread, (self.classes, 1)), scorer.weight])
        self.linear = Linear(weight * scale[:, None], (scorer.bias - threshold) * scale)
        return self

    def patch_logits(self, patches: np.ndarray) -> np.ndarray:
        """(patches, classes), of one image."""
        patches = patches.astype(np.float32)
        return self.linear(np.hstack([self.usual.distances(patches), _side_by_side(patches)]))

    def decision_function(self, images: Iterable[np.ndarray]) -> np.ndarray:
        return np.stack([_top_mean(self.patch_logits(patches)) for patches in images])


class _Teaching:
    """Ridge regression of the labels on the mean of each image's oddest patches, where a defect most likely lies.

    They are whitened first, so that the ways in which normal patches differ count for little.
    """

    def __init__(self, oddest: np.ndarray, ids: np.ndarray, sample: np.ndarray, classes: int, normal: int) -> None:
        covariance = np.cov(sample, rowvar=False, dtype=np.float32)
        covariance += max(covariance.diagonal().mean(), 1e-6) * np.eye(len(covariance), dtype=np.float32)
        self._root = np.linalg.cholesky(covariance)
        whitened = solve_triangular(self._root, oddest.T, lower=True).T
        self._gain = unit_gain(whitened)
        self._vectors, self._ids, self._classes, self._normal = whitened * self._gain, ids, classes, normal

    def scorer(self, rows: np.ndarray) -> Linear:
        """For each class, about `_STRENGTH` on its own defects, and as far below 0 on normal images."""
        ids, alone = self._ids[rows], np.arange(len(rows))
        weights = 1 / np.bincount(ids)[ids]
        ridge = Ridge(self._vectors[rows], alone, (weights / weights.mean()).astype(np.float32), alone[:1])
        labels = np.eye(self._classes)[ids]
        weight, bias = ridge.fit(ridge.condense(_STRENGTH * (labels - labels[:, [self._normal]])), _PENALTY)
        return Linear(solve_triangular(self._root, (weight * self._gain).T, lower=True, trans="T").T, bias)


def _threshold(normal: np.ndarray, defects: np.ndarray) -> float:
    """It gives `FALSE_ALARMS`, or fewer where the defects leave room."""
    if len(normal) < FEWEST_FOR_THRESHOLD:
        least = -lowest_of(FEWEST_FOR_THRESHOLD, -normal)
    else:  # With few images it rests on the highest, which may be a freak, or a defect that was overlooked.
        foretold = -lowest_of(_FREAK * len(normal), -np.sort(normal)[:-1])
        least = min(float(np.quantile(normal, 1 - FALSE_ALARMS, method="weibull")), foretold)
    gap = float(np.quantile(defects, FALSE_ALARMS, method="lower")) - least if len(defects) else 0.0
    return least + float(np.clip(gap / 2, _PAST_A_TIE, _PAST_A_TIE + _MOST_ROOM * normal.std()))


def _top_mean(by_patch: np.ndarray) -> np.ndarray:
    return np.sort(by_patch, axis=0)[-TOP_PATCHES:].mean(0)


def _side_by_side(patches: np.ndarray) -> np.ndarray:
    """(patches, blocks x width)"""
    return np.concatenate(patches, axis=1, dtype=np.float32)


def _sample(read: Read, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Some patches of some of these images, and the image that each is from."""
    rng = np.random.default_rng(0)
    rows = np.sort(rng.permutation(rows)[:_SAMPLED_IMAGES])
    parts = [each[:, rng.permutation(each.shape[1])[: _SAMPLED_PATCHES // len(rows)]] for each in read(rows)]
    return np.concatenate(parts, axis=1, dtype=np.float32), rows.repeat(parts[0].shape[1])


def _gaps(points: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    """(..., points, centroids): the squared distances, less each point's own squared length."""
    return np.square(centroids).sum(-1)[..., None, :] - 2 * points @ centroids.mT


def _centroids(points: np.ndarray, images: np.ndarray) -> np.ndarray:
    """By k-means. One that draws on few images would give those away, and take their oddities for usual, so it goes."""
    centroids = points[np.random.default_rng(0).permutation(len(points))[:CENTROIDS]]
    for _ in range(_ROUNDS):
        nearest = _gaps(points, centroids).argmin(1)
        members = (nearest == np.unique(nearest)[:, None]).astype(np.float32)
        centroids = members @ points / members.sum(1, keepdims=True)
    drawn_on = np.array([len(np.unique(images[row > 0])) for row in members])
    is_shared = drawn_on >= min(FEWEST_IN_A_MEAN, len(np.unique(images)))
    kept = centroids[is_shared] if is_shared.any() else points.mean(0)
    return np.resize(kept, (CENTROIDS, points.shape[1]))  # They repeat, to fill the places of the others.
