"""Fit a linear head on the features of a frozen backbone, with every labelled image."""

import logging
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from ...data.splits import Split
from ...inference.features import FeatureReader
from ..names import head_from_names
from ..probing import Lesson, Probe, fit_heads, logits_for
from ..selection import Contender, cross_selected
from ..teacher import Labelled
from .base import Fitted, Job, Method, Scored

logger = logging.getLogger("vitkit")


class Head(Method):
    takes_teacher = True
    takes_class_names = True

    def fit(self, job: Job) -> Fitted:
        reader = FeatureReader(job.model.eval(), job.device)
        probe = self.probe(job, reader)
        return self.finish(job, reader, probe, probe.contenders)

    def probe(self, job: Job, reader: FeatureReader) -> Probe:
        """Fit the heads of the job's model."""
        train, settings = training_images(job), job.settings
        lesson = Lesson(train, settings.views, job.recipe.balance_classes, _taught(job), _prior(job, reader, train))
        return fit_heads(reader, lesson)

    def finish(self, job: Job, reader: FeatureReader, probe: Probe, rivals: Sequence[Contender]) -> Fitted:
        """Score the model. `rivals` are all that it was chosen among, itself included."""
        train, validation = training_images(job), job.data.splits.get("validation")
        if validation is not None:
            how, split = "validation", validation
            logits, plain = logits_for(reader, validation, "encoding validation")
        else:
            how, split = "cross-validation", train
            logits, plain = cross_selected(rivals, np.asarray(train.digests)), probe.contenders[0].logits
            if job.teacher is not None:
                logger.warning("if the teacher was trained on these images, the score is too high; test on others")
        scored = Scored(how, split, logits, plain if job.model.config.summary_head else None)
        return Fitted(job.model, train, scored, probe.temperature)


def training_images(job: Job) -> Split:
    train, limit = job.data.splits["train"], job.settings.most_images
    return train if limit is None else train.even_sample(limit, job.settings.seed)


def _taught(job: Job) -> tuple[Split, Tensor] | None:
    """A frozen backbone has nothing to learn from a teacher about labelled images, but much about others."""
    if job.teacher is None or job.unlabelled is None:
        return None
    data = job.data
    labelled = {name: Labelled(split, split.targets(data.classes, data.task)) for name, split in data.splits.items()}
    processor, validation = job.model.image_processor, labelled.get("validation")
    job.teacher.prepare(processor, data.classes, job.device, labelled["train"], validation, data.task)
    return job.unlabelled, job.teacher.probabilities(job.unlabelled, data.task)


def _prior(job: Job, reader: FeatureReader, train: Split) -> nn.Linear | None:
    if not job.settings.classes:
        return None
    typical = torch.stack([vector[: reader.pooled_width] for vector in reader.vectors(train.peek(32))])
    return head_from_names(str(job.settings.model), job.data.classes, typical, job.options.allow_pickle)


method = Head()
