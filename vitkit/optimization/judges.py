"""The images that variants are judged on. A model is too sure of those that it learnt from, so they need care."""

import logging
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

import numpy as np

from ..architecture import Architecture, Task
from ..data.audit import Audit, audit, require_readable
from ..data.duplicates.finding import grouped, near_duplicates
from ..data.layouts.folders import NoLabels
from ..data.options import ReadOptions
from ..data.sources import load_data, load_unlabelled_splits, pick_split
from ..data.splits import LabelledData, Split
from ..features.probing import MOST_WHOLE_ROWS
from ..formats.destination import require_apart
from ..inference.training_set import TrainingSet

_FEWEST_IMAGES = 20
logger = logging.getLogger("vitkit")


@dataclass(frozen=True)
class ValidationOptions:
    """What the user asked to judge by."""

    data: str
    reading: ReadOptions
    split: str | None = None
    most_images: int = 1000
    seed: int = 0
    skip_unreadable: bool = False


class JudgedOn(StrEnum):
    """What the images are to the model. Only a loss on new ones says what it will lose on others."""

    NEW = "new"
    LEFT_OUT = "left out"  # Some or all are training images, each judged by a head that was fitted without it.
    LEARNT = "learnt"  # It has learnt from them, and that cannot be undone.
    UNKNOWN = "unknown"  # It keeps no hashes of its training images.


@dataclass(frozen=True)
class ValidationSet:
    images: Split  # all different
    kind: JudgedOn
    train_images: Split | None = None  # all that the head was fitted to, if it can be fitted again without each
    skipped: list[str] = field(default_factory=list)


def choose_validation_set(
    options: ValidationOptions, config: Architecture, known: TrainingSet | None, output: Path | None = None
) -> ValidationSet:
    """A test split is used only if it is asked for, or is all there is, since this is a kind of tuning."""
    data = _load(options, config)
    if output is not None:
        require_apart(output, data.files())
    name = options.split or next((name for name in ("validation", "train") if name in data.splits), None)
    name = pick_split(data, name, options.data)
    checker = _Checker(options.skip_unreadable)
    known = known if known is not None and len(known.digests) else None
    train_images = _train_images(data, known, checker)
    images, _ = checker.readable(data.splits[name].sample(options.most_images))
    if train_images is not None and name == "validation" and options.split is None:
        images += train_images.sample(options.most_images - len(images))
    images = images.select(np.unique(np.asarray(images.digests), return_index=True)[1])
    if len(images) < _FEWEST_IMAGES:
        raise ValueError(f"{len(images)} different images are too few to measure on; give at least {_FEWEST_IMAGES}")
    if known is None:
        return ValidationSet(images, JudgedOn.UNKNOWN, skipped=checker.skipped)

    unseen = np.flatnonzero(~np.isin(np.asarray(images.digests), known.digests))
    if len(unseen) == len(images):
        return ValidationSet(images, JudgedOn.NEW, train_images, checker.skipped)
    if train_images is not None:
        return ValidationSet(images, JudgedOn.LEFT_OUT, train_images, checker.skipped)
    if len(unseen) >= _FEWEST_IMAGES:
        logger.info(f"judging by the {len(unseen)} images that the model was not trained on")
        return ValidationSet(images.select(unseen), JudgedOn.NEW, skipped=checker.skipped)
    logger.warning("the model was trained on these images, so they hide its losses; give others to try token merging")
    return ValidationSet(images, JudgedOn.LEARNT, skipped=checker.skipped)


def _load(options: ValidationOptions, config: Architecture) -> LabelledData:
    try:
        return load_data(options.data, options.reading, config.labels, multi_label=config.task is Task.MULTI_LABEL)
    except NoLabels:
        logger.info("the images have no labels, so the budget is on the share of answers that change")
        return load_unlabelled_splits(Path(options.data).expanduser())


@dataclass
class _Checker:
    may_skip: bool
    skipped: list[str] = field(default_factory=list)

    def readable(self, images: Split, with_sketches: bool = False) -> tuple[Split, Audit]:
        data = LabelledData({"train": images})
        found = audit(data, with_sketches)
        require_readable(data, found, self.may_skip)
        self.skipped += found.unreadable
        return data.splits["train"], found


def _train_images(data: LabelledData, known: TrainingSet | None, checker: _Checker) -> Split | None:
    """If it reads the train split, it leaves only the readable images there."""
    train = data.splits.get("train")
    if known is None or known.head_settings is None or train is None or train.labels[0] is None:
        return None
    if not len(known.digests) <= len(train) <= MOST_WHOLE_ROWS:
        return None
    train, found = checker.readable(train, with_sketches=True)
    data.splits["train"] = train
    digests = np.asarray(train.digests)
    if not np.isin(known.digests, digests).all():
        return None
    learnt = train.select(np.flatnonzero(np.isin(digests, known.digests)))
    return grouped(learnt, near_duplicates(learnt, found.sketches))
