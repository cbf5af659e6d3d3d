"""What every job does before it learns from images: check them all, find the copies, and group those."""

import logging
from collections.abc import Collection
from dataclasses import dataclass, field, replace

import numpy as np

from .audit import Audit, audit, require_readable
from .duplicates.finding import MOST_IMAGES, near_duplicates
from .examining import DecodedPixels
from .group_keys import time_keys
from .grouping import Grouping, group_images
from .splits import SPLITS, LabelledData, Split

logger = logging.getLogger("vitkit")


@dataclass(frozen=True)
class Prepared:
    splits: dict[str, Split]  # with only their readable images, and the digests of those
    audit: Audit
    unchecked: dict[str, int]  # for each split, the images that were left out since a model guessed their labels
    # For each split that was compared, the numbers of `NearDuplicates`. They hold across splits.
    copies: dict[str, np.ndarray] = field(default_factory=dict)
    families: dict[str, np.ndarray] = field(default_factory=dict)

    def grouping(self, *names: str, only: np.ndarray | None = None) -> Grouping:
        """Of these splits as one, or of `only` some of those images."""
        first, *others = (self.splits[name] for name in names)
        images = sum(others, first)
        families = np.concatenate([self.families[name] for name in names]) if self.families else None
        if only is not None:
            images, families = images.select(only), None if families is None else families[only]
        return group_images(images, families)

    def grouped(self, *names: str) -> Split:
        return self.grouping(*names).images


def prepare(
    data: LabelledData,
    skip_unreadable: bool = False,
    compared: Collection[str] = SPLITS,
    needed: Collection[str] | None = None,
    decoded: DecodedPixels | None = None,
) -> Prepared:
    """Unreadable images are an error, or else leave `data`. Near-duplicates are sought among the `compared` splits.

    If only some splits are `needed`, the others are there to be compared with, as far as they can be read.
    """
    names = [name for name in data.splits if name in compared]
    if names and sum(map(len, data.splits.values())) > MOST_IMAGES:
        logger.warning(f"past {MOST_IMAGES:,} images, only identical files are grouped; --group-column can do the rest")
        names = []
    found = audit(data, with_sketches=bool(names), decoded=decoded)
    if needed is not None:
        _forgive_unreadable(data, found, needed)
    require_readable(data, found, skip_unreadable)
    if data.group_column is None:
        _add_time_keys(data, found.times)
    names = [name for name in names if name in data.splits]
    prepared = Prepared(dict(data.splits), found, {name: len(split) for name, split in data.unchecked.items()})
    if not names:
        return prepared
    first, *others = splits = [data.splits[name] for name in names]
    starts = np.cumsum([len(split) for split in splits])[:-1]
    copies, families = (
        dict(zip(names, np.split(numbers, starts), strict=True))
        for numbers in near_duplicates(sum(others, first), found.sketches)
    )
    return replace(prepared, copies=copies, families=families)


def _forgive_unreadable(data: LabelledData, found: Audit, needed: Collection[str]) -> None:
    faulty = {data.splits[name].describe(int(i)) for name in needed for i in np.flatnonzero(found.digests[name] == 0)}
    found.unreadable = {file: fault for file, fault in found.unreadable.items() if file in faulty}
    for name in data.splits.keys() - needed:
        if not found.digests[name].any():
            del data.splits[name], found.digests[name]


def _add_time_keys(data: LabelledData, times: dict[int, int]) -> None:
    """Of all the splits at once, since a sitting may span them."""
    splits = {name: split for name, split in data.splits.items() if name in SPLITS}
    digests = np.concatenate([np.asarray(split.digests) for split in splits.values()])
    keys, start = time_keys(np.array([times.get(digest, 0) for digest in digests.tolist()])), 0
    for name, split in splits.items():
        own = {key: numbers[start : start + len(split)] for key, numbers in keys.items()}
        data.splits[name] = replace(split, group_keys=split.group_keys | own)
        start += len(split)
