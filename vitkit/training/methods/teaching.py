"""A head that learns from a teacher too, and its score. A left-out image's label can reach it through the teacher."""

from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ...data.holdout import assign_folds
from ...data.splits import Split
from ...features.probing import Probe
from ...heads.calibration import fit_temperature
from ...heads.linear import LinearHead
from ...heads.selection import cross_selected
from ..knowledge import Knowledge, Labelled
from .base import Job

if TYPE_CHECKING:
    from ..teacher import Teacher

_FOLDS, _MOST_PSEUDO_LABELLED = 5, 2000


class LeftOutAnswers(NamedTuple):
    logits: np.ndarray
    plain_logits: np.ndarray
    temperature: float = 1.0  # that the head's logits must be divided by, to match
    caveat: str | None = None


def pseudo_labelled(job: Job) -> tuple[Split, np.ndarray] | None:
    """A frozen backbone has nothing to learn from a teacher about labelled images, but much about others."""
    if job.teacher is None or job.unlabelled is None:
        return None
    data, teacher = job.data, job.teacher
    if teacher.answers is None:
        labelled = {
            name: Labelled(each, job.data.classification.labels(each, data.classes))
            for name, each in data.splits.items()
        }
        processor, validation = job.model.image_processor, labelled.get("validation")
        teacher.prepare(processor, data.classes, job.device, labelled["train"], validation, job.data.classification)
        teacher.answers = teacher.chances(job.unlabelled, job.data.classification)
    return job.unlabelled, teacher.answers


def without_leak(job: Job, teacher: "Teacher", probe: Probe) -> LeftOutAnswers | None:
    """For the probe's scored images, if the teacher may know their labels. Otherwise its own answers hold."""
    data, scored = probe.data, probe.head.scored
    knowledge = teacher.knowledge_of(data.images)
    if knowledge is Knowledge.NONE and teacher.head is None:  # A head that was made for it has learnt these images.
        return None
    if knowledge is Knowledge.LASTING:
        return _answers(probe, None)._replace(caveat="untaught")
    assert job.unlabelled is not None
    unlabelled = job.unlabelled.sample(_MOST_PSEUDO_LABELLED)
    fold_of = assign_folds(data.images, np.asarray(data.images.groups), _FOLDS, job.settings.seed)
    logits, plain_logits = np.empty((2, len(scored), len(data.classes)), np.float32)
    for fold, chances in teacher.without_each_fold(data.images, fold_of, unlabelled, data.classes, data.problem.task):
        answers, inside = _answers(probe, (unlabelled, chances)), fold_of[scored] == fold
        logits[inside], plain_logits[inside] = answers.logits[inside], answers.plain_logits[inside]
    # Each of those heads was calibrated as the model's own was: on answers that were too good.
    temperature = fit_temperature(logits, data.problem.truth, data.problem.task)
    return LeftOutAnswers(logits / temperature, plain_logits, temperature)


def _answers(probe: Probe, pseudo_labelled: tuple[Split, np.ndarray] | None) -> LeftOutAnswers:
    """Of the same head, with other pseudo-labels."""
    assert isinstance(probe.head, LinearHead)
    data, prior = replace(probe.data, pseudo_labelled=pseudo_labelled), probe.head.prior
    head = Probe.fit(probe.encoder, data, None if prior is None else lambda _: prior).head
    return LeftOutAnswers(cross_selected(head.candidates, data.problem.groups[head.scored]), head.candidates[0].logits)
