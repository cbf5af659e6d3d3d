"""The small backbone in the model's place, with a head that learns from the labels and from the model's answers."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from ..architecture import Task
from ..data.splits import Split
from ..features.backbones import small_backbone
from ..features.probing import ProbeData, answers_for
from ..features.reader import FeatureReader
from ..features.variant import Variant
from ..formats.opening import open_model
from ..repository import find_file, read_json
from ..support.ownership import RUN_FILE
from ..training.settings import Settings
from ..training.time_limit.clock import Clock
from .original import Original, cached_or_few
from .shapes import Shape, Trunk, rows_in
from .validation import JudgedOn, is_among

_LEAST_COST = 9e9  # A model of fewer multiply-adds is not half as dear again as the small backbone.
_FEWEST_A_CLASS, _FOLDS = 3, 4
_MOST_ROWS, _MOST_FOR_CLOSE_VIEW = 1500, 300
_SECONDS_A_FIT = 3.0
logger = logging.getLogger("vitkit")


def is_small(variant: Variant) -> bool:
    return variant.cost < _LEAST_COST


def obstacle(original: Original) -> str | None:
    """Why no student can be judged against this model, if so."""
    validation, labels = original.validation, original.shape.model.config.labels
    if validation.is_partial:
        return "it needs all the training images, and the time to answer them (--time-limit), or else new images"
    if validation.labelled is None or original.baseline.reference.targets is None:
        return "it needs labelled training images"
    counts = validation.labelled.counts()
    if len(counts) < len(labels) or min(counts.values()) < _FEWEST_A_CLASS:
        return f"it needs {_FEWEST_A_CLASS} training images of each of the model's {len(labels)} classes"
    return None


def open_student(original: Original, clock: Clock) -> Trunk | None:
    """With the model's classes and framing, and every labelled image to learn from."""
    teacher, labelled, backbone = original.shape.model, original.validation.labelled, small_backbone()
    assert labelled is not None
    classes: dict[str, Any] = {"id2label": teacher.config.id2label, "problem_type": teacher.config.task.value}
    try:
        with clock.paused():
            model = open_model(backbone, as_transformers=True, head="optional", summary_head=False, **classes)
    except OSError as error:
        logger.warning(f"the small student is left out of the search: {str(error).splitlines()[0]}")
        return None
    theirs, processor = teacher.image_processor, model.image_processor
    if theirs.pads or processor.do_center_crop:
        processor = processor.whole(pads=theirs.pads)
    model.image_processor = processor.changed(bit_depth=theirs.bit_depth)
    variant = Variant(backbone, processor.output_size, model.config.num_hidden_layers, ("whole",), model.config)
    balance, target_accuracy = _asked_of(original)
    data = ProbeData(labelled, balance=balance, scores_all=True)
    return Trunk(variant, FeatureReader(model, clock.device, exact=True), data, target_accuracy)


def _asked_of(original: Original) -> tuple[bool, float]:
    """Whether the model's classes were balanced, and the accuracy of its sure answers."""
    known = original.shape.known
    if known and known.head_settings:
        return known.head_settings["balance"], known.head_settings["target_accuracy"]
    record = find_file(original.variant.backbone, RUN_FILE)
    settings = read_json(record).get("settings", {}) if record else {}
    balance = settings.get("recipe", {}).get("balance_classes", False)
    return balance, settings.get("target_accuracy", Settings.target_accuracy)


@dataclass(frozen=True)
class Lessons:
    """A student's trunk, and the model that teaches it."""

    trunk: Trunk
    original: Original

    @classmethod
    def within(cls, seconds: float, trunk: Trunk, original: Original, clock: Clock) -> "Lessons | None":
        """The judging images, then other labelled ones, then unlabelled ones, then a closer view of each."""
        judged, labelled, per_image = original.baseline.images, trunk.data.train, clock.per_image(trunk.variant)
        room = int(seconds / per_image) - len(trunk.reader.missing(judged))
        is_judged = is_among(labelled, judged.digests)
        others = labelled.select(np.flatnonzero(~is_judged))
        others = others.even_sample(max(0, _MOST_ROWS - int(is_judged.sum())), seed=0)
        others = cached_or_few(others, trunk.reader, max(0, room))
        labelled = labelled.select(np.flatnonzero(is_judged | is_among(labelled, others.digests)))
        if room < 0 or labelled.counts().keys() != trunk.data.train.counts().keys():
            return None
        lessons = cls(trunk, original)._with(train=labelled)
        seconds -= per_image * lessons.trunk.images_to_encode(judged)
        if unlabelled := lessons._unlabelled_within(seconds, clock):
            seconds -= len(unlabelled) * (per_image + clock.per_image(original.variant))
            lessons = lessons._with(taught=(unlabelled, _probabilities(original.reader, unlabelled)))
        if len(labelled) <= min(_MOST_FOR_CLOSE_VIEW, seconds / per_image):
            lessons = lessons._with(views=("whole", "close"))
        return lessons

    def _with(self, **changes: Any) -> "Lessons":
        return replace(self, trunk=replace(self.trunk, data=replace(self.trunk.data, **changes)))

    def _unlabelled_within(self, seconds: float, clock: Clock) -> Split | None:
        original, images = self.original, self.original.validation.unlabelled
        if not images:
            return None
        if self._teacher_knows_answers and original.trunk is None:
            logger.warning(
                "the unlabelled images are left out: the model may have learnt the labels that its student is judged "
                "by, and would pass them on; give labelled images that it was not trained on"
            )
            return None
        if self._teacher_knows_answers:
            seconds -= 2 * _FOLDS * _SECONDS_A_FIT
        room = max(0, int(seconds / (clock.per_image(self.trunk.variant) + clock.per_image(original.variant))))
        taught = images.sample(min(room, _MOST_ROWS))
        logger.info(f"the model teaches the student on {len(taught)} of {len(images)} unlabelled images")
        return taught

    @property
    def _teacher_knows_answers(self) -> bool:
        """Whether it may have learnt from a judging image, or from one of its group."""
        validation, known = self.original.validation, self.original.shape.known
        if validation.kind is not JudgedOn.NEW:
            return True
        assert known is not None
        assert validation.labelled is not None
        labelled, groups = validation.labelled, np.asarray(validation.labelled.groups)
        judged, learnt = (groups[is_among(labelled, each)] for each in (validation.images.digests, known.digests))
        return bool(np.isin(judged, learnt).any())

    def unspoilt(self, shape: Shape) -> Shape:
        """A left-out image's label still reaches the student through the teacher, so both are fitted without it."""
        if self.trunk.data.taught is None or not self._teacher_knows_answers:
            return shape
        logits, depth = shape.logits.clone(), shape.model.config.num_hidden_layers
        for lessons, rows, handicap in self._folds:
            reader = lessons.trunk.probe(depth).reader
            logits[rows] = answers_for(reader, self.original.baseline.images.select(rows), "encoding").logits + handicap
        return replace(shape, logits=logits)

    @cached_property
    def _folds(self) -> list[tuple["Lessons", np.ndarray, Tensor]]:
        """The lessons without some judging images; which those are; and what so few images cost the teacher there."""
        original, teacher, data = self.original, self.original.trunk, self.trunk.data
        everything, judged = original.validation.labelled, original.baseline.images
        assert teacher is not None
        assert everything is not None
        assert data.taught is not None
        numbers = np.unique(np.asarray(everything.groups), return_inverse=True)[1] % _FOLDS
        folds = []
        for number in np.unique(numbers):
            inside = everything.select(np.flatnonzero(numbers == number))
            rows = np.flatnonzero(rows_in(inside, judged) >= 0)
            if not len(rows):
                continue
            unaware = replace(teacher, data=replace(teacher.data, train=_without(teacher.data.train, inside)))
            reader = unaware.probe(teacher.variant.depth).reader
            taught = data.taught[0], _probabilities(reader, data.taught[0])
            handicap = original.shape.logits[rows] - answers_for(reader, judged.select(rows), "encoding").logits
            folds.append((self._with(train=_without(data.train, inside), taught=taught), rows, handicap))
        return folds


def _without(images: Split, others: Split) -> Split:
    return images.select(np.flatnonzero(~is_among(images, others.digests)))


def _probabilities(teacher: FeatureReader, images: Split) -> Tensor:
    logits = answers_for(teacher, images, "asking the teacher").logits
    return logits.sigmoid() if teacher.model.config.task is Task.MULTI_LABEL else logits.softmax(1)
