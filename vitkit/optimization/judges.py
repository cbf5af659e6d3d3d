"""The images that variants are judged on. A model is too sure of those that it learnt from, so they need care."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ..data.audit import audit, require_readable
from ..data.columns import ReadOptions
from ..data.layouts.folders import NoLabels
from ..data.sources import load_data, load_unlabelled_splits, pick_split
from ..data.splits import LabelledData, Split
from ..inference.duplicates import grouped, near_duplicates
from ..inference.training_set import TrainingSet
from ..training.probing import MOST_WHOLE_ROWS

_FEWEST_IMAGES = 20
logger = logging.getLogger("vitkit")


@dataclass(frozen=True)
class Wish:
    """What the user asked to judge by."""

    data: str
    reading: ReadOptions
    split: str | None = None
    most_images: int = 1000
    seed: int = 0


@dataclass(frozen=True)
class Judges:
    images: Split  # all different
    lesson_images: Split | None = None  # all that the head was fitted to, if it can be fitted again without each
    are_too_easy: bool = False  # The model has learnt from them, and that cannot be undone.


def choose_judges(wish: Wish, known: TrainingSet | None) -> Judges:
    """A test split is used only if it is asked for, or is all there is, since this is a kind of tuning."""
    data = _load(wish)
    name = wish.split or next((name for name in ("validation", "train") if name in data.splits), None)
    name = pick_split(data, name, wish.data)
    lesson_images = _lesson_images(data, known)
    images = _checked(data.splits[name].sample(wish.most_images))
    if lesson_images is not None and name == "validation" and wish.split is None:
        images += lesson_images.sample(wish.most_images - len(images))
    images = images.select(np.unique(np.asarray(images.digests), return_index=True)[1])
    if len(images) < _FEWEST_IMAGES:
        raise ValueError(f"{len(images)} different images are too few to measure on; give at least {_FEWEST_IMAGES}")
    if known is None or lesson_images is not None:
        return Judges(images, lesson_images)

    unseen = np.flatnonzero(~np.isin(np.asarray(images.digests), known.digests))
    if len(unseen) >= _FEWEST_IMAGES:
        if len(unseen) < len(images):
            logger.info(f"judging by the {len(unseen)} images that the model was not trained on")
        return Judges(images.select(unseen))
    logger.warning("the model was trained on these images, so they hide its losses; give others to try token merging")
    return Judges(images, are_too_easy=True)


def _load(wish: Wish) -> LabelledData:
    try:
        return load_data(wish.data, wish.reading)
    except NoLabels:
        logger.info("the images have no labels, so the budget is on the share of answers that change")
        return load_unlabelled_splits(Path(wish.data).expanduser())


def _checked(images: Split) -> Split:
    data = LabelledData({"train": images})
    require_readable(data, audit(data), skip=False)
    return data.splits["train"]


def _lesson_images(data: LabelledData, known: TrainingSet | None) -> Split | None:
    train = data.splits.get("train")
    if known is None or known.lesson is None or train is None or train.labels[0] is None:
        return None
    if not len(known.digests) <= len(train) <= MOST_WHOLE_ROWS:
        return None
    only_train = replace(data, splits={"train": train})
    found = audit(only_train, with_sketches=True)
    require_readable(only_train, found, skip=False)
    digests = np.asarray(only_train.splits["train"].digests)
    if not np.isin(known.digests, digests).all():
        return None
    learnt = only_train.splits["train"].select(np.flatnonzero(np.isin(digests, known.digests)))
    return grouped(learnt, near_duplicates(learnt, found.sketches))
