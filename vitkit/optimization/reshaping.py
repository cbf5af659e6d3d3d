"""Fewer pixels and fewer blocks, each with its head fitted again. A few classes rarely need all that a backbone has."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data.splits import Split
from ..features.probing import Probe, ProbeData, answers_for, fit_heads
from ..features.reader import FeatureReader
from ..inference.decisions import is_right
from ..inference.engines.layers import copy_with_own_heads
from ..inference.training_set import TrainingSet, confidence, known_region, least_confidence
from ..modeling import ViTForImageClassification
from ..support.costs import BlockCosts
from ..vit import pair
from .comparison import Reference, fits

SIDES, _DEPTHS = (1, 0.75, 0.5), (1, 0.75, 0.5, 1 / 3)  # shares of the model's own
# Cross-validation can be near 100% where photos from another day are not. A shape that is less sure of the right
# answers loses there first, so its log loss may rise by only this share for each point of the budget.
_LOG_LOSS_PER_POINT = 0.05
_HOPELESS_LOG_LOSS = 1.25  # times what is allowed; fewer pixels still will not mend that
logger = logging.getLogger("vitkit")


@dataclass(frozen=True)
class Shape:
    """A model in fp32, and its answers to the judging images."""

    model: ViTForImageClassification
    name: str  # "" for the model as it came
    known: TrainingSet | None
    logits: Tensor  # as if it had not learnt from that image
    fitted_logits: Tensor  # as it does answer
    pooled: Tensor
    log_loss: float = 0.0  # left out, on its training images

    @property
    def work(self) -> int:
        config = self.model.config
        block = BlockCosts(config.hidden_size, config.intermediate_size)
        return config.num_hidden_layers * block.multiply_adds(config.num_prefix_tokens + config.patch_count)


class _FirstBlocks(FeatureReader):
    """The features of a model that was cut short, from those of the whole one."""

    def __init__(self, model: ViTForImageClassification, whole: FeatureReader) -> None:
        super().__init__(model, whole.device)
        self._whole = whole

    def vectors(self, split: Split, view: str = "whole", title: str = "encoding") -> Iterator[Tensor]:
        config, norm = self.model.config, self.model.vit.norm
        for vector in self._whole.vectors(split, view, title):
            summaries = vector[self.pooled_width : self.width]
            # The last one starts with the class token and the mean patch, normalised but not yet scaled.
            leading = summaries.view(self.summary_shape)[-1, : config.pooled_size // config.hidden_size]
            yield torch.cat([(leading * norm.weight + norm.bias).flatten(), summaries])


def most_log_loss(original: float, max_drop: float) -> float:
    return original * (1 + _LOG_LOSS_PER_POINT * max_drop)


def _can_cut_short(model: ViTForImageClassification) -> bool:
    config = model.config
    return config.pooling in ("cls", "cls_mean") and config.num_head_tokens == 1 and not config.norm_after_pooling


class Reshaper:
    """Each image that the head learns from is judged by a fit that left it out."""

    @torch.no_grad()
    def __init__(
        self,
        model: ViTForImageClassification,
        known: TrainingSet,
        learnt: Split,
        validation: Split,
        device: torch.device,
    ) -> None:
        assert known.head_settings is not None
        self._model, self._known, self._validation, self._device = model, known, validation, device
        self._data = ProbeData(learnt, known.head_settings["views"], known.head_settings["balance"], scores_all=True)
        self._target_accuracy = known.head_settings["target_accuracy"]
        self.tried: list[dict[str, Any]] = []
        probe = fit_heads(FeatureReader(copy_with_own_heads(model), device), self._data)
        self.original = self._shape(FeatureReader(model, device), probe, "", known)

    @torch.no_grad()
    def cheapest(self, reference: Reference, max_drop: float) -> Shape:
        """Of those that fit the budget."""
        best, allowed = self.original, most_log_loss(self.original.log_loss, max_drop)
        for side in SIDES:
            log_losses = []
            for shape in self.shapes(side):
                loss = reference.judge(shape.logits)
                passes = fits(loss, max_drop) and shape.log_loss <= allowed
                saving = 1 - shape.work / self.original.work
                self.tried.append(
                    {"name": shape.name, "saving": saving, "log_loss": shape.log_loss, "fits": passes} | loss
                )
                verdict = "fits" if passes else "is less sure of the labels" if fits(loss, max_drop) else "is too lossy"
                logger.info(f"{shape.name}: {loss['drop']:.1f} lost, bound {loss['most_drop']:.1f}; it {verdict}")
                best = shape if passes and shape.work < best.work else best
                log_losses.append(shape.log_loss)
                if shape.log_loss > _HOPELESS_LOG_LOSS * allowed:
                    break
            if side < 1 and log_losses and min(log_losses) > _HOPELESS_LOG_LOSS * allowed:
                break
        return best

    def shapes(self, side: float) -> Iterator[Shape]:
        """At one size, ever shallower. Only the deepest encodes any image."""
        resized, layers = self._resized(side), self._model.config.num_hidden_layers
        whole, size = FeatureReader(resized, self._device), resized.image_processor.output_size
        depths = {max(1, round(share * layers)) for share in _DEPTHS} if _can_cut_short(resized) else {layers}
        for depth in sorted(depths, reverse=True):
            if (size, depth) == (self._model.image_processor.output_size, layers):
                continue
            model = copy_with_own_heads(resized)
            del model.vit.encoder.blocks[depth:]
            model.config.num_hidden_layers = depth
            reader = _FirstBlocks(model, whole) if depth < layers else FeatureReader(model, self._device)
            probe = fit_heads(reader, self._data)
            yield self._shape(reader, probe, f"{depth} blocks at {size[0]}x{size[1]}", self._known_by(probe))

    def _resized(self, side: float) -> ViTForImageClassification:
        model = copy_with_own_heads(self._model)
        sides = zip(model.image_processor.output_size, pair(model.config.patch_size), strict=True)
        height, width = (max(1, round(side * pixels / patch)) * patch for pixels, patch in sides)
        model.image_processor = model.image_processor.fitted((height, width))
        model.vit.resize((height, width))
        return model

    def _shape(self, reader: FeatureReader, probe: Probe, name: str, known: TrainingSet) -> Shape:
        answers = answers_for(reader, self._validation, "encoding")
        row_of = {digest: row for row, digest in enumerate(np.asarray(self._data.train.digests).tolist())}
        rows = torch.tensor([row_of.get(digest, -1) for digest in np.asarray(self._validation.digests).tolist()])
        logits = torch.where(rows[:, None] >= 0, probe.best.logits[rows], answers.logits)
        log_loss = probe.best.loss / len(probe.scored)
        return Shape(reader.model, name, known, logits, answers.logits, answers.pooled, log_loss)

    def _known_by(self, probe: Probe) -> TrainingSet:
        """With thresholds for abstaining that suit the new features."""
        config, train, logits = self._model.config, self._data.train, probe.best.logits
        right = is_right(logits, train.targets(config.labels, config.task), config.task)
        threshold = least_confidence(confidence(logits, config.task).numpy(), right.numpy(), self._target_accuracy)
        vectors, farthest = known_region(train, probe.pooled)
        return replace(self._known, vectors=vectors, farthest=farthest, least_confidence=threshold)
