"""Fit a linear head on the features of a frozen backbone, with every labelled image."""

from collections.abc import Sequence

import numpy as np

from ...data.splits import Split
from ...features.probing import Probe, ProbeData, answers_for, fit_heads
from ...features.reader import FeatureReader
from ...features.selection import OutOfFold, cross_selected
from ...inference.training_set import class_means_of
from .base import Fitted, Job, Method, Predictions
from .teaching import LeftOutAnswers, taught, without_leak
from .tuning import teacher_caveat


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
        model, examples = probe.reader.model, (train, probe.pooled)
        if validation is not None:
            answers = answers_for(probe.reader, validation, "encoding validation")
            scored = Predictions("validation", validation, *answers, teacher_caveat=teacher_caveat(job, validation))
            return Fitted(model, train, scored, probe.temperature, examples=examples)

        split, means = train.select(probe.scored), class_means_of(*examples)
        logits, own = cross_selected(candidates, np.asarray(split.groups)), probe.best.logits
        left_out = LeftOutAnswers(logits, probe.candidates[0].logits)
        if job.teacher is not None and (fair := without_leak(job, job.teacher, probe, probe_data(job))):
            left_out, own = fair, fair.logits
        distances = means.distances(probe.pooled[probe.scored], split.groups) if means else None
        scored = Predictions(
            "cross-validation", split, left_out.logits, None, left_out.plain_logits, distances, own, left_out.caveat
        )
        return Fitted(model, train, scored, probe.temperature * left_out.temperature, examples=examples)


def probe_data(job: Job) -> ProbeData:
    uses_names = job.settings.classes or job.settings.effort.names
    prior = job.names.head if job.names and uses_names else None
    return ProbeData(training_images(job), job.settings.effort.views, job.recipe.balance_classes, taught(job), prior)


def training_images(job: Job) -> Split:
    train, limit = job.data.splits["train"], job.settings.effort.most_images
    return train if limit is None else train.even_sample(limit, job.settings.seed)


method = Head()
