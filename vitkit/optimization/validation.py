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
from ..data.sources import describe, load_data, load_unlabelled, load_unlabelled_splits, pick_split
from ..data.splits import LabelledData, Split
from ..data.unseen import splits_to_compare, unseen
from ..features.probing import MOST_WHOLE_ROWS
from ..formats.destination import require_apart
from ..inference.learnt import learnt_digests
from ..inference.training_set import TrainingSet

FEWEST_IMAGES = 20
_FEWEST_A_CLASS = 4  # for a head to stand in for the model's own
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
    unlabelled: str | Path | None = None  # a folder of images for the student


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
    train_images: Split | None = None  # that the head was fitted to, if it can be fitted again without each
    is_partial: bool = False  # Those are not all. A head on them stands in for the model's own, and is weaker.
    labelled: Split | None = None  # for a student to learn from, in groups that it is judged without
    unlabelled: Split | None = None  # none of them a copy of a labelled one
    skipped: list[str] = field(default_factory=list)

    def with_part(self, train_images: Split) -> "ValidationSet":
        """Judged on some of the training images alone."""
        counts = train_images.counts()
        images = _distinct(train_images)
        if len(images) < max(FEWEST_IMAGES, _FEWEST_A_CLASS * len(counts)) or len(counts) < 2:
            return replace(self, kind=JudgedOn.LEARNT, train_images=None)
        return replace(self, images=images, kind=JudgedOn.LEFT_OUT, train_images=train_images, is_partial=True)


def choose_validation_set(
    options: ValidationOptions, source: str, config: Architecture, known: TrainingSet | None, output: Path | None = None
) -> ValidationSet:
    """A test split is used only if it is asked for, or is all there is, since this is a kind of tuning."""
    data = _load(options, config)
    unlabelled = {"unlabelled": load_unlabelled(options.unlabelled)} if options.unlabelled else {}
    if output is not None:
        require_apart(output, data.files())
    name = options.split or next((name for name in ("validation", "train") if name in data.splits), None)
    name = pick_split(data, name, describe(options.data))
    known = known if known is not None and known.knows_images else None
    chosen = {each: split.sample(MOST_WHOLE_ROWS) for each, split in splits_to_compare(data, name).items()}
    chosen |= {name: data.splits[name]} | unlabelled
    chosen |= {each: chosen[each].sample(options.most_images) for each in (name, *unlabelled)}
    may_refit = _may_refit(data.splits.get("train"), known)
    if may_refit:
        chosen["train"] = data.splits["train"]
    needed = list(chosen) if may_refit else [name, *unlabelled]
    prepared = prepare(replace(data, splits=chosen), options.skip_unreadable, list(chosen), needed)
    learnt = learnt_digests(source, known, prepared.audit.sketches) if known else None
    images = _without_copies(prepared, name, learnt).sample(options.most_images)
    train = prepared.grouped("train") if _has_labels(prepared.splits.get("train")) else None
    train_images = _learnt(train, known) if known and train and may_refit else None
    if train_images is not None and name == "validation" and options.split is None:
        images += train_images.sample(options.most_images - len(images))
    images = _distinct(images)
    if len(images) < FEWEST_IMAGES:
        raise ValueError(f"{len(images)} different images are too few to measure on; give at least {FEWEST_IMAGES}")
    found = ValidationSet(images, JudgedOn.UNKNOWN, train_images, skipped=list(prepared.audit.unreadable))
    if train is not None:
        found = replace(found, labelled=_apart(train, prepared, "train", {name} - {"train"}, images))
    if unlabelled:
        found = replace(
            found, unlabelled=_apart(prepared.splits["unlabelled"], prepared, "unlabelled", {name, "train"})
        )
    if known is None or learnt is None:
        return found
    return _as_known_by(found, replace(known, digests=learnt), options.most_images)


def _as_known_by(found: ValidationSet, known: TrainingSet, most_images: int) -> ValidationSet:
    """With the images that can best judge this model, and what they are to it."""
    new = np.flatnonzero(~is_among(found.images, known.digests))
    if len(new) == len(found.images):
        return replace(found, kind=JudgedOn.NEW)
    if found.train_images is not None:
        return replace(found, kind=JudgedOn.LEFT_OUT)
    if len(new) >= FEWEST_IMAGES:
        logger.info(f"judging by the {len(new)} images that the model was not trained on")
        return replace(found, images=found.images.select(new), kind=JudgedOn.NEW)
    if known.head_settings is None or found.labelled is None:
        return replace(found, kind=JudgedOn.LEARNT)
    learnt = found.labelled.select(np.flatnonzero(is_among(found.labelled, known.digests)))
    return found.with_part(learnt.sample(most_images))


def is_among(images: Split, digests: np.ndarray | None) -> np.ndarray:
    return np.isin(np.asarray(images.digests), np.asarray(digests))


def _distinct(images: Split) -> Split:
    return images.select(np.unique(np.asarray(images.digests), return_index=True)[1])


def _has_labels(split: Split | None) -> bool:
    return split is not None and split.labels[0] is not None


def _apart(split: Split, prepared: Prepared, name: str, others: set[str], only: Split | None = None) -> Split:
    """The named split, less any copy of an image in the `others`, or of `only` some of those."""
    is_copy = np.zeros(len(split), bool)
    for other in others & prepared.splits.keys():
        images = prepared.splits[other]
        counts = is_among(images, (images if only is None else only).digests)
        is_copy |= np.isin(prepared.copies[name], prepared.copies[other][counts])
    return split.select(np.flatnonzero(~is_copy))


def _without_copies(prepared: Prepared, name: str, learnt: np.ndarray | None) -> Split:
    """A validation or test split, less the images that have a twin or an occasion in training, if enough remain."""
    split = prepared.splits[name]
    if name == "train":
        return split
    kept = unseen(prepared, name, learnt).kept
    if not FEWEST_IMAGES <= len(kept) < len(split):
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
    if known is None or known.head_settings is None or train is None or not _has_labels(train):
        return False
    return len(known.digests) <= len(train) <= MOST_WHOLE_ROWS


def _learnt(train: Split, known: TrainingSet) -> Split | None:
    """The images that the head was fitted to, if all of them are here."""
    if not np.isin(known.digests, np.asarray(train.digests)).all():
        return None
    return train.select(np.flatnonzero(is_among(train, known.digests)))
