"""A run's images, read and checked before any of them is trained on."""

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..data.audit import fingerprint
from ..data.duplicates.finding import members
from ..data.holdout import held_out_indices
from ..data.preparation import Prepared, prepare
from ..data.sources import describe, load_data, load_unlabelled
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
        raise ValueError(f"{describe(source)} has only a {first_few(data.splits)} split; add a train split")
    test = data.splits.pop("test", None)  # Training never looks at it.
    if settings.unlabelled:
        data.splits["unlabelled"] = load_unlabelled(settings.unlabelled)
    compared = ("train", "validation") if settings.groups_near_duplicates else ()
    prepared = prepare(data, settings.skip_unreadable, compared)
    found = prepared.audit
    for warning in found.warnings:
        logger.warning(warning)
    facts: dict[str, Any] = {}
    for name, split in data.splits.items():
        facts[f"{name}_images"] = len(split)
        facts[f"{name}_fingerprint"] = fingerprint(split)
    unlabelled = data.splits.pop("unlabelled", None)

    classes = settings.classes or list(data.splits["train"].counts())
    if len(classes) < 2:
        raise ValueError(
            f"{describe(source)} has one class, {first_few(classes)}; give the folder that holds two or more"
        )
    for split in data.splits.values():
        split.targets(classes, data.task)  # Names any label that is not among them.
    sizes = " and ".join(f"{len(split)} {name}" for name, split in data.splits.items())
    logger.info(f"{len(classes)} classes, {sizes} images; {len(data.ignored)} other files ignored")
    _warn_of_leaks(prepared, bool(settings.reading.group_column))
    alike = _count_near_duplicates(prepared)
    data.splits["train"] = prepared.grouped("train")
    return Inputs(data, unlabelled, facts, found.unreadable, test is not None, alike, found.bit_depth)


def _warn_of_leaks(prepared: Prepared, has_named_groups: bool) -> None:
    train, validation = prepared.splits["train"], prepared.splits.get("validation")
    if validation is None:
        return
    if has_named_groups and np.isin(np.asarray(validation.groups), np.asarray(train.groups)).any():
        logger.warning("some groups are in both the training and the validation split, so the score is too high")
    leaked = np.flatnonzero(np.isin(prepared.copies.get("validation", []), prepared.copies.get("train", []))).tolist()
    if leaked:
        logger.warning(
            f"{len(leaked)} of the {len(validation)} validation images have near-duplicates among the training images, "
            f"such as {validation.describe(leaked[0])}, so the score is too high; `vitkit review` lists them"
        )


def _count_near_duplicates(prepared: Prepared) -> int:
    sizes = [len(group) for group in members(prepared.copies["train"])] if prepared.copies else []
    if sizes:
        logger.info(f"{sum(sizes)} training images are near-duplicates, in {len(sizes)} groups; each stays together")
    return sum(sizes)
