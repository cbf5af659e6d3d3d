"""How much accuracy a variant loses against the exact model, and how much it may lose on new images."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..architecture import Task
from ..evaluation.metrics import wilson_interval
from ..inference.decisions import decide, is_right

_SOFTNESS = 0.5  # in logits: an answer this near to changing counts as partly changed
_STANDARD_ERRORS = 1.5  # A one-sided 93%, since the search has more than one try at 90%.
_UNSEEN_CHANGES = 0.5  # Where no answer has changed yet, some still may.


@dataclass(frozen=True)
class Reference:
    """The exact model's answers to images that it has not learnt from."""

    logits: Tensor
    targets: Tensor | None
    task: Task

    def __len__(self) -> int:
        return len(self.logits)

    def __getitem__(self, rows: Any) -> "Reference":
        return Reference(self.logits[rows], None if self.targets is None else self.targets[rows], self.task)

    def losses(self, logits: Tensor) -> Tensor:
        """Per image, from -1 to 1. Without labels, 1 for an answer that changed.

        With labels, right and wrong shade into each other around the boundary. A few answers that flip by luck then
        matter less, and the many that come close to flipping count too, so the mean varies far less between samples.
        """
        if self.targets is None:
            return self._changed(logits).double()
        was, now = ((_margins(each, self.targets, self.task) / _SOFTNESS).sigmoid() for each in (self.logits, logits))
        return (was - now).double()

    def judge(self, logits: Tensor) -> dict[str, Any]:
        """In points of accuracy, or without labels in percent of the answers.

        `drop` is what these images show, with its 95% `interval`. `most_drop` is what the budget is held against.
        """
        count, changed, losses = len(self), int(self._changed(logits).sum()), self.losses(logits).nan_to_num(1)
        result = {
            "count": count,
            "changed": 100 * changed / count,
            "finite": bool(logits.isfinite().all()),
            "expected_drop": 100 * float(losses.mean()),
            "most_drop": most_drop(losses),
        }
        if self.targets is None:
            return result | {"drop": result["changed"], "interval": [100 * x for x in wilson_interval(changed, count)]}
        was, now = is_right(self.logits, self.targets, self.task), is_right(logits, self.targets, self.task)
        lost, won = int((was & ~now).sum()), int((now & ~was).sum())
        drop = 100 * (lost - won) / count
        # Agresti and Min's interval for paired proportions, which stays open when no answer has changed.
        centre = (lost - won) / (count + 2)
        half = 1.96 * math.sqrt(lost + won + 1 - (lost - won) ** 2 / (count + 2)) / (count + 2)
        return result | {
            "accuracy": int(now.sum()) / count,
            "drop": drop,
            "most_drop": max(drop, result["most_drop"]),
            "interval": [100 * (centre - half), 100 * (centre + half)],
        }

    def _changed(self, logits: Tensor) -> Tensor:
        return (decide(logits, self.task) != decide(self.logits, self.task)).reshape(len(self), -1).any(1)


def fits(loss: dict[str, Any], max_drop: float) -> bool:
    return bool(loss["finite"]) and loss["most_drop"] <= max_drop


def most_drop(losses: Tensor) -> float:
    """An upper confidence bound on the mean, in points."""
    return 100 * (float(losses.mean()) + _STANDARD_ERRORS * _standard_error(losses))


def is_clearly_out(losses: Tensor, total: int, max_drop: float) -> bool:
    """Whether the bound would pass the budget even if the rest of the `total` images went a good deal better."""
    error = _standard_error(losses)
    hopeful_mean = float(losses.mean()) - error * math.sqrt(1 - len(losses) / total)
    final_error = float(losses.std(correction=0)) / math.sqrt(total)
    return not 100 * (hopeful_mean + _STANDARD_ERRORS * final_error) <= max_drop


def _standard_error(losses: Tensor) -> float:
    return math.sqrt(float((losses - losses.mean()).square().sum()) + _UNSEEN_CHANGES) / len(losses)


def _margins(logits: Tensor, targets: Tensor, task: Task) -> Tensor:
    """How far each image's answer is on the right side."""
    if task is Task.MULTI_LABEL:
        return torch.where(targets > 0, logits, -logits).amin(1)
    best_other = logits.scatter(1, targets[:, None], -torch.inf).amax(1)
    return logits.gather(1, targets[:, None])[:, 0] - best_other
