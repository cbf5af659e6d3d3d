"""The loss that a classifier's labels call for."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .configuration import ViTConfig


def task_loss(logits: Tensor, labels: Tensor, config: ViTConfig) -> Tensor:
    """The mean loss for class ids, soft labels, multi-hot rows or regression targets."""
    logits, labels = logits.float(), labels.to(logits.device)
    problem = config.problem_type or _infer_problem(logits, labels, config)
    if problem == "single_label_classification" and labels.shape != logits.shape:
        if labels.numel() != logits.shape[0] or labels.is_floating_point():
            raise ValueError(
                f"labels must be integer class ids of shape ({logits.shape[0]},) or probabilities of shape "
                f"{tuple(logits.shape)}, not {labels.dtype} of shape {tuple(labels.shape)}"
            )
        return F.cross_entropy(logits, labels.long().flatten())
    labels = labels.float()[:, None] if labels.ndim == 1 else labels.float()
    if labels.shape != logits.shape:
        raise ValueError(f"{problem} needs labels of shape {tuple(logits.shape)}, not {tuple(labels.shape)}")
    if problem == "regression":
        return F.mse_loss(logits, labels)
    if problem == "multi_label_classification":
        return F.binary_cross_entropy_with_logits(logits, labels)
    return F.cross_entropy(logits, labels)


def _infer_problem(logits: Tensor, labels: Tensor, config: ViTConfig) -> str:
    """Rows that sum to one are soft labels and leave the config alone; other tasks are noted in it, for pipelines."""
    if logits.shape[1] == 1:
        config.problem_type = "regression"
    elif labels.shape == logits.shape:
        soft = ((labels.float().sum(-1) - 1).abs() < 0.02).all()
        if not labels.is_floating_point():
            config.problem_type = "multi_label_classification"
        elif torch.compiler.is_compiling():  # A compiled graph cannot branch on values.
            torch._assert_async(soft, "these labels do not sum to 1; set config.problem_type")
        elif not soft:
            if labels.min() < 0 or labels.max() > 1:
                raise ValueError("labels outside 0-1 are not classes; set config.problem_type='regression'")
            config.problem_type = "multi_label_classification"
    return config.problem_type or "single_label_classification"
