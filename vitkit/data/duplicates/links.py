"""Pairs of images that belong together, and the groups that chains of them make."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

MOST_DIFFERENCE = 2.0  # between copies of one picture; past it, two images share only a scene


class Link(NamedTuple):
    first: int
    second: int
    difference: float  # the largest local one, where 1 is about what saving again makes
    is_turned: bool = False  # or mirrored

    @property
    def is_copy(self) -> bool:
        return self.difference <= MOST_DIFFERENCE


def linked(count: int, links: Iterable[Link]) -> np.ndarray:
    """For each image, the number of its group."""
    return components(count, np.array([(link.first, link.second) for link in links], int).reshape(-1, 2))


def components(count: int, pairs: np.ndarray) -> np.ndarray:
    return connected_components(coo_array((np.ones(len(pairs)), tuple(pairs.T)), (count, count)), directed=False)[1]


def members(groups: np.ndarray) -> list[list[int]]:
    """Of each group that has several, the largest first."""
    order = np.argsort(groups, kind="stable")
    parts = np.split(order, np.flatnonzero(groups[order][1:] != groups[order][:-1]) + 1)
    return sorted((part.tolist() for part in parts if len(part) > 1), key=lambda part: (-len(part), part[0]))
