"""Fit a linear head on the features of a frozen backbone, with every labelled image."""

import logging
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from ...data.splits import Split
from ...features.probing import Probe, ProbeData, answers_for, fit_heads
from ...features.reader import FeatureReader
from ...features.selection import OutOfFold, cross_selected
from ...inference.training_set import class_means_of
from ..teacher import Labelled
from .base import Fitted, Job, Method, Predictions

logger = logging.getLogger("vitkit")


class Head(Method):
    fits_head_only = True
    takes_teacher = True
    takes_class_names = True

    def fit(self, job: Job) -> Fitted:
        probe = fit_heads(FeatureReader(job.model.eval(), job.device), probe_data(job))
        return self.finish(job, probe, probe.candidates)

    def finish(self, job: Job, probe: Probe, candidates: Sequence[OutOfFold]) -> Fitted:
        """Score the probe's model. `candidates` are all that it was chosen among, itself included."""
        train, validation = training_images(job), job.data.splits.get("validation")
        if validation is not None:
            scored = Predictions(
                "validation", validation, *answers_for(probe.reader, validation, "encoding validation")
            )
        else:
            split = train.select(probe.scored)
            logits = cross_selected(candidates, np.asarray(split.groups))
            means = class_means_of(train, probe.pooled)
            distances = means.distances(probe.pooled[probe.scored], split.groups) if means else None
            plain, own = probe.candidates[0].logits, probe.best.logits
            scored = Predictions("cross-validation", split, logits, None, plain, distances, own)
            if job.teacher is not None:
                logger.warning("if the teacher was trained on these images, the score is too high; test on others")
        return Fitted(probe.reader.model, train, scored, probe.temperature, examples=(train, probe.pooled))


def probe_data(job: Job) -> ProbeData:
    uses_names = job.settings.classes or job.settings.effort.names
    prior = job.names.head if job.names and uses_names else None
    return ProbeData(training_images(job), job.settings.effort.views, job.recipe.balance_classes, taught(job), prior)


def training_images(job: Job) -> Split:
    train, limit = job.data.splits["train"], job.settings.effort.most_images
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


method = Head()
