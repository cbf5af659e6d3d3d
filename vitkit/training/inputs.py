"""A run's images, read and checked before any of them is trained on."""

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..data.audit import Audit, audit, fingerprint, require_readable
from ..data.duplicates.finding import MOST_IMAGES, grouped, members, near_duplicates
from ..data.holdout import held_out_indices
from ..data.sources import load_data, load_unlabelled
from ..data.splits import LabelledData, Split
from ..support.text import first_few
from .settings import Settings

logger = logging.getLogger("vitkit")


@dataclass(frozen=True)
class Inputs:
    data: LabelledData  # without any test split
    unlabelled: Split | None
    facts: dict[str, Any]  # counts and hashes that identify the data
    skipped: dict[str, str]  # file -> why
    has_test_split: bool = False
    near_duplicates: int = 0  # training images that have one
    bit_depth: int | None = None  # what their 16-bit files use, if there are any

    def images_to_tune_on(self, seed: int) -> int:
        """The training images, less any that a method with checkpoints would hold out."""
        train = self.data.splits.get("train")
        if train is None or train.groups is None:
            return 0
        if "validation" in self.data.splits:
            return len(train)
        return len(train) - len(held_out_indices(train, train.groups, seed))


def read_inputs(source: Any, settings: Settings) -> Inputs:
    if source is None:
        return Inputs(LabelledData(named_classes=settings.classes), None, {}, {})
    data = load_data(source, settings.reading, settings.classes or ())
    data.named_classes = settings.classes
    if "train" not in data.splits:
        raise ValueError(f"{settings.data} has only a {first_few(data.splits)} split; add a train split")
    test = data.splits.pop("test", None)  # Training never looks at it.
    if settings.unlabelled:
        data.splits["unlabelled"] = load_unlabelled(settings.unlabelled)
    found = audit(data, with_sketches=settings.groups_near_duplicates and may_compare(data))
    require_readable(data, found, settings.skip_unreadable)
    for warning in found.warnings:
        logger.warning(warning)
    facts: dict[str, Any] = {}
    for name, split in data.splits.items():
        facts[f"{name}_images"] = len(split)
        facts[f"{name}_fingerprint"] = fingerprint(split)
    unlabelled = data.splits.pop("unlabelled", None)

    classes = settings.classes or list(data.splits["train"].counts())
    if len(classes) < 2:
        raise ValueError(f"{settings.data} has one class, {first_few(classes)}; give the folder that holds two or more")
    for split in data.splits.values():
        split.targets(classes, data.task)  # Names any label that is not among them.
    sizes = " and ".join(f"{len(split)} {name}" for name, split in data.splits.items())
    logger.info(f"{len(classes)} classes, {sizes} images; {len(data.ignored)} other files ignored")
    alike = _group(data, found, bool(settings.reading.group_column))
    return Inputs(data, unlabelled, facts, found.unreadable, test is not None, alike, found.bit_depth)


def may_compare(data: LabelledData) -> bool:
    if sum(map(len, data.splits.values())) <= MOST_IMAGES:
        return True
    logger.warning(f"past {MOST_IMAGES:,} images, only identical files are grouped; --group-column can do the rest")
    return False


def _group(data: LabelledData, found: Audit, has_named_groups: bool) -> int:
    """Give the training images their groups. Returns how many have a near-duplicate among them."""
    train, validation = data.splits["train"], data.splits.get("validation")
    if (
        validation is not None
        and has_named_groups
        and set(np.asarray(validation.groups)) & set(np.asarray(train.groups))
    ):
        logger.warning("some groups are in both the training and the validation split, so the score is too high")
    if not found.sketches:
        data.splits["train"] = grouped(train)
        return 0
    alike = near_duplicates(train if validation is None else train + validation, found.sketches)
    alike, of_validation = np.split(alike, [len(train)])
    leaked = np.flatnonzero(np.isin(of_validation, alike)).tolist()
    if validation is not None and leaked:
        logger.warning(
            f"{len(leaked)} of the {len(validation)} validation images have near-duplicates among the training images, "
            f"such as {validation.describe(leaked[0])}, so the score is too high; `vitkit review` lists them"
        )
    sizes = list(map(len, members(alike)))
    if sizes:
        logger.info(f"{sum(sizes)} training images are near-duplicates, in {len(sizes)} groups; each stays together")
    data.splits["train"] = grouped(train, alike)
    return sum(sizes)
