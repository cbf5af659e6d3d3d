"""From logits to answers, and whether those are right."""

from typing import Any

import torch
from torch import Tensor

from ..architecture import Task
from ..data.splits import dense


def decide(logits: Tensor, task: Task) -> Tensor:
    return logits > 0 if task is Task.MULTI_LABEL else logits.argmax(1)


def is_right(logits: Tensor, targets: Any, task: Task) -> Tensor:
    """Per image; with several labels, every one must be right."""
    return (decide(logits, task) == as_tensor(targets)).reshape(len(logits), -1).all(1)


def as_tensor(targets: Any) -> Tensor:
    return targets if isinstance(targets, Tensor) else torch.from_numpy(dense(targets))
