"""What every job does before it learns from images: check them all, find the copies, and group those."""

import logging
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from .audit import Audit, audit, require_readable
from .duplicates.finding import MOST_IMAGES, grouped, near_duplicates
from .splits import SPLITS, LabelledData, Split

logger = logging.getLogger("vitkit")


@dataclass(frozen=True)
class Prepared:
    splits: dict[str, Split]  # with only their readable images, and the digests of those
    audit: Audit
    copies: dict[str, np.ndarray]  # for each split that was compared: near-duplicates share a number, across splits too

    def grouped(self, *names: str) -> Split:
        """These splits as one. Its groups join the user's own, identical files and near-duplicates."""
        first, *others = (self.splits[name] for name in names)
        copies = np.concatenate([self.copies[name] for name in names]) if self.copies else None
        return grouped(sum(others, first), copies)


def prepare(data: LabelledData, skip_unreadable: bool = False, compared: Collection[str] = SPLITS) -> Prepared:
    """Unreadable images are an error, or else leave `data`. Near-duplicates are sought among the `compared` splits."""
    names = [name for name in data.splits if name in compared]
    if names and sum(map(len, data.splits.values())) > MOST_IMAGES:
        logger.warning(f"past {MOST_IMAGES:,} images, only identical files are grouped; --group-column can do the rest")
        names = []
    found = audit(data, with_sketches=bool(names))
    require_readable(data, found, skip_unreadable)
    if not names:
        return Prepared(dict(data.splits), found, {})
    first, *others = splits = [data.splits[name] for name in names]
    numbers = near_duplicates(sum(others, first), found.sketches)
    starts = np.cumsum([len(split) for split in splits])[:-1]
    return Prepared(dict(data.splits), found, dict(zip(names, np.split(numbers, starts), strict=True)))
