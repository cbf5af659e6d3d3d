"""The loss of each task, and the task that some labels call for."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .task import Task


def task_loss(logits: Tensor, labels: Tensor, task: Task) -> Tensor:
    """The mean loss for class ids, soft labels, multi-hot rows or regression targets."""
    logits, labels = logits.float(), labels.to(logits.device)
    if task is Task.SINGLE_LABEL and labels.shape != logits.shape:
        if labels.numel() != logits.shape[0] or labels.is_floating_point():
            raise ValueError(
                f"labels must be integer class ids of shape ({logits.shape[0]},) or probabilities of shape "
                f"{tuple(logits.shape)}, not {labels.dtype} of shape {tuple(labels.shape)}"
            )
        return F.cross_entropy(logits, labels.long().flatten())
    labels = labels.float()[:, None] if labels.ndim == 1 else labels.float()
    if labels.shape != logits.shape:
        raise ValueError(f"{task.value} needs labels of shape {tuple(logits.shape)}, not {tuple(labels.shape)}")
    if task is Task.REGRESSION:
        return F.mse_loss(logits, labels)
    if task is Task.MULTI_LABEL:
        return F.binary_cross_entropy_with_logits(logits, labels)
    return F.cross_entropy(logits, labels)


def task_of_labels(labels: Tensor, outputs: int) -> Task:
    """Class ids and float rows that sum to one are single labels; other rows are several."""
    if outputs == 1:
        return Task.REGRESSION
    if labels.shape[1:] != (outputs,):
        return Task.SINGLE_LABEL
    if not labels.is_floating_point():
        return Task.MULTI_LABEL
    sums_to_one = ((labels.float().sum(-1) - 1).abs() < 0.02).all()
    if torch.compiler.is_compiling():  # A compiled graph cannot branch on values.
        torch._assert_async(sums_to_one, "these labels do not sum to 1; set config.problem_type")
        return Task.SINGLE_LABEL
    if sums_to_one:
        return Task.SINGLE_LABEL
    if labels.min() < 0 or labels.max() > 1:
        raise ValueError("labels outside 0-1 are not classes; set config.problem_type='regression'")
    return Task.MULTI_LABEL
