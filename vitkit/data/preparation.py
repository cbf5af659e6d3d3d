"""What every job does before it learns from images: check them all, find the copies, and group those."""

import logging
from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from .audit import Audit, audit, require_readable
from .duplicates.finding import MOST_IMAGES, grouped, near_duplicates
from .occasions import Occasions, by_occasion
from .signs import time_signs
from .splits import SPLITS, LabelledData, Split

logger = logging.getLogger("vitkit")


@dataclass(frozen=True)
class Prepared:
    splits: dict[str, Split]  # with only their readable images, and the digests of those
    audit: Audit
    copies: dict[str, np.ndarray]  # for each split that was compared: near-duplicates share a number, across splits too

    def occasions(self, *names: str, only: np.ndarray | None = None) -> Occasions:
        """These splits as one, or `only` some of those images.

        Its groups join the user's own, identical files, near-duplicates and the images of one occasion.
        """
        first, *others = (self.splits[name] for name in names)
        images = sum(others, first)
        copies = np.concatenate([self.copies[name] for name in names]) if self.copies else None
        if only is not None:
            images, copies = images.select(only), None if copies is None else copies[only]
        return by_occasion(grouped(images, copies))

    def grouped(self, *names: str) -> Split:
        return self.occasions(*names).images


def prepare(
    data: LabelledData,
    skip_unreadable: bool = False,
    compared: Collection[str] = SPLITS,
    needed: Collection[str] | None = None,
) -> Prepared:
    """Unreadable images are an error, or else leave `data`. Near-duplicates are sought among the `compared` splits.

    If only some splits are `needed`, the others are there to be compared with, as far as they can be read.
    """
    names = [name for name in data.splits if name in compared]
    if names and sum(map(len, data.splits.values())) > MOST_IMAGES:
        logger.warning(f"past {MOST_IMAGES:,} images, only identical files are grouped; --group-column can do the rest")
        names = []
    found = audit(data, with_sketches=bool(names))
    if needed is not None:
        _forgive_unreadable(data, found, needed)
    require_readable(data, found, skip_unreadable)
    if data.group_column is None:
        _add_time_signs(data, found.times)
    names = [name for name in names if name in data.splits]
    if not names:
        return Prepared(dict(data.splits), found, {})
    first, *others = splits = [data.splits[name] for name in names]
    numbers = near_duplicates(sum(others, first), found.sketches)
    starts = np.cumsum([len(split) for split in splits])[:-1]
    return Prepared(dict(data.splits), found, dict(zip(names, np.split(numbers, starts), strict=True)))


def _forgive_unreadable(data: LabelledData, found: Audit, needed: Collection[str]) -> None:
    faulty = {data.splits[name].describe(int(i)) for name in needed for i in np.flatnonzero(found.digests[name] == 0)}
    found.unreadable = {file: fault for file, fault in found.unreadable.items() if file in faulty}
    for name in data.splits.keys() - needed:
        if not found.digests[name].any():
            del data.splits[name], found.digests[name]


def _add_time_signs(data: LabelledData, times: dict[int, int]) -> None:
    """Of all the splits at once, since a sitting may span them."""
    splits = {name: split for name, split in data.splits.items() if name in SPLITS}
    digests = np.concatenate([np.asarray(split.digests) for split in splits.values()])
    signs, start = time_signs(np.array([times.get(digest, 0) for digest in digests.tolist()])), 0
    for name, split in splits.items():
        own = {sign: numbers[start : start + len(split)] for sign, numbers in signs.items()}
        data.splits[name] = replace(split, signs=split.signs | own)
        start += len(split)
