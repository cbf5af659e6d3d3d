"""The model as it came, and its answers to as many judging images as the time allows."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from ..architecture import Task
from ..data.splits import Split, dense
from ..features.probing import answers_for
from ..features.reader import FeatureReader
from ..features.variant import Variant
from ..formats.opening import open_model
from ..inference.engines.choice import engine_for, warm_up
from ..inference.engines.layers import light_copy
from ..inference.training_set import TrainingSet
from ..modeling import ViTForImageClassification
from ..training.time_limit.clock import Clock
from .candidates import Baseline, pixels_of
from .comparison import Reference
from .shapes import Shape, Trunk
from .timing import Runner
from .validation import FEWEST_IMAGES, JudgedOn, ValidationOptions, ValidationSet, choose_validation_set

_SHARE_OF_TIME = 0.35  # for the exact model's answers, at most
logger = logging.getLogger("vitkit")


@dataclass(frozen=True)
class Original:
    shape: Shape
    variant: Variant
    reader: FeatureReader
    trunk: Trunk | None  # if its head can be fitted again, to all that it learnt from
    validation: ValidationSet
    baseline: Baseline


@torch.no_grad()
def prepare(
    source: str, options: ValidationOptions, max_drop: float, clock: Clock, output: Path | None = None
) -> Original:
    """Choose the images, and get the exact model's answers to them."""
    with clock.paused():  # It may be a download.
        model = _open_exact(source)
    known, config = TrainingSet.if_any(source), model.config
    validation = choose_validation_set(options, source, config, known, output)
    variant = Variant(source, model.image_processor.output_size, config.num_hidden_layers, ("whole",), config)
    engine = engine_for(light_copy(model), clock.device)
    exact = Runner(engine, pixels_of(validation.images.peek(engine.batch_size), model))
    warm_up(engine, exact.pixels[:2])
    clock.time_encoding(variant, 1 / max(exact.rate(), exact.rate()))

    reader = FeatureReader(model, clock.device, exact=True)  # Or bf16 would be compared with itself.
    validation, trunk = _in_time(validation, variant, reader, known, clock)
    images = validation.images
    if trunk is None:
        answers = answers_for(reader, images, "the exact model")
        shape = Shape(model, "", known, answers.logits, answers.logits, answers.pooled)
    else:
        shape = trunk.shape(trunk.probe(variant.depth), reader, images, known)
    if validation.kind is JudgedOn.LEARNT:
        logger.warning("the model was trained on these images, so they hide its losses; give others to try merging")
    targets = None if images.labels[0] is None else torch.from_numpy(dense(images.targets(config.labels, config.task)))
    order = np.random.default_rng(options.seed).permutation(len(images))
    baseline = Baseline(images, order, Reference(shape.logits, targets, config.task), exact, max_drop, clock)
    return Original(shape, variant, reader, None if validation.is_partial else trunk, validation, baseline)


def _open_exact(source: str) -> ViTForImageClassification:
    model = open_model(source, as_transformers=True)
    if model.config.task is Task.REGRESSION:
        raise ValueError(f"{source} is a regression model, and the budget is on classes; set token_merging")
    model.config.token_merging = 0
    return model


def _in_time(
    validation: ValidationSet, variant: Variant, reader: FeatureReader, known: TrainingSet | None, clock: Clock
) -> tuple[ValidationSet, Trunk | None]:
    """With fewer images, if too many of them are not in the cache."""
    seconds, per_image = _SHARE_OF_TIME * clock.left, clock.per_image(variant)
    room = max(FEWEST_IMAGES, int(seconds / per_image))
    if known and known.head_settings and validation.train_images:
        trunk = Trunk.refitting(variant, reader, validation.train_images, known.head_settings)
        needed = per_image * trunk.images_to_encode(validation.images) + clock.solving(trunk.rows)
        if needed <= seconds and not validation.is_partial:
            return validation, trunk
        if validation.kind is JudgedOn.LEFT_OUT:
            some = validation.train_images.sample(len(validation.images))
            validation = validation.with_part(cached_or_few(some, reader, room))
        if validation.is_partial and validation.train_images:
            logger.info(f"judging by {len(validation.images)} of the training images, so the head stays as it is")
            settings = known.head_settings | {"views": ["whole"]}
            return validation, Trunk.refitting(variant, reader, validation.train_images, settings)
    return replace(validation, images=cached_or_few(validation.images, reader, room), train_images=None), None


def cached_or_few(images: Split, reader: FeatureReader, room: int) -> Split:
    """Those that the cache holds, and up to `room` others."""
    too_many = np.random.default_rng(0).permutation(reader.missing(images))[room:]
    return images.select(np.setdiff1d(np.arange(len(images)), too_many))
