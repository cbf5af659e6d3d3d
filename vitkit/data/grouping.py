"""Group images by their content and by every group key, as far as that leaves something to score."""

from dataclasses import dataclass, replace

import numpy as np

from .duplicates.finding import without_whole_classes
from .duplicates.links import components
from .files import natural_order
from .splits import GroupKey, Split

_MOST_OF_A_CLASS = 0.8  # Without a group that holds more, too little of the class is left to learn it from.


@dataclass(frozen=True)
class Grouping:
    images: Split  # with their groups
    keys: list[GroupKey]  # those that keep some images together
    only_one: dict[str, list[str]]  # a key's name -> the classes that it shows to be one group each


def group_images(split: Split, families: np.ndarray | None) -> Grouping:
    """Identical files, the user's groups and each family stay together.

    Then each key joins the groups so far. Where one would take in a class, that class keeps its own.
    """
    assert split.digests is not None
    assert split.groups is not None
    groups = _joined(_each_alone_if_zero(split.digests), split.groups)
    if families is not None:
        groups = _joined(groups, without_whole_classes(split, families))
    classes, used, only_one = _Classes(split), [], dict[str, list[str]]()
    for key in finest_first(split):
        numbers = split.group_keys[key]
        if names := classes.engulfed_by(_each_alone_if_zero(numbers)):
            only_one[key.name] = natural_order({*names, *only_one.get(key.name, ())})
        while True:
            joined = _joined(groups, numbers)
            exempt = np.isin(groups, groups[classes.engulfed_images(joined)]) & (numbers > 0)
            if not exempt.any():
                break
            numbers = np.where(exempt, 0, numbers)
        groups = joined
        if repeats(numbers):
            used.append(key)
    _, first, group = np.unique(groups, return_index=True, return_inverse=True)
    named = split.digests[first][group]  # by a member, so that splits can be joined
    return Grouping(replace(split, groups=named), used, only_one)


def finest_first(split: Split) -> list[GroupKey]:
    return sorted(split.group_keys, key=lambda key: -_count_groups(split.group_keys[key]))


def repeats(numbers: np.ndarray) -> bool:
    """Whether a key puts any two images together."""
    return _count_groups(numbers) < len(numbers)


def _count_groups(numbers: np.ndarray) -> int:
    return len(np.unique(_each_alone_if_zero(numbers)))


def _each_alone_if_zero(numbers: np.ndarray) -> np.ndarray:
    """Groups, counted from 0."""
    values, group = np.unique(numbers, return_inverse=True)
    return np.where(numbers > 0, group, len(values) + np.arange(len(numbers)))


def _joined(groups: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    pairs = np.stack([groups, len(groups) + _each_alone_if_zero(numbers)], axis=1)
    return np.unique(components(pairs.max() + 1, pairs)[groups], return_inverse=True)[1]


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
