"""A head that learns from a teacher too, and its score. A left-out image's label can reach it through the teacher."""

import copy
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...data.holdout import assign_folds
from ...data.splits import Split
from ...features.calibration import fit_temperature
from ...features.probing import Probe, ProbeData, fit_heads
from ...features.selection import cross_selected
from ...inference.engines.layers import light_copy
from ..teacher import Knowledge, Labelled, Teacher
from .base import Job
from .tuning import divide_logits

_FOLDS, _MOST_TAUGHT = 5, 2000


class LeftOutAnswers(NamedTuple):
    logits: Tensor
    plain_logits: Tensor
    temperature: float = 1.0  # that the model's logits have been divided by, to match
    caveat: str | None = None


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


def without_leak(job: Job, teacher: Teacher, probe: Probe, data: ProbeData) -> LeftOutAnswers | None:
    """For the probe's scored images, if the teacher may know their labels. Otherwise its own answers hold."""
    knowledge = teacher.knowledge_of(data.train)
    if knowledge is Knowledge.NONE and teacher.head is None:  # A head that was made for it has learnt these images.
        return None
    if knowledge is Knowledge.LASTING:
        return _answers(probe, replace(data, taught=None))._replace(caveat="untaught")

    assert job.unlabelled is not None
    classes, task, unlabelled = job.data.classes, job.data.task, job.unlabelled.sample(_MOST_TAUGHT)
    fold_of = assign_folds(data.train, np.asarray(data.train.groups), _FOLDS, job.settings.seed)
    logits, plain_logits = torch.empty(2, len(probe.scored), len(classes))
    for fold, probabilities in teacher.without_each_fold(data.train, fold_of, unlabelled, classes, task):
        answers, inside = (
            _answers(probe, replace(data, taught=(unlabelled, probabilities))),
            fold_of[probe.scored] == fold,
        )
        logits[inside], plain_logits[inside] = answers.logits[inside], answers.plain_logits[inside]
    # Each of those heads was calibrated as the model's own was: on answers that were too good.
    temperature = fit_temperature(logits, data.problem(classes, task).truth, task)
    divide_logits(probe.reader.model, temperature)
    return LeftOutAnswers(logits / temperature, plain_logits, temperature)


def _answers(probe: Probe, data: ProbeData) -> LeftOutAnswers:
    """Of other heads on the same features."""
    reader = copy.copy(probe.reader)
    reader.model = light_copy(reader.model)
    candidates = fit_heads(reader, data).candidates
    groups = np.asarray(data.train.groups)[probe.scored]
    return LeftOutAnswers(cross_selected(candidates, groups), candidates[0].logits)
