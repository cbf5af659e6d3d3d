"""The images that variants are judged on. A model is too sure of those that it learnt from, so they need care."""

import logging
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path
from typing import Any

import numpy as np

from ..architecture import Architecture, Task
from ..data.layouts.folders import NoLabels
from ..data.options import ReadOptions
from ..data.preparation import Prepared, prepare
from ..data.sources import describe, load_data, load_unlabelled_splits, pick_split
from ..data.splits import LabelledData, Split
from ..data.unseen import splits_to_compare, unseen
from ..features.probing import MOST_WHOLE_ROWS
from ..formats.destination import require_apart
from ..inference.training_set import TrainingSet

_FEWEST_IMAGES = 20
logger = logging.getLogger("vitkit")


@dataclass(frozen=True)
class ValidationOptions:
    """What the user asked to judge by."""

    data: Any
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
    name = pick_split(data, name, describe(options.data))
    known = known if known is not None and known.knows_images else None
    chosen = splits_to_compare(data, name) | {name: data.splits[name].sample(options.most_images)}
    may_refit = _may_refit(data.splits.get("train"), known)
    if may_refit:
        chosen["train"] = data.splits["train"]
    compared = list(chosen) if may_refit or len(chosen) > 1 else []
    needed = list(chosen) if may_refit else [name]
    prepared = prepare(replace(data, splits=chosen), options.skip_unreadable, compared, needed)
    images = _without_copies(prepared, name, known).sample(options.most_images)
    skipped = list(prepared.audit.unreadable)
    train_images = _learnt(prepared.grouped("train"), known) if known and may_refit else None
    if train_images is not None and name == "validation" and options.split is None:
        images += train_images.sample(options.most_images - len(images))
    images = images.select(np.unique(np.asarray(images.digests), return_index=True)[1])
    if len(images) < _FEWEST_IMAGES:
        raise ValueError(f"{len(images)} different images are too few to measure on; give at least {_FEWEST_IMAGES}")
    if known is None:
        return ValidationSet(images, JudgedOn.UNKNOWN, skipped=skipped)

    new = np.flatnonzero(~np.isin(np.asarray(images.digests), known.digests))
    if len(new) == len(images):
        return ValidationSet(images, JudgedOn.NEW, train_images, skipped)
    if train_images is not None:
        return ValidationSet(images, JudgedOn.LEFT_OUT, train_images, skipped)
    if len(new) >= _FEWEST_IMAGES:
        logger.info(f"judging by the {len(new)} images that the model was not trained on")
        return ValidationSet(images.select(new), JudgedOn.NEW, skipped=skipped)
    logger.warning("the model was trained on these images, so they hide its losses; give others to try token merging")
    return ValidationSet(images, JudgedOn.LEARNT, skipped=skipped)


def _without_copies(prepared: Prepared, name: str, known: TrainingSet | None) -> Split:
    """A validation or test split, less the images that have a twin or an occasion in training, if enough remain."""
    split = prepared.splits[name]
    if name == "train":
        return split
    kept = unseen(prepared, name, None if known is None else known.digests).kept
    if not _FEWEST_IMAGES <= len(kept) < len(split):
        return split
    logger.info(f"leaving out {len(split) - len(kept)} {name} images that are too like training images")
    return split.select(kept)


def _load(options: ValidationOptions, config: Architecture) -> LabelledData:
    try:
        return load_data(options.data, options.reading, config.labels, multi_label=config.task is Task.MULTI_LABEL)
    except NoLabels:
        if not isinstance(options.data, str):
            raise
        logger.info("the images have no labels, so the budget is on the share of answers that change")
        return load_unlabelled_splits(Path(options.data).expanduser())


def _may_refit(train: Split | None, known: TrainingSet | None) -> bool:
    """Whether these may be the images that the head was fitted to, and few enough to fit it again."""
    if known is None or known.head_settings is None or train is None or train.labels[0] is None:
        return False
    return len(known.digests) <= len(train) <= MOST_WHOLE_ROWS


def _learnt(train: Split, known: TrainingSet) -> Split | None:
    """The images that the head was fitted to, if all of them are here."""
    digests = np.asarray(train.digests)
    if not np.isin(known.digests, digests).all():
        return None
    return train.select(np.flatnonzero(np.isin(digests, known.digests)))
