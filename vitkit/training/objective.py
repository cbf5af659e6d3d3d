"""The training loss: labels for the class head, the teacher for the distillation head."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..architecture import Task
from ..data.splits import has_label
from .recipe import Recipe


def training_loss(
    heads: tuple[Tensor, Tensor | None],
    labels: Tensor,
    labelled: Tensor,
    teacher: Tensor | None,
    recipe: Recipe,
    weights: Tensor | None = None,
    task: Task = Task.SINGLE_LABEL,
) -> Tensor:
    """(1 - alpha) x loss(class head, labels) + alpha x distillation(distillation head, teacher), as a batch mean.

    `labels` are (batch, classes) rows, and `labelled` is the share of each image that has a label; the teacher labels
    the rest. Without a teacher both heads learn from the labels; a lone head learns from both terms.
    """
    class_head, distillation_head = heads
    first = class_head.float()
    second = first if distillation_head is None else distillation_head.float()
    if teacher is not None:
        labels = labels + (1 - labelled) * _verdict(teacher, task)
    choices = 2 if task is Task.MULTI_LABEL else labels.shape[1]
    labels = labels * (1 - recipe.label_smoothing) + recipe.label_smoothing / choices
    supervised = _loss(first, labels, task, weights)
    if teacher is not None:
        return (1 - recipe.alpha) * supervised + recipe.alpha * distillation_loss(second, teacher, recipe, task)
    if distillation_head is None:
        return supervised
    return (supervised + _loss(second, labels, task, weights)) / 2


def label_rows(labels: Tensor, classes: int, task: Task = Task.SINGLE_LABEL) -> tuple[Tensor, Tensor]:
    """Labels as (batch, classes) floats, and (batch, 1) ones for those that exist; -1 gives zeros in both."""
    labels = labels.reshape(len(labels), -1)
    labelled = (labels[:, :1] >= 0).float()
    if task is Task.SINGLE_LABEL and labels.shape[1] == 1:
        return F.one_hot(labels[:, 0].long().clamp(min=0), classes) * labelled, labelled
    return labels.float().clamp(min=0), labelled


def distillation_loss(student: Tensor, teacher: Tensor, recipe: Recipe, task: Task) -> Tensor:
    """Hard: the loss against the teacher's decision. Soft: T^2 x KL(teacher || student), divided by the batch."""
    if recipe.distillation == "hard":
        return _loss(student, _verdict(teacher, task), task)
    student, teacher = student / recipe.temperature, teacher / recipe.temperature
    belief = teacher.sigmoid() if task is Task.MULTI_LABEL else teacher.softmax(-1)
    return recipe.temperature**2 * (_loss(student, belief, task) - _loss(teacher, belief, task))


def class_weights(targets: Any, classes: int, task: Task) -> Tensor:
    """Weights that make the classes count alike. They average 1 over the data, so batches still add up."""
    if task is Task.MULTI_LABEL:
        rows = targets[np.flatnonzero(has_label(targets))]
        marked = rows.sum(0)
        return torch.tensor((rows.shape[0] - marked).clip(1) / marked.clip(1), dtype=torch.float32)
    counts = np.bincount(targets[targets >= 0], minlength=classes) if targets.ndim == 1 else targets.clip(0).sum(0)
    weights = np.where(counts > 0, counts.sum() / np.count_nonzero(counts) / counts.clip(1e-9), 1)
    return torch.tensor(weights, dtype=torch.float32)


def _verdict(logits: Tensor, task: Task) -> Tensor:
    if task is Task.MULTI_LABEL:
        return (logits > 0).float()
    return F.one_hot(logits.argmax(-1), logits.shape[1]).float()


def _loss(logits: Tensor, rows: Tensor, task: Task, weights: Tensor | None = None) -> Tensor:
    if task is Task.MULTI_LABEL:
        return F.binary_cross_entropy_with_logits(logits, rows, pos_weight=weights)
    if weights is None:
        return F.cross_entropy(logits, rows)
    # By image, not by column: a rare class's weight must not inflate the smoothing in every other image's row.
    strongest = (rows - rows.amin(1, keepdim=True)).clamp(min=1e-12)
    weight = strongest @ weights / strongest.sum(1)
    return (weight * F.cross_entropy(logits, rows, reduction="none")).mean()
