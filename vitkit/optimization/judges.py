"""The images that candidates are judged on. A model is too sure of those that it learnt from, so they need care."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path
from typing import Any

import numpy as np

from ..architecture import Architecture
from ..data.layouts.folders import NoLabels
from ..data.options import ReadOptions
from ..data.preparation import prepare
from ..data.scorable import scorable, splits_to_compare
from ..data.sources import describe, is_several, load_data_for, load_unlabelled, load_unlabelled_splits, pick_split
from ..data.splits import LabelledData, Split
from ..features.encoder import Encoder
from ..formats.destination import require_apart
from ..heads.features import MOST_WHOLE_ROWS
from ..heads.tasks import classification_of
from ..inference.learnt import learnt_digests
from ..inference.training_set import TrainingSet
from .runner import CALIBRATION_IMAGES

FEWEST_IMAGES = 20
FEWEST_A_CLASS = 4  # for a head to learn from
logger = logging.getLogger("vitkit")


class JudgedOn(StrEnum):
    """What the images are to the model. Only a loss on new ones says what it will lose on others."""

    NEW = "new"
    LEFT_OUT = "left out"  # Some or all are training images, each judged by a head that was fitted without it.
    LEARNT = "learnt"  # It has learnt from them, and that cannot be undone.
    UNKNOWN = "unknown"  # It keeps no hashes of its training images.


@dataclass(frozen=True)
class Judges:
    images: Split  # all different, and grouped
    kind: JudgedOn
    train: Split | None  # all that the model's head was fitted to, if it can be fitted again
    unlabelled: Split | None  # to calibrate int8 on, in their place
    skipped: list[str]

    def at_most(self, count: int) -> "Judges":
        """A head that is fitted to these images alone then stands in for the model's own, if they are enough."""
        images = self.images.sample(count)
        classes = len(images.counts())
        are_enough = classes > 1 and len(images) >= FEWEST_A_CLASS * classes
        kind = JudgedOn.LEARNT if self.kind is JudgedOn.LEFT_OUT and not are_enough else self.kind
        return replace(self, images=images, kind=kind, train=None)

    def to_encode(self, encoder: Encoder, views: Sequence[str]) -> int:
        """How many times the encoder must run, to answer them and to fit any head."""
        train = self.train or (self.images if self.kind is JudgedOn.LEFT_OUT else self.images.select([]))
        more_views = sum(len(encoder.missing(train, view)) for view in views if view != "whole")
        return len(encoder.missing(_distinct(self.images + train))) + more_views


@dataclass(frozen=True)
class JudgingData:
    """What the user asked to judge by."""

    source: Any
    reading: ReadOptions
    split: str | None = None
    most_images: int = 1000
    seed: int = 0
    skip_unreadable: bool = False
    unlabelled: str | Path | None = None

    @property
    def paths(self) -> list[str | Path]:
        sources = self.source if is_several(self.source) else [self.source]
        return [each for each in (*sources, self.unlabelled) if isinstance(each, str | Path)]

    def judges(self, model: str, config: Architecture, known: TrainingSet | None, output: Path) -> Judges:
        """A test split is used only if it is asked for, or is all there is, since this is a kind of tuning."""
        data = self._load(config)
        require_apart(output, data.files())
        usual = next((name for name in ("validation", "train") if name in data.splits), None)
        name = pick_split(data, self.split or usual, describe(self.source))
        splits = {each: images.sample(MOST_WHOLE_ROWS) for each, images in splits_to_compare(data, name).items()}
        can_refit = bool(known and known.head_settings) and "train" in splits and has_labels(splits["train"])
        if not (can_refit and name == "train"):
            splits[name] = data.splits[name].sample(self.most_images)
        names = list(splits) if can_refit and self.split is None else [name]
        leaves_out = can_refit and "train" in names
        more = {"unlabelled": load_unlabelled(self.unlabelled).sample(CALIBRATION_IMAGES)} if self.unlabelled else {}
        prepared = prepare(replace(data, splits=splits | more), self.skip_unreadable, needed=[*names, *more])

        learnt = learnt_digests(model, known, prepared.audit.sketches)
        images = _distinct(prepared.grouped(*names))
        unseen = prepared.splits[name].select(scorable(prepared, name, [learnt]).kept)
        new = images.among(unseen.digests).sample(self.most_images)
        train = _all_learnt(prepared.grouped("train"), known) if known and can_refit else None
        if train and leaves_out and len(new) < self.most_images:
            images, kind = new + images.among(train.digests).sample(self.most_images - len(new)), JudgedOn.LEFT_OUT
        elif len(new) >= FEWEST_IMAGES:
            if len(new) < len(images):
                logger.info(f"judging by the {len(new)} images that the model was not trained on")
            images, kind = new, JudgedOn.NEW
        else:
            train, kind = None, JudgedOn.LEFT_OUT if leaves_out else JudgedOn.LEARNT
        if len(images) < FEWEST_IMAGES:
            raise ValueError(f"{len(images)} different images are too few to measure on; give at least {FEWEST_IMAGES}")
        kind = JudgedOn.UNKNOWN if learnt is None else kind
        judges = Judges(images, kind, train, prepared.splits.get("unlabelled"), list(prepared.audit.unreadable))
        return judges if train else judges.at_most(self.most_images)

    def _load(self, config: Architecture) -> LabelledData:
        classification_of(config)  # Refuses any other model, before the long work.
        try:
            return load_data_for(config, self.source, self.reading)
        except NoLabels:
            if not isinstance(self.source, str):
                raise
            logger.info("the images have no labels, so the budget is on the share of answers that change")
            return load_unlabelled_splits(Path(self.source).expanduser())


def has_labels(images: Split) -> bool:
    return images.labels[0] is not None


def _distinct(images: Split) -> Split:
    return images.select(np.unique(np.asarray(images.digests), return_index=True)[1])


def _all_learnt(train: Split, known: TrainingSet) -> Split | None:
    """The images that the head was fitted to, if all of them are here."""
    return train.among(known.digests) if np.isin(known.digests, np.asarray(train.digests)).all() else None
