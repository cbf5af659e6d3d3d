"""Fit a linear head on the features of a frozen backbone, with every labelled image."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ...data.splits import Split
from ...features.encoder import Encoder
from ...features.probing import Probe, class_means_of, divide_logits
from ...heads.selection import OutOfFold, cross_selected
from ...heads.tasks import SINGLE_LABEL
from .adapting import adapted
from .base import Fitted, Job, Method, Predictions, head_data, teacher_caveat
from .teaching import LeftOutAnswers, pseudo_labelled, without_leak


class HeadMethod(Method):
    fits_head_only = True
    takes_teacher = True
    takes_class_names = True

    def fit(self, job: Job) -> Fitted:
        probe = fit_probe(job, job.encoder())
        return self.finish(job, probe, probe.head.candidates)

    def finish(self, job: Job, probe: Probe, candidates: Sequence[OutOfFold]) -> Fitted:
        """Score the probe. `candidates` are all that it was chosen among, itself included."""
        adaptation = adapted(probe, job.unlabelled) if job.unlabelled and not job.teacher else None
        if adaptation is None:
            return self._scored(job, probe, candidates)
        fitted = self._scored(job, adaptation.probe, candidates, adaptation.left_out)
        region = fitted.region and fitted.region.holding(adaptation.pooled)
        return replace(fitted, region=region, adapted_to=len(adaptation.pooled))

    def _scored(
        self, job: Job, probe: Probe, candidates: Sequence[OutOfFold], after_guesses: np.ndarray | None = None
    ) -> Fitted:
        """`after_guesses` are the left-out logits of an adapted head. They may lower the score, and never raise it."""
        head, model, train = probe.head, probe.model(), probe.data.images
        means = class_means_of(train, probe.pooled, model.config)
        region = means.region() if means else None
        if (validation := job.data.splits.get("validation")) is not None:
            answers = probe.answers(validation, "encoding validation")
            scored = Predictions.of_new(
                "validation", validation, answers, model, region, teacher_caveat(job, validation)
            )
            return Fitted(model, train, scored, head.temperature, region)

        images = train.select(head.scored)
        groups, own_logits = np.asarray(images.groups), head.out_of_fold.logits
        left_out = LeftOutAnswers(cross_selected(candidates, groups), head.candidates[0].logits)
        if job.teacher is not None and (fair := without_leak(job, job.teacher, probe)):
            left_out, own_logits = fair, fair.logits
            divide_logits(model, fair.temperature)
        if after_guesses is not None:
            own_logits, accuracy = after_guesses, partial(SINGLE_LABEL.accuracy, labels=probe.data.problem.truth)
            left_out = left_out._replace(logits=min(own_logits, left_out.logits, key=accuracy))
        distances = means.left_out_distances(probe.pooled[head.scored], groups) if means else None
        plain = left_out.plain_logits if model.config.keeps_plain_head else None
        scored = Predictions("cross-validation", images, left_out.logits, own_logits, distances, plain, left_out.caveat)
        return Fitted(model, train, scored, head.temperature * left_out.temperature, region)


def fit_probe(job: Job, encoder: Encoder) -> Probe:
    data = replace(head_data(job, training_images(job)), pseudo_labelled=pseudo_labelled(job))
    uses_names = job.settings.classes or job.settings.uses_names
    return Probe.fit(encoder, data, job.names.head if job.names and uses_names else None)


def training_images(job: Job) -> Split:
    train, limit = job.data.splits["train"], job.settings.most_images
    return train if limit is None else train.even_sample(limit, job.settings.seed)


method = HeadMethod()
