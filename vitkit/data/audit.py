"""Open every image once, before anything depends on it: what is unreadable, and what is a copy of what."""

import hashlib
import logging
import statistics
from collections import defaultdict
from dataclasses import dataclass, field, replace
from itertools import chain

import numpy as np
from tqdm.auto import tqdm

from ..image_reading import ImageError
from ..support.machine import batched, map_ahead
from ..support.store import trim_store
from ..support.text import first_few
from .duplicates.sketches import Sketch
from .examining import DecodedPixels, Examiner
from .files import natural_order
from .splits import LabelledData, Split

logger = logging.getLogger("vitkit")


@dataclass
class Audit:
    digests: dict[str, np.ndarray] = field(default_factory=dict)  # per split, a hash of each file; 0 if unreadable
    unreadable: dict[str, str] = field(default_factory=dict)  # file or row -> why
    across_splits: list[list[str]] = field(default_factory=list)  # groups of identical files
    across_labels: list[list[str]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    sketches: dict[int, Sketch] = field(default_factory=dict)  # by digest
    times: dict[int, int] = field(default_factory=dict)  # by digest: when a photo was taken, if it says
    aspects: dict[int, float] = field(default_factory=dict)  # by digest: width over height
    bit_depth: int | None = None  # what the 16-bit training images use of their bits, if there are any

    def aspects_of(self, split: Split) -> np.ndarray:
        return np.array([self.aspects[digest] for digest in np.asarray(split.digests).tolist()])


def audit(data: LabelledData, with_sketches: bool = False, decoded: DecodedPixels | None = None) -> Audit:
    found, examiner = Audit(), Examiner(with_sketches, decoded)
    depths: dict[str, dict[int, int]] = {name: {} for name in data.splits}  # of each 16-bit image, by its index
    total = sum(map(len, data.splits.values()))
    with tqdm(desc="checking images", total=total, unit="img", leave=False, delay=2) as progress:
        for name, split in data.splits.items():
            digests = found.digests[name] = np.zeros(len(split), np.uint64)
            chunks = map_ahead(examiner.examine, batched(split, 32))
            for index, (digest, depth, time, aspect, sketch, fault) in enumerate(chain.from_iterable(chunks)):
                digests[index], found.aspects[digest] = digest, aspect
                if fault:
                    found.unreadable[split.describe(index)] = fault
                if sketch:
                    found.sketches[digest] = sketch
                if time:
                    found.times[digest] = time
                if depth is not None:
                    depths[name][index] = depth
                progress.update()
    if with_sketches:  # Only then is anything stored.
        trim_store()
    _find_copies(data, found)
    _find_bit_depth(data, depths, found)

    for groups, how in (found.across_splits, "in more than one split"), (found.across_labels, "under two labels"):
        if groups:
            found.warnings.append(f"{len(groups)} files have identical copies {how}, such as {first_few(groups[0])}")
    if data.splits.keys() >= {"train", "validation"}:
        lacking = natural_order(data.splits["train"].counts().keys() - data.splits["validation"].counts().keys())
        if lacking:
            found.warnings.append(
                f"the validation split has no {first_few(lacking)}, so its score says nothing of that"
            )
    return found


def warn_of_imbalance(data: LabelledData) -> None:
    if data.splits and imbalance(data) >= 5:
        logger.warning(
            f"the classes are imbalanced: the largest has {imbalance(data):.0f} times the images of the smallest; "
            "consider --balance-classes"
        )


def imbalance(data: LabelledData) -> float:
    counts = next(iter(data.splits.values())).counts().values()
    return max(counts, default=1) / min(counts, default=1)


def require_readable(data: LabelledData, found: Audit, skip: bool) -> None:
    """List the unreadable files; then stop, or drop them from `data`, whose splits then know their digests."""
    for name, fault in found.unreadable.items():
        logger.warning(f"{'skipping' if skip else 'cannot read'} {name}: {fault}")
    if found.unreadable and not skip:
        raise ImageError(
            f"{len(found.unreadable)} unreadable: {first_few(found.unreadable, 3)}; repair or remove them, "
            "or pass --skip-unreadable"
        )
    for name, digests in found.digests.items():
        split = replace(data.splits[name], digests=digests).select(np.flatnonzero(digests))
        if lost := natural_order(data.splits[name].counts().keys() - split.counts().keys()):
            logger.warning(f"no {name} image of the class {first_few(lost)} is readable, so that class is left out")
        data.splits[name] = replace(split, groups=split.digests) if split.groups is None else split
        if not len(data.splits[name]):
            raise ImageError(f"no image of the {name} split is readable; repair them")


def content_hash(split: Split) -> str:
    """Changes when an image's content, label or place in the order does, but not when the folder moves."""
    labels = ascii(list(split.labels) if split.values is None else split.values.tolist())
    return hashlib.sha256(np.asarray(split.digests).tobytes() + labels.encode()).hexdigest()[:16]


def _find_bit_depth(data: LabelledData, depths: dict[str, dict[int, int]], found: Audit) -> None:
    """One for all the images, so that a dark one stays darker than a bright one."""
    images = [(depth, name, index) for name in depths for index, depth in depths[name].items()]
    deciding = [(depth, name, index) for depth, name, index in images if name in ("train", "unlabelled")] or images
    if not deciding:
        return
    found.bit_depth, name, index = max(deciding)
    usual = statistics.median_high(depth for depth, _, _ in deciding)
    if usual <= found.bit_depth - 4:
        found.warnings.append(
            f"most 16-bit images use only {usual} bits, but {data.splits[name].describe(index)} uses "
            f"{found.bit_depth}, so they are read as dark; if they are not, train with --bit-depth {usual}"
        )
    deepest, name, index = max(images)
    if deepest > found.bit_depth:
        found.warnings.append(
            f"the training images use {found.bit_depth} bits, but {data.splits[name].describe(index)} uses {deepest}, "
            f"so its brightest parts are read as white; to keep them, train with --bit-depth {deepest}"
        )


def _find_copies(data: LabelledData, found: Audit) -> None:
    values, counts = np.unique(np.concatenate(list(found.digests.values())), return_counts=True)
    groups = defaultdict(list)
    for name, digests in found.digests.items():
        for index in np.flatnonzero(np.isin(digests, values[(counts > 1) & (values > 0)])).tolist():
            groups[digests[index]].append((name, index))
    for group in groups.values():
        files = [data.splits[name].describe(index) for name, index in group]
        if len({name for name, _ in group}) > 1:
            found.across_splits.append(files)
        labels = [data.splits[name].labels[index] for name, index in group]
        if len({frozenset(names) for names in labels if names is not None}) > 1:
            found.across_labels.append(files)
