"""Fewer blocks, fewer pixels or the small backbone, with a head of its own. Few tasks need all of a backbone."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ..data.splits import Split
from ..features.backbones import small_backbone
from ..features.encoder import Encoder
from ..features.probing import HeadData, Probe, class_means_of
from ..features.variant import Variant
from ..formats.opening import open_model
from ..heads.abstainer import Abstainer
from ..heads.features import Features
from ..inference.engines.layers import light_copy
from ..inference.training_set import TrainingSet
from ..modeling import ViTForImageClassification
from ..positions import refit_positions
from ..results.optimization import ShapeVerdict
from ..training.time_limit.clock import Clock
from .judges import FEWEST_A_CLASS
from .scenes import SHARE_SHOWN, accuracy_elsewhere, sample_for_scenes
from .shapes import Original, Shape, left_out_logits

_DEPTHS = 1 / 2, 2 / 3, 3 / 4, 1  # shares of a backbone's blocks
_SIDE = 6 / 7  # as from 224 pixels to 192
_STUDENT_FROM = 9e9  # A model of fewer multiply-adds is not half as dear again as the small backbone.
_KEPT_FOR_PRECISION = 0.25  # of the time limit
logger = logging.getLogger("vitkit")


@dataclass(frozen=True)
class Reshaper:
    original: Original
    data: HeadData
    max_drop: float
    clock: Clock
    tried: list[ShapeVerdict]

    def cheapest(self) -> Shape | None:
        """Of those that fit the budget, both on the judging images and under a change of scene."""
        if not self._has_enough_images:
            return None
        for variant, encoder in sorted(self._candidates(), key=lambda candidate: candidate[0].cost):
            if variant.cost >= self.original.variant.cost:
                break
            if not self._has_time_for(encoder, variant):
                logger.info(f"{self._name(variant)}: there is no time for it; raise --time-limit")
            elif shape := self._try(variant, first_blocks(encoder, variant.depth)):
                return shape
        return None

    @property
    def _has_enough_images(self) -> bool:
        """On too few, even a head that changed no answer would not fit."""
        reference, images = self.original.reference, sample_for_scenes(self.data.images)
        fills_classes = len(images) >= FEWEST_A_CLASS * len(images.counts())
        return fills_classes and reference.loss(reference.logits).most_drop <= self.max_drop

    def _has_time_for(self, encoder: Encoder, variant: Variant) -> bool:
        whole = replace(variant, depth=encoder.backbone.config.num_hidden_layers)
        seconds = self.clock.encoding(whole, self.original.judges.to_encode(encoder, self.data.views))
        seconds += self.clock.solving(len(self.data.problem.groups))
        return seconds <= self.clock.left - _KEPT_FOR_PRECISION * 60 * self.clock.minutes

    def _candidates(self) -> Iterator[tuple[Variant, Encoder]]:
        """Each with the encoder of all its backbone's blocks."""
        own = self.original.variant
        yield from ((each, self.original.encoder) for each in at_each_depth(own))

        resized, model = own.scaled(_SIDE), light_copy(self.original.shape.model)
        model.image_processor = model.image_processor.fitted(resized.image_size)
        model.vit.resize(resized.image_size, refit_positions)
        yield resized, Encoder(model, self.clock.device)

        if own.cost >= _STUDENT_FROM and (student := self._open_student()):
            encoder = Encoder(student, self.clock.device)
            yield from ((each, encoder) for each in at_each_depth(Variant.of(small_backbone(), student)))

    def _open_student(self) -> ViTForImageClassification | None:
        """The small backbone, with the model's classes and preprocessing."""
        classes, problem_type = dict(enumerate(self.data.classes)), self.data.task.problem_type.value
        options: dict[str, Any] = {"id2label": classes, "problem_type": problem_type, "summary_head": False}
        try:
            with self.clock.paused():  # It may be a download.
                model = open_model(small_backbone(), as_transformers=True, head="optional", **options)
        except OSError as error:
            logger.warning(f"the small student is left out of the search: {str(error).splitlines()[0]}")
            return None
        theirs = self.original.shape.model.image_processor
        model.image_processor = model.image_processor.whole(pads=theirs.pads).changed(bit_depth=theirs.bit_depth)
        return model

    def _student_of(self, variant: Variant) -> str | None:
        return variant.backbone if variant.backbone != self.original.variant.backbone else None

    def _name(self, variant: Variant) -> str:
        height, width = variant.image_size
        return f"{'small student, ' if self._student_of(variant) else ''}{variant.depth} blocks at {height}x{width}"

    def _try(self, variant: Variant, encoder: Encoder) -> Shape | None:
        original, images, name = self.original, self.original.judges.images, self._name(variant)
        probe = Probe.fit(encoder, self.data)
        answers = probe.answers(images, "encoding")
        left_out = left_out_logits(probe, images, answers.logits)
        loss, drop_elsewhere = original.reference.loss(left_out), self._exact_elsewhere - self._elsewhere(encoder)
        fits = max(loss.most_drop, drop_elsewhere / SHARE_SHOWN) <= self.max_drop

        saving = 1 - variant.cost / original.variant.cost
        self.tried.append(ShapeVerdict(name, saving, drop_elsewhere, fits, loss))
        measured = f"{loss.drop:.1f} lost, bound {loss.most_drop:.1f}, and {drop_elsewhere:.1f} under a change of scene"
        logger.info(f"{name}: {measured}; it {'fits' if fits else 'does not fit'}")
        if not fits:
            return None
        return Shape(name, probe.model(), self._with_abstainer(probe), answers, left_out, self._student_of(variant))

    @cached_property
    def _exact_elsewhere(self) -> float:
        return self._elsewhere(self.original.encoder)

    def _elsewhere(self, encoder: Encoder) -> float:
        images, task = sample_for_scenes(self.data.images), self.data.problem.task
        labels = task.labels(images, self.data.classes).toarray()
        return accuracy_elsewhere(encoder.encode(images).scaled().vectors, labels, task)

    def _with_abstainer(self, probe: Probe) -> TrainingSet:
        """The model's training set, with thresholds that suit the probe."""
        known, data, logits = self.original.shape.known, probe.data, probe.head.out_of_fold.logits
        assert known is not None
        assert known.head_settings is not None
        if (means := class_means_of(data.images, probe.pooled, probe.encoder.backbone.config)) is None:
            return replace(known, abstainer=None)
        distances = means.left_out_distances(probe.pooled, np.asarray(data.images.groups))
        target = known.head_settings.target_accuracy
        abstainer = Abstainer.fit(data.problem.task, means.region(), logits, data.problem.truth, distances, target)
        return replace(known, abstainer=abstainer)


def at_each_depth(variant: Variant) -> list[Variant]:
    depths = {max(1, round(share * variant.depth)) for share in (_DEPTHS if variant.can_cut_short else [1])}
    return [replace(variant, depth=depth) for depth in depths]


def first_blocks(whole: Encoder, depth: int) -> Encoder:
    return whole if depth == whole.backbone.config.num_hidden_layers else _FirstBlocks(whole, depth)


class _FirstBlocks(Encoder):
    """A backbone's first blocks. Their features come from those of the whole one, so one encoding serves any depth."""

    def __init__(self, whole: Encoder, depth: int) -> None:
        model = light_copy(whole.backbone)
        model.drop_summary_head()
        if model.config.pooling == "attention":
            del model.vit.pooler  # It was trained on the last block's tokens.
            model.config.pooling = "mean"
        del model.vit.encoder.blocks[depth:]
        model.config.num_hidden_layers = depth
        super().__init__(model, whole.device)
        self._whole = whole

    def can_hold_patches(self, images: int) -> bool:
        return False  # Only the later blocks' are stored.

    def batches(
        self, images: Split, view: str = "whole", title: str = "encoding", with_patches: bool = False
    ) -> Iterator[Features]:
        config, norm = self.backbone.config, self.backbone.vit.norm
        weight, bias = norm.weight.detach().numpy(), norm.bias.detach().numpy()
        for whole in self._whole.batches(images, view, title):
            summaries = whole.summaries[:, : config.num_hidden_layers]
            # The last one starts with any class token and the mean patch, normalised but not yet scaled.
            leading = summaries[:, -1, : config.pooled_size // config.hidden_size]
            yield Features((leading * weight + bias).reshape(len(whole), -1), summaries)
