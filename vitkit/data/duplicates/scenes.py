"""What the labels say of the links: which make a copy or a burst, and which only a fixed camera or a chain."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from ..splits import Split
from .links import MOST_DIFFERENCE, Link, linked, members

_MOST_OF_A_CLASS = 2 / 3  # Kept together, more than that could not be scored.
_BURST_SHARE, _CAMERA_SHARE = 1 / 4, 1 / 8  # of a class
_FEW_SHOTS, _FEW_COPIES = 4, 8  # So few images are never taken for a fixed camera, or for a chain.
_LEVELS = np.geomspace(MOST_DIFFERENCE, MOST_DIFFERENCE / 16, 9)


class Scenes:
    def __init__(self, images: Split) -> None:
        self._labels = [None if names is None else frozenset(names) for names in images.labels]
        self._counts = Counter(name for names in self._labels for name in names or ())

    def engulfed(self, group: list[int]) -> list[str]:
        """The classes that lie mostly in the group."""
        shares = self._shares(group)
        return sorted(name for name, share in shares.items() if share > _MOST_OF_A_CLASS and self._counts[name] > 1)

    def without_fixed_cameras(self, links: list[Link]) -> list[Link]:
        """Where one background is behind most of a class, or much of several, only true copies stay linked."""
        fixed = self._mask(group for group in self._groups(links) if self._is_fixed_camera(group))
        limits = self._chain_limits([link for link in links if fixed[link.first]])
        links = [link for link in links if link.is_copy or not fixed[link.first]]
        return [link for link in links if link.difference < min(limits[link.first], limits[link.second])]

    def duplicates(self, links: list[Link]) -> list[Link]:
        """The links by which one image gives away another's label: copies, and the frames of a burst."""
        in_burst = self._mask(group for group in self._groups(links) if self._is_burst(group))
        by_design = self._turned_by_design(links)
        return [link for link in links if (link.is_copy or in_burst[link.first]) and link not in by_design]

    def _chain_limits(self, links: list[Link]) -> np.ndarray:
        """For each image, the difference that its copies stay under.

        Parts can differ less than copies may, and so form a chain. A true copy is far closer than the chain's links.
        """
        limits = np.full(len(self._labels), np.inf)
        for level in _LEVELS:
            for group in self._groups([link for link in links if link.difference <= level]):
                is_rest_of_chain = np.isfinite(limits[group[0]]) and self._is_mixed(group)
                if is_rest_of_chain or self._is_chain(group):
                    limits[group] = level / 2
        return limits

    def _turned_by_design(self, links: list[Link]) -> set[Link]:
        """Where one class is another's mirror image, as with left and right, a twin in the other is no mistake."""
        across = [link for link in links if link.is_turned and self._is_mixed([link.first, link.second])]
        shares = self._shares({index for link in across for index in (link.first, link.second)})
        turned = {name for name, share in shares.items() if share > 1 / 2}
        return {link for link in across if turned & self._shares([link.first, link.second]).keys()}

    def _is_fixed_camera(self, group: list[int]) -> bool:
        if len(group) <= _FEW_SHOTS:
            return False
        seen = sum(share >= _CAMERA_SHARE for share in self._shares(group).values())
        return bool(self.engulfed(group)) or (self._is_mixed(group) and seen > 1)

    def _is_chain(self, group: list[int]) -> bool:
        return len(group) > _FEW_COPIES and not self._is_small(group)

    def _is_burst(self, group: list[int]) -> bool:
        return self._is_small(group) and not self._is_mixed(group)

    def _is_small(self, group: list[int]) -> bool:
        return max(self._shares(group).values(), default=len(group) / len(self._labels)) <= _BURST_SHARE

    def _is_mixed(self, group: list[int]) -> bool:
        return len({self._labels[index] for index in group} - {None}) > 1

    def _shares(self, group: Iterable[int]) -> dict[str, float]:
        """How much of each class the group holds."""
        inside = Counter(name for index in group for name in self._labels[index] or ())
        return {name: count / self._counts[name] for name, count in inside.items()}

    def _groups(self, links: list[Link]) -> list[list[int]]:
        return members(linked(len(self._labels), links))

    def _mask(self, groups: Iterable[list[int]]) -> np.ndarray:
        mask = np.zeros(len(self._labels), bool)
        mask[[index for group in groups for index in group]] = True
        return mask
