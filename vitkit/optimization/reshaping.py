"""Fewer pixels and fewer blocks, each with its head fitted again. A few classes rarely need all that a backbone has."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data.splits import Split
from ..features.probing import Probe, ProbeData, answers_for
from ..features.reader import FeatureReader
from ..features.variant import Variant
from ..inference.decisions import is_right
from ..inference.engines.layers import light_copy
from ..inference.training_set import LeftOut, TrainingSet, class_means_of, known_region
from ..modeling import ViTForImageClassification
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
    saving: float = 0.0  # the share of the original's arithmetic


def most_log_loss(original: float, max_drop: float) -> float:
    return original * (1 + _LOG_LOSS_PER_POINT * max_drop)


class Reshaper:
    """Each image that the head learns from is judged by a fit that left it out."""

    @torch.no_grad()
    def __init__(
        self,
        source: str,
        model: ViTForImageClassification,
        known: TrainingSet,
        learnt: Split,
        validation: Split,
        device: torch.device,
    ) -> None:
        assert known.head_settings is not None
        self._model, self._known, self._validation, self._device = model, known, validation, device
        config, settings = model.config, known.head_settings
        size, views = model.image_processor.output_size, tuple(settings["views"])
        self._variant = Variant(source, size, config.num_hidden_layers, views, config)
        self._data = ProbeData(learnt, balance=settings["balance"], scores_all=True)
        self._target_accuracy = settings["target_accuracy"]
        self.tried: list[dict[str, Any]] = []
        reader = FeatureReader(model, device)
        self.original = self._shape(reader, self._variant.probe(reader, self._data), known)

    @torch.no_grad()
    def cheapest(self, reference: Reference, max_drop: float) -> Shape:
        """Of those that fit the budget."""
        best, allowed = self.original, most_log_loss(self.original.log_loss, max_drop)
        for side in SIDES:
            log_losses = []
            for shape in self.shapes(side):
                loss = reference.judge(shape.logits)
                passes = fits(loss, max_drop) and shape.log_loss <= allowed
                self.tried.append(
                    {"name": shape.name, "saving": shape.saving, "log_loss": shape.log_loss, "fits": passes} | loss
                )
                verdict = "fits" if passes else "is less sure of the labels" if fits(loss, max_drop) else "is too lossy"
                logger.info(f"{shape.name}: {loss['drop']:.1f} lost, bound {loss['most_drop']:.1f}; it {verdict}")
                best = shape if passes and shape.saving > best.saving else best
                log_losses.append(shape.log_loss)
                if shape.log_loss > _HOPELESS_LOG_LOSS * allowed:
                    break
            if side < 1 and log_losses and min(log_losses) > _HOPELESS_LOG_LOSS * allowed:
                break
        return best

    def shapes(self, side: float) -> Iterator[Shape]:
        """At one size, ever shallower. Only the deepest encodes any image."""
        resized = self._variant.scaled(side)
        model, (height, width) = light_copy(self._model), resized.image_size
        model.image_processor = model.image_processor.fitted(resized.image_size)
        model.vit.resize(resized.image_size)
        reader = FeatureReader(model, self._device)
        shares = _DEPTHS if resized.can_cut_short else (1,)
        for depth in sorted({max(1, round(share * resized.depth)) for share in shares}, reverse=True):
            variant = replace(resized, depth=depth)
            if variant != self._variant:
                probe = variant.probe(reader, self._data)
                shape = self._shape(probe.reader, probe, self._known_by(probe))
                saving = 1 - variant.cost / self._variant.cost
                yield replace(shape, name=f"{depth} blocks at {height}x{width}", saving=saving)

    def _shape(self, reader: FeatureReader, probe: Probe, known: TrainingSet) -> Shape:
        answers = answers_for(reader, self._validation, "encoding")
        row_of = {digest: row for row, digest in enumerate(np.asarray(self._data.train.digests).tolist())}
        rows = torch.tensor([row_of.get(digest, -1) for digest in np.asarray(self._validation.digests).tolist()])
        logits = torch.where(rows[:, None] >= 0, probe.best.logits[rows], answers.logits)
        log_loss = probe.best.loss / len(probe.scored)
        return Shape(reader.model, "", known, logits, answers.logits, answers.pooled, log_loss)

    def _known_by(self, probe: Probe) -> TrainingSet:
        """With thresholds for abstaining that suit the new features."""
        config, train, logits = self._model.config, self._data.train, probe.best.logits
        right = is_right(logits, train.targets(config.labels, config.task), config.task)
        means = class_means_of(train, probe.pooled)
        left_out = LeftOut(logits, right)
        if means:
            left_out = LeftOut(logits, right, means.distances(probe.pooled, train.groups), means.means)
        least, habits = left_out.thresholds(config.task, self._target_accuracy)
        vectors, farthest = known_region(train, probe.pooled)
        return replace(self._known, vectors=vectors, farthest=farthest, least_confidence=least, habits=habits)
