"""Group images by every sign of their occasion, as far as that leaves something to score."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from .files import natural_order
from .splits import Sign, Split

_MOST_OF_A_CLASS = 0.8  # Without a group that holds more, too little of the class is left to learn it from.


@dataclass(frozen=True)
class Occasions:
    images: Split  # with their groups
    signs: list[Sign]  # those that keep some images together
    only_one: dict[str, list[str]]  # a sign's name -> the classes that it shows to be from one occasion

    def record(self) -> dict[str, Any]:
        return {"grouped_by": names_of(self.signs), "one_occasion": self.only_one}


def names_of(signs: list[Sign]) -> list[str]:
    return list(dict.fromkeys(sign.name for sign in signs))


def finest_first(split: Split) -> list[Sign]:
    return sorted(split.signs, key=lambda sign: -_count_occasions(split.signs[sign]))


def _count_occasions(numbers: np.ndarray) -> int:
    return len(np.unique(_each_alone_if_zero(numbers)))


def repeats(numbers: np.ndarray) -> bool:
    """Whether a sign puts any two images together."""
    return _count_occasions(numbers) < len(numbers)


def by_occasion(split: Split) -> Occasions:
    """Each sign joins the groups that the split has so far. Where one would take in a class, that keeps its own."""
    assert split.digests is not None
    classes, groups = _Classes(split), np.unique(np.asarray(split.groups), return_inverse=True)[1]
    used, only_one = [], dict[str, list[str]]()
    for sign in finest_first(split):
        numbers = split.signs[sign]
        if names := classes.engulfed_by(_each_alone_if_zero(numbers)):
            only_one[sign.name] = natural_order({*names, *only_one.get(sign.name, ())})
        while True:
            joined = _joined(groups, numbers)
            exempt = np.isin(groups, groups[classes.engulfed_images(joined)]) & (numbers > 0)
            if not exempt.any():
                break
            numbers = np.where(exempt, 0, numbers)
        groups = joined
        if repeats(numbers):
            used.append(sign)
    _, first, group = np.unique(groups, return_index=True, return_inverse=True)
    return Occasions(replace(split, groups=split.digests[first][group]), used, only_one)


def _each_alone_if_zero(numbers: np.ndarray) -> np.ndarray:
    """Groups, counted from 0."""
    values, occasion = np.unique(numbers, return_inverse=True)
    return np.where(numbers > 0, occasion, len(values) + np.arange(len(numbers)))


def _joined(groups: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    occasions = len(groups) + _each_alone_if_zero(numbers)
    size = occasions.max() + 1
    links = coo_array((np.ones(len(groups)), (groups, occasions)), (size, size))
    return np.unique(connected_components(links, directed=False)[1][groups], return_inverse=True)[1]


class _Classes:
    """A split's labels, as pairs of an image and a class."""

    def __init__(self, split: Split) -> None:
        self.names = list(split.counts())
        ids = {name: number for number, name in enumerate(self.names)}
        pairs = [(index, ids[name]) for index, names in enumerate(split.labels) for name in names or ()]
        self.images, self.ids = np.array(pairs, int).reshape(-1, 2).T

    def _are_engulfed(self, groups: np.ndarray) -> np.ndarray:
        _, cell, inside = np.unique(
            groups[self.images] * len(self.names) + self.ids, return_inverse=True, return_counts=True
        )
        return inside[cell] > np.maximum(1, _MOST_OF_A_CLASS * np.bincount(self.ids)[self.ids])

    def engulfed_images(self, groups: np.ndarray) -> np.ndarray:
        """Those in a group that holds nearly all of one of their classes."""
        return self.images[self._are_engulfed(groups)]

    def engulfed_by(self, groups: np.ndarray) -> list[str]:
        return [self.names[number] for number in np.unique(self.ids[self._are_engulfed(groups)])]
