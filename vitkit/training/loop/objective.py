"""The training loss: labels for the class head, the teacher for the distillation head."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..recipe import Recipe


def training_loss(
    heads: tuple[Tensor, Tensor | None],
    labels: Tensor,
    labelled: Tensor,
    teacher: Tensor | None,
    recipe: Recipe,
    weights: Tensor | None = None,
    multi_label: bool = False,
) -> Tensor:
    """(1 - alpha) x loss(class head, labels) + alpha x distillation(distillation head, teacher), as a batch mean.

    `labels` are (batch, classes) rows, and `labelled` is the share of each image that has a label; the teacher labels
    the rest. Without a teacher both heads learn from the labels; a lone head learns from both terms.
    """
    first, second = heads[0].float(), heads[0 if heads[1] is None else 1].float()  # type: ignore[union-attr]
    if teacher is not None:
        labels = labels + (1 - labelled) * _verdict(teacher, multi_label)
    labels = labels * (1 - recipe.label_smoothing) + recipe.label_smoothing / (2 if multi_label else labels.shape[1])
    supervised = _loss(first, labels, multi_label, weights)
    if teacher is None:
        return supervised if heads[1] is None else (supervised + _loss(second, labels, multi_label, weights)) / 2
    return (1 - recipe.alpha) * supervised + recipe.alpha * distillation_loss(second, teacher, recipe, multi_label)


def distillation_loss(student: Tensor, teacher: Tensor, recipe: Recipe, multi_label: bool = False) -> Tensor:
    """Hard: the loss against the teacher's decision. Soft: T^2 x KL(teacher || student), divided by the batch."""
    if recipe.distillation == "hard":
        return _loss(student, _verdict(teacher, multi_label), multi_label)
    student, teacher = student / recipe.temperature, teacher / recipe.temperature
    belief = teacher.sigmoid() if multi_label else teacher.softmax(-1)
    return recipe.temperature**2 * (_loss(student, belief, multi_label) - _loss(teacher, belief, multi_label))


def class_weights(targets: np.ndarray, classes: int, multi_label: bool) -> Tensor:
    """Weights that make the classes count alike. They average 1 over the data, so batches still add up."""
    if multi_label:
        rows = targets[targets[:, 0] >= 0]
        return torch.tensor((len(rows) - rows.sum(0)).clip(1) / rows.sum(0).clip(1), dtype=torch.float32)
    counts = np.bincount(targets[targets >= 0], minlength=classes) if targets.ndim == 1 else targets.clip(0).sum(0)
    weights = np.where(counts > 0, counts.sum() / np.count_nonzero(counts) / counts.clip(1e-9), 1)
    return torch.tensor(weights, dtype=torch.float32)


def _verdict(logits: Tensor, multi_label: bool) -> Tensor:
    return (logits > 0).float() if multi_label else F.one_hot(logits.argmax(-1), logits.shape[1]).float()


def _loss(logits: Tensor, rows: Tensor, multi_label: bool, weights: Tensor | None = None) -> Tensor:
    if multi_label:
        return F.binary_cross_entropy_with_logits(logits, rows, pos_weight=weights)
    if weights is None:
        return F.cross_entropy(logits, rows)
    # By image, not by column: a rare class's weight must not inflate the smoothing in every other image's row.
    strongest = (rows - rows.amin(1, keepdim=True)).clamp(min=1e-12)
    weight = strongest @ weights / strongest.sum(1)
    return (weight * F.cross_entropy(logits, rows, reduction="none")).mean()
