"""A run's images, read and checked before any of them is trained on."""

import logging
import shlex
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from ..architecture import ANOMALY
from ..data.audit import Audit, content_hash
from ..data.duplicates.fingerprints import fingerprints_of
from ..data.duplicates.links import members
from ..data.duplicates.sketches import Sketch
from ..data.examining import DecodedPixels
from ..data.guesses import require_checked_classes
from ..data.holdout import held_out_indices
from ..data.labels import pool_as_anomaly
from ..data.layouts.folders import NoLabels
from ..data.measurements import suggest_regression
from ..data.options import ReadOptions
from ..data.preparation import Prepared, prepare
from ..data.scorable import MOST_COMPARED, Scorable, scorable
from ..data.sources import describe, load_data, load_unlabelled
from ..data.splits import LabelledData, Split
from ..heads.operating_points import require_classes
from ..heads.tasks import REGRESSION, SINGLE_LABEL
from ..heads.values import FEWEST_VALUES
from ..inference.learnt import learnt_digests
from ..inference.training_set import TrainingSet
from ..results.scores import Basis
from ..support.global_state import logging_off
from ..support.text import first_few
from .settings import Settings

logger = logging.getLogger("vitkit")


@dataclass(frozen=True)
class TrainingData:
    data: LabelledData  # without any test split
    unlabelled: Split | None
    facts: dict[str, Any]  # counts and hashes that identify the data
    skipped: dict[str, str]  # file -> why
    has_test_split: bool = False
    near_duplicates: int = 0  # training images that have one
    bit_depth: int | None = None  # what their 16-bit files use, if there are any
    basis: Basis = field(default_factory=Basis)
    aspects: np.ndarray = field(default_factory=lambda: np.empty(0))  # of the training images: width over height
    fingerprints: np.ndarray | None = None  # of the training images, or of a sample
    teacher_has_learnt: np.ndarray | None = None  # digests, if it can tell
    decoded: DecodedPixels | None = None

    def images_to_tune_on(self, seed: int) -> int:
        """The training images, less any that a method with checkpoints would hold out."""
        train = self.data.splits.get("train")
        if train is None or train.groups is None:
            return 0
        if "validation" in self.data.splits:
            return len(train)
        return len(train) - len(held_out_indices(train, train.groups, seed))


def read_inputs(
    source: Any,
    settings: Settings,
    room_for_pixels: Callable[[], DecodedPixels | None] = lambda: None,
    may_adapt: bool = False,
) -> TrainingData:
    """With `may_adapt`, the photos that a review left unlabelled are read too."""
    if source is None:
        return TrainingData(LabelledData(named_classes=settings.classes), None, {}, {})
    reading = settings.reading
    if not settings.finds_groups:
        reading = replace(reading, group_column=reading.group_column or "none")
    data = _load(source, reading, settings)
    data.named_classes = settings.classes
    if "train" not in data.splits:
        raise ValueError(f"{describe(source)} has only a {first_few(data.splits)} split; add a train split")
    require_checked_classes(data)
    test = data.splits.pop("test", None)  # Training never looks at it.
    if settings.unlabelled:
        if not (settings.teacher or data.task is SINGLE_LABEL):
            raise ValueError("--unlabelled adapts only a model with one class an image; drop it")
        data.splits["unlabelled"] = load_unlabelled(settings.unlabelled)
    elif data.unlabelled and may_adapt and data.task is SINGLE_LABEL:
        logger.info(f"also using the {len(data.unlabelled)} photos that the review left unlabelled")
        data.splits["unlabelled"] = Split.unlabelled(data.unlabelled)
    compared = ("train", "validation") if settings.groups_near_duplicates else ()
    decoded = room_for_pixels()  # It may ask the Hub, so only once the data has been found.
    prepared = prepare(data, settings.skip_unreadable, compared, decoded=decoded)
    found = prepared.audit
    for warning in found.warnings:
        logger.warning(warning)
    facts: dict[str, Any] = {}
    for name, split in data.splits.items():
        facts[f"{name}_images"] = len(split)
        facts[f"{name}_fingerprint"] = content_hash(split)
    unlabelled = data.splits.pop("unlabelled", None)

    settle = _settle_values if data.task is REGRESSION else _settle_classes
    labels = settle(data, describe(source), settings)
    sizes = " and ".join(f"{len(split)} {name}" for name, split in data.splits.items())
    logger.info(f"{labels}, {sizes} images; {len(data.ignored)} other files ignored")
    alike = _count_near_duplicates(prepared)
    basis = _choose_what_to_score(data, prepared, settings.finds_groups)
    sketches, teacher_has_learnt = _sketches_of(data.splits["train"], found), None
    if settings.teacher:
        teacher, seen = str(settings.teacher), sketches | _sketches_of(data.splits.get("validation"), found)
        teacher_has_learnt = learnt_digests(teacher, TrainingSet.if_any(teacher), seen)
    return TrainingData(
        data,
        unlabelled,
        facts,
        skipped=found.unreadable,
        has_test_split=test is not None,
        near_duplicates=alike,
        bit_depth=found.bit_depth,
        basis=basis,
        aspects=found.aspects_of(data.splits["train"]),
        fingerprints=fingerprints_of(list(sketches.values())[:MOST_COMPARED]),
        teacher_has_learnt=teacher_has_learnt,
        decoded=decoded,
    )


def _load(source: Any, reading: ReadOptions, settings: Settings) -> LabelledData:
    """With a normal class, a folder of loose images holds that class."""
    if settings.normal is None:
        return load_data(source, reading, settings.classes or ())
    try:
        return load_data(source, reading, [settings.normal])
    except NoLabels:
        if not isinstance(source, str) or any(Path(source).glob("[!.]*/")):
            raise
    images = load_unlabelled(source)
    logger.info(f"taking all {len(images)} images of {source} for {settings.normal}")
    return LabelledData({"train": images.with_labels([(settings.normal,)] * len(images))})


def _settle_values(data: LabelledData, source: str, settings: Settings) -> str:
    """Returns a few words on the labels."""
    values = np.asarray(data.splits["train"].values)
    if settings.normal or settings.recall:
        raise ValueError(f"the labels of {source} are numbers; drop --normal and --recall, which need classes")
    if len(values) < FEWEST_VALUES or not np.ptp(values):
        raise ValueError(
            f"{source} has {len(values)} training images, with {len(np.unique(values))} different values; "
            f"to predict a value, give at least {FEWEST_VALUES} images, and not all with the same one"
        )
    return f"{len(np.unique(values))} different values"


def _settle_classes(data: LabelledData, source: str, settings: Settings) -> str:
    if settings.normal:
        _settle_normal(data, source, settings.normal)
    classes = data.named_classes or list(data.splits["train"].counts())
    if len(classes) < 2:
        raise ValueError(
            f"{source} has one class, {first_few(classes)}; give the folder that holds two or more, "
            f"or to find whatever is unlike these images, pass --normal {shlex.quote(''.join(classes))}"
        )
    for split in data.splits.values():
        split.targets(classes, data.classification)  # Names any label that is not among them.
    require_classes(settings.recall or {}, classes)
    if data.task is SINGLE_LABEL and settings.reading.task is None:
        suggest_regression(classes)
    return f"{len(classes)} classes"


def _settle_normal(data: LabelledData, source: str, normal: str) -> None:
    classes, validation = list(data.splits["train"].counts()), data.splits.get("validation")
    if data.task is not SINGLE_LABEL:
        raise ValueError(f"--normal needs one label an image, and {source} has several; drop it, and use --recall")
    if normal not in classes or classes == [ANOMALY]:
        raise ValueError(f"--normal {normal!r} must be the good images' class, and {source} has {first_few(classes)}")
    if classes == [normal]:
        pool_as_anomaly(data, classes)
        data.named_classes = [normal, ANOMALY]
    elif validation and list(validation.counts()) == [normal]:
        logger.warning("the validation split has no defects, so the training images are scored in its place")
        del data.splits["validation"]


def _sketches_of(split: Split | None, found: Audit) -> dict[int, Sketch]:
    """By digest, and so in no order of class. There are none if no images were compared."""
    digests = np.unique(np.asarray(split.digests)).tolist() if split and found.sketches else []
    return {digest: found.sketches[digest] for digest in digests}


def has_facts(source: Any, settings: Settings, facts: dict[str, Any]) -> bool:
    """Whether the data, read with these settings, is that of a record."""
    with suppress(ValueError), logging_off():
        return read_inputs(source, replace(settings, groups_near_duplicates=False, teacher=None)).facts == facts
    return False


def _choose_what_to_score(data: LabelledData, prepared: Prepared, may_leave_out: bool) -> Basis:
    """Group the images of `data`, and keep of its validation split what can judge the model."""
    unchecked = sum(prepared.unchecked.get(name, 0) for name in ("train", "validation"))
    train = replace(Scorable.all_of(prepared, "train"), unchecked=unchecked)
    data.splits["train"] = train.images
    if "validation" not in data.splits:
        return train.basis()
    count, found = len(data.splits["validation"]), replace(scorable(prepared, "validation"), unchecked=unchecked)
    if not may_leave_out:
        if len(found) < count or found.shared:
            logger.warning(
                "the validation split overlaps the training images, so the score of this older run is too high"
            )
        return Basis()
    is_mixed_in = not found.is_apart and any(key in train.grouping.keys for key in found.shared)
    same_group = count - found.copies if is_mixed_in else found.same_group
    overlap = (
        f"of the {count} validation images, {found.copies} are copies of training images and "
        f"{same_group} share a group with some"
    )
    if is_mixed_in or not found.are_enough:
        logger.warning(f"{overlap}, so the training images are scored in their place")
        del data.splits["validation"]
        left_out = replace(found, same_group=same_group).left_out
        return replace(train.basis(), left_out=left_out, validation_set_aside=True)
    if len(found) < count:
        logger.warning(f"{overlap}, so only the other {len(found)} are scored")
    data.splits["validation"] = found.images
    return found.basis()


def _count_near_duplicates(prepared: Prepared) -> int:
    sizes = [len(group) for group in members(prepared.copies["train"])] if prepared.copies else []
    if sizes:
        logger.info(f"{sum(sizes)} training images are near-duplicates, in {len(sizes)} groups; each stays together")
    return sum(sizes)
