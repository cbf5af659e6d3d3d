"""The training loss: labels for the class head, the teacher for the distillation head."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.splits import has_label
from ..heads.tasks import MULTI_LABEL, SINGLE_LABEL, Classification
from .recipe import Recipe


class _Softmax:
    """The single-label task, in torch."""

    def rows(self, labels: Tensor, classes: int) -> Tensor:
        """From (batch, 1) class ids, or from soft labels."""
        return F.one_hot(labels[:, 0].long(), classes) if labels.shape[1] == 1 else labels

    def chances(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1)

    def decide(self, logits: Tensor) -> Tensor:
        return F.one_hot(logits.argmax(-1), logits.shape[1]).float()

    def loss(self, logits: Tensor, rows: Tensor, weights: Tensor | None = None) -> Tensor:
        if weights is None:
            return F.cross_entropy(logits, rows)
        # By image, not by column: a rare class's weight must not inflate the smoothing in every other image's row.
        strongest = (rows - rows.amin(1, keepdim=True)).clamp(min=1e-12)
        weight = strongest @ weights / strongest.sum(1)
        return (weight * F.cross_entropy(logits, rows, reduction="none")).mean()

    def class_weights(self, targets: Any, classes: int) -> np.ndarray:
        counts = np.bincount(targets[targets >= 0], minlength=classes) if targets.ndim == 1 else targets.clip(0).sum(0)
        return np.where(counts > 0, counts.sum() / np.count_nonzero(counts) / counts.clip(1e-9), 1)


class _Sigmoid:
    """The multi-label task, in torch."""

    def rows(self, labels: Tensor, classes: int) -> Tensor:
        return labels

    def chances(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def decide(self, logits: Tensor) -> Tensor:
        return (logits > 0).float()

    def loss(self, logits: Tensor, rows: Tensor, weights: Tensor | None = None) -> Tensor:
        return F.binary_cross_entropy_with_logits(logits, rows, pos_weight=weights)

    def class_weights(self, targets: Any, classes: int) -> np.ndarray:
        rows = targets[np.flatnonzero(has_label(targets))]
        marked = rows.sum(0)
        return (rows.shape[0] - marked).clip(1) / marked.clip(1)


_IN_TORCH: dict[Classification, _Softmax | _Sigmoid] = {SINGLE_LABEL: _Softmax(), MULTI_LABEL: _Sigmoid()}


def training_loss(
    heads: tuple[Tensor, Tensor | None],
    labels: Tensor,
    labelled: Tensor,
    teacher: Tensor | None,
    recipe: Recipe,
    weights: Tensor | None = None,
    task: Classification = SINGLE_LABEL,
) -> Tensor:
    """(1 - alpha) x loss(class head, labels) + alpha x distillation(distillation head, teacher), as a batch mean.

    `labels` are (batch, classes) rows, and `labelled` is the share of each image that has a label; the teacher labels
    the rest. Without a teacher both heads learn from the labels; a lone head learns from both terms.
    """
    objective, (class_head, distillation_head) = _IN_TORCH[task], heads
    first = class_head.float()
    second = first if distillation_head is None else distillation_head.float()
    if teacher is not None:
        labels = labels + (1 - labelled) * objective.decide(teacher)
    labels = labels * (1 - recipe.label_smoothing) + recipe.label_smoothing / task.choices(labels.shape[1])
    supervised = objective.loss(first, labels, weights)
    if teacher is not None:
        return (1 - recipe.alpha) * supervised + recipe.alpha * distillation_loss(second, teacher, recipe, task)
    if distillation_head is None:
        return supervised
    return (supervised + objective.loss(second, labels, weights)) / 2


def label_rows(labels: Tensor, classes: int, task: Classification = SINGLE_LABEL) -> tuple[Tensor, Tensor]:
    """Labels as (batch, classes) floats, and (batch, 1) ones for those that exist; -1 gives zeros in both."""
    labels = labels.reshape(len(labels), -1)
    labelled = (labels[:, :1] >= 0).float()
    return _IN_TORCH[task].rows(labels.clamp(min=0), classes).float() * labelled, labelled


def distillation_loss(student: Tensor, teacher: Tensor, recipe: Recipe, task: Classification) -> Tensor:
    """Hard: the loss against the teacher's decision. Soft: T^2 x KL(teacher || student), divided by the batch."""
    objective = _IN_TORCH[task]
    if recipe.distillation == "hard":
        return objective.loss(student, objective.decide(teacher))
    student, teacher = student / recipe.temperature, teacher / recipe.temperature
    belief = objective.chances(teacher)
    return recipe.temperature**2 * (objective.loss(student, belief) - objective.loss(teacher, belief))


def class_weights(targets: Any, classes: int, task: Classification) -> Tensor:
    """Weights that make the classes count alike. They average 1 over the data, so batches still add up."""
    return torch.tensor(_IN_TORCH[task].class_weights(targets, classes), dtype=torch.float32)
