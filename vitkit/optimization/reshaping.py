"""Fewer blocks, or the small backbone, with a head of its own. Few tasks need all of a backbone."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ..data.splits import Split
from ..features.backbones import small_backbone
from ..features.encoder import Encoder
from ..features.probing import HeadData, Probe, answers_for, class_means_of
from ..features.variant import Variant
from ..formats.opening import open_model
from ..heads.abstainer import Abstainer
from ..heads.features import Features
from ..inference.engines.layers import light_copy
from ..inference.training_set import TrainingSet
from ..training.time_limit.clock import Clock
from .judges import FEWEST_A_CLASS
from .scenes import accuracy_elsewhere, sample_for_scenes
from .shapes import Original, Shape, left_out_logits

_DEPTHS = 1 / 2, 2 / 3, 3 / 4, 1  # shares of a backbone's blocks
_STUDENT_FROM = 9e9  # A model of fewer multiply-adds is not half as dear again as the small backbone.
_KEPT_FOR_PRECISION = 0.25  # of the time limit
logger = logging.getLogger("vitkit")


@dataclass
class Reshaper:
    original: Original
    max_drop: float
    clock: Clock
    tried: list[dict[str, Any]]

    def cheapest(self) -> Shape | None:
        """Of those that fit the budget, both on the judging images and under a change of scene."""
        if not self._can_judge:
            return None
        backbones = [(self.original.variant, self.original.encoder), *self._student()]
        cuts = [(replace(usual, depth=depth), encoder) for usual, encoder in backbones for depth in depths_of(usual)]
        for variant, encoder in sorted(cuts, key=lambda cut: cut[0].cost):
            if variant.cost >= self.original.variant.cost:
                break
            if self._seconds_to_fit > self._seconds_left:
                logger.warning("there is no time for the other shapes; raise --time-limit")
                break
            is_whole = variant.depth == variant.config.num_hidden_layers
            if shape := self._try(variant, encoder if is_whole else FirstBlocks(encoder, variant.depth)):
                return shape
        return None

    @property
    def _can_judge(self) -> bool:
        """On too few images, even a head that changed no answer would not fit."""
        train, reference = self.original.judges.train, self.original.reference
        if train is None or len(sample_for_scenes(train)) < FEWEST_A_CLASS * len(train.counts()):
            return False
        return reference.loss(reference.logits).most_drop <= self.max_drop

    @property
    def _data(self) -> HeadData:
        assert self.original.data is not None
        return self.original.data

    @property
    def _seconds_left(self) -> float:
        return self.clock.left - _KEPT_FOR_PRECISION * 60 * self.clock.minutes

    @property
    def _seconds_to_fit(self) -> float:
        return self.clock.solving(len(self._data.problem.groups))

    def _student(self) -> Iterator[tuple[Variant, Encoder]]:
        """The small backbone with the model's classes and preprocessing, if it is worth trying and there is time."""
        if self.original.variant.cost < _STUDENT_FROM:
            return
        source, config = small_backbone(), self.original.variant.config
        classes: dict[str, Any] = {"id2label": dict(enumerate(config.labels)), "problem_type": config.task.value}
        try:
            with self.clock.paused():  # It may be a download.
                model = open_model(source, as_transformers=True, head="optional", summary_head=False, **classes)
        except OSError as error:
            logger.warning(f"the small student is left out of the search: {str(error).splitlines()[0]}")
            return
        theirs = self.original.shape.model.image_processor
        model.image_processor = model.image_processor.whole(pads=theirs.pads).changed(bit_depth=theirs.bit_depth)
        variant, encoder = Variant.of(source, model, self.original.variant.views), Encoder(model, self.clock.device)
        encoding = self.clock.encoding(variant, self.original.judges.to_encode(encoder, variant.views))
        if encoding + self._seconds_to_fit > self._seconds_left:
            logger.warning("there is no time for the small student; raise --time-limit")
            return
        yield variant, encoder

    def _try(self, variant: Variant, encoder: Encoder) -> Shape | None:
        original, images = self.original, self.original.judges.images
        student = variant.backbone if variant.backbone != original.variant.backbone else None
        height, width = variant.image_size
        name = f"{'small student, ' if student else ''}{variant.depth} blocks at {height}x{width}"

        probe = Probe.fit(encoder, self._data)
        model = probe.model()
        answers = answers_for(model, encoder, images, "encoding")
        left_out = left_out_logits(probe, images, answers.logits)
        loss, drop_elsewhere = original.reference.loss(left_out), self._exact_elsewhere - self._elsewhere(encoder)
        fits = max(loss.most_drop, drop_elsewhere) <= self.max_drop

        saving = 1 - variant.cost / original.variant.cost
        verdict = {"name": name, "saving": saving, "drop_elsewhere": drop_elsewhere, "fits": fits}
        self.tried.append(verdict | loss.record())
        measured = f"{loss.drop:.1f} lost, bound {loss.most_drop:.1f}, and {drop_elsewhere:.1f} under a change of scene"
        logger.info(f"{name}: {measured}; it {'fits' if fits else 'does not fit'}")
        return Shape(name, model, self._with_abstainer(probe), answers, left_out, student) if fits else None

    @cached_property
    def _exact_elsewhere(self) -> float:
        return self._elsewhere(self.original.encoder)

    def _elsewhere(self, encoder: Encoder) -> float:
        images, task = sample_for_scenes(self._data.images), self._data.task
        labels = task.labels(images, self._data.classes).toarray()
        return accuracy_elsewhere(encoder.encode(images).scaled().vectors, labels, task)

    def _with_abstainer(self, probe: Probe) -> TrainingSet:
        """The model's training set, with thresholds that suit the probe."""
        known, data, logits = self.original.shape.known, probe.data, probe.head.out_of_fold.logits
        assert known is not None
        assert known.head_settings is not None
        if (means := class_means_of(data.images, probe.pooled)) is None:
            return replace(known, abstainer=None)
        distances = means.left_out_distances(probe.pooled, np.asarray(data.images.groups))
        target = known.head_settings.target_accuracy
        abstainer = Abstainer.fit(data.task, means.region(), logits, data.problem.truth, distances, target)
        return replace(known, abstainer=abstainer)


def depths_of(variant: Variant) -> set[int]:
    return {max(1, round(share * variant.depth)) for share in (_DEPTHS if variant.can_cut_short else [1])}


class FirstBlocks(Encoder):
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

    def batches(self, images: Split, view: str = "whole", title: str = "encoding") -> Iterator[Features]:
        config, norm = self.backbone.config, self.backbone.vit.norm
        weight, bias = norm.weight.detach().numpy(), norm.bias.detach().numpy()
        for whole in self._whole.batches(images, view, title):
            summaries = whole.summaries[:, : config.num_hidden_layers]
            # The last one starts with any class token and the mean patch, normalised but not yet scaled.
            leading = summaries[:, -1, : config.pooled_size // config.hidden_size]
            yield Features((leading * weight + bias).reshape(len(whole), -1), summaries)
