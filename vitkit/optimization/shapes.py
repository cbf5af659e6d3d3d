"""A backbone at some size and depth, with a head fitted to it, and how it answers the judging images."""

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
from ..inference.training_set import LeftOut, TrainingSet, class_means_of, known_region
from ..modeling import ViTForImageClassification


@dataclass(frozen=True)
class Shape:
    """A model in fp32, and its answers to the judging images."""

    model: ViTForImageClassification
    name: str  # "" for the model as it came
    known: TrainingSet | None
    logits: Tensor  # as if it had not learnt from that image
    fitted_logits: Tensor  # as it does answer
    pooled: Tensor
    backbone: str | None = None  # a student's


@dataclass(frozen=True)
class Trunk:
    """A backbone at one size, and what a head on it learns from. Its features serve every depth."""

    variant: Variant
    reader: FeatureReader
    data: ProbeData
    target_accuracy: float

    @classmethod
    def refitting(cls, variant: Variant, reader: FeatureReader, train: Split, settings: dict[str, Any]) -> "Trunk":
        """`settings` are a training set's `head_settings`."""
        data = ProbeData(train, tuple(settings["views"]), settings["balance"], scores_all=True)
        return cls(variant, reader, data, settings["target_accuracy"])

    def images_to_encode(self, judged: Split) -> int:
        """For the head to learn from, and to be judged on."""
        others = judged.select(np.flatnonzero(rows_in(self.data.train, judged) < 0))
        return sum(len(self.reader.missing(split, view)) for split, view in [*self.data.parts(), (others, "whole")])

    @property
    def rows(self) -> int:
        return sum(len(split) for split, _ in self.data.parts())

    def probe(self, depth: int) -> Probe:
        return replace(self.variant, depth=depth, views=tuple(self.data.views)).probe(self.reader, self.data)

    def shape(self, probe: Probe, reader: FeatureReader, judged: Split, known: TrainingSet | None) -> Shape:
        """Of the reader's model. An image that the probe has learnt from is answered by a fit that left it out."""
        answers, rows = answers_for(reader, judged, "encoding"), rows_in(self.data.train, judged)
        logits = torch.where(rows[:, None] >= 0, probe.best.logits[rows], answers.logits)
        return Shape(reader.model, "", known, logits, answers.logits, answers.pooled)

    def training_set(self, probe: Probe) -> TrainingSet:
        """With thresholds for abstaining that suit the probe's features."""
        config, data, logits = probe.reader.model.config, self.data, probe.best.logits
        right = is_right(logits, data.train.targets(config.labels, config.task), config.task)
        means = class_means_of(data.train, probe.pooled)
        left_out = LeftOut(logits, right)
        if means:
            left_out = LeftOut(logits, right, means.distances(probe.pooled, data.train.groups), means.means)
        least, habits = left_out.thresholds(config.task, self.target_accuracy)
        settings = {"views": list(data.views), "balance": data.balance, "target_accuracy": self.target_accuracy}
        digests, region = np.asarray(data.train.digests), known_region(data.train, probe.pooled)
        return TrainingSet(digests, *region, least, None if data.taught else settings, habits)


def rows_in(split: Split, images: Split) -> Tensor:
    """Where each of the images is in the split, or -1."""
    row_of = {digest: row for row, digest in enumerate(np.asarray(split.digests).tolist())}
    return torch.tensor([row_of.get(digest, -1) for digest in np.asarray(images.digests).tolist()])
