"""Fit a linear head on the features of a frozen backbone, with every labelled image."""

import logging
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from ...data.splits import Split
from ...features.probing import Probe, ProbeData, answers_for, fit_heads
from ...features.reader import FeatureReader
from ...features.selection import OutOfFold, cross_selected
from ..teacher import Labelled
from .base import Fitted, Job, Method, Predictions

logger = logging.getLogger("vitkit")


class Head(Method):
    takes_teacher = True
    takes_class_names = True

    def fit(self, job: Job) -> Fitted:
        reader = FeatureReader(job.model.eval(), job.device)
        probe = self.probe(job, reader)
        return self.finish(job, reader, probe, probe.candidates)

    def probe(self, job: Job, reader: FeatureReader) -> Probe:
        """Fit the heads of the job's model."""
        train, settings = training_images(job), job.settings
        data = ProbeData(train, settings.views, job.recipe.balance_classes, taught(job), _prior(job, reader, train))
        return fit_heads(reader, data)

    def finish(self, job: Job, reader: FeatureReader, probe: Probe, candidates: Sequence[OutOfFold]) -> Fitted:
        """Score the model. `candidates` are all that it was chosen among, itself included."""
        train, validation = training_images(job), job.data.splits.get("validation")
        if validation is not None:
            scored = Predictions("validation", validation, *answers_for(reader, validation, "encoding validation"))
        else:
            split = train.select(probe.scored)
            logits = cross_selected(candidates, np.asarray(split.groups))
            scored = Predictions("cross-validation", split, logits, probe.candidates[0].logits)
            if job.teacher is not None:
                logger.warning("if the teacher was trained on these images, the score is too high; test on others")
        return Fitted(job.model, train, scored, probe.temperature, examples=(train, probe.pooled))


def training_images(job: Job) -> Split:
    train, limit = job.data.splits["train"], job.settings.most_images
    return train if limit is None else train.even_sample(limit, job.settings.seed)


def taught(job: Job) -> tuple[Split, Tensor] | None:
    """A frozen backbone has nothing to learn from a teacher about labelled images, but much about others."""
    if job.teacher is None or job.unlabelled is None:
        return None
    data, teacher = job.data, job.teacher
    if teacher.answers is None:
        labelled = {name: Labelled(each, each.targets(data.classes, data.task)) for name, each in data.splits.items()}
        processor, validation = job.model.image_processor, labelled.get("validation")
        teacher.prepare(processor, data.classes, job.device, labelled["train"], validation, data.task)
        teacher.answers = teacher.probabilities(job.unlabelled, data.task)
    return job.unlabelled, teacher.answers


def _prior(job: Job, reader: FeatureReader, train: Split) -> nn.Linear | None:
    if job.names is None:
        return None
    typical = torch.stack([vector[: reader.pooled_width] for vector in reader.vectors(train.peek(32))])
    return job.names.head(typical)


method = Head()
