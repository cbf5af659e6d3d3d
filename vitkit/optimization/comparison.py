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
# Times the budget. An estimate with a greater standard error fits only through a large gain, which is usually luck.
_MOST_ERROR = 2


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

    def judge(self, logits: Tensor, plain: Tensor | None = None, is_rounding: bool = False) -> dict[str, Any]:
        """In points of accuracy, or without labels in percent of the answers.

        `drop` is what these images show, with its 95% `interval`. `most_drop` is what the budget is held against.
        The `logits` may stop short. What they lose beyond the `plain` ones, of the same shape in fp32, then stands
        for all the images. Rounding knows nothing of the labels, and might as well have moved each logit the other
        way. Counting both ways takes most of the luck out of the estimate.
        """
        plain, count = self.logits if plain is None else plain, len(logits)
        first, weight = self[:count], len(self) / count
        losses = self.losses(plain)
        outcomes = [logits, 2 * plain[:count] - logits] if is_rounding else [logits]
        added = torch.stack([first.losses(each) for each in outcomes]).nan_to_num(1).mean(0) - losses[:count]
        losses += added.mean()
        losses[:count] += weight * (added - added.mean())
        unseen = self._unseen_changes(self.logits, plain) + weight**2 * first._unseen_changes(plain[:count], logits)
        expected = 100 * float(losses.mean())
        error = 100 * math.sqrt(float((losses - losses.mean()).square().sum()) + unseen) / len(self)
        result = first._count(logits)
        rest = self._count(plain)["drop"] - first._count(plain[:count])["drop"]
        drop, bound = result["drop"] + rest, expected + _STANDARD_ERRORS * error
        return result | {
            "finite": bool(logits.isfinite().all()),
            "drop": drop,
            "interval": [end + rest for end in result["interval"]],
            "expected_drop": expected,
            "standard_error": error,
            "most_drop": max(drop, bound),
        }

    def _count(self, logits: Tensor) -> dict[str, Any]:
        count, changed = len(self), int(self._changed(logits).sum())
        result = {"count": count, "changed": 100 * changed / count}
        if self.targets is None:
            return result | {"drop": result["changed"], "interval": [100 * x for x in wilson_interval(changed, count)]}
        was, now = is_right(self.logits, self.targets, self.task), is_right(logits, self.targets, self.task)
        lost, won = int((was & ~now).sum()), int((now & ~was).sum())
        # Agresti and Min's interval for paired proportions, which stays open when no answer has changed.
        centre = (lost - won) / (count + 2)
        half = 1.96 * math.sqrt(lost + won + 1 - (lost - won) ** 2 / (count + 2)) / (count + 2)
        return result | {
            "accuracy": int(now.sum()) / count,
            "drop": 100 * (lost - won) / count,
            "interval": [100 * (centre - half), 100 * (centre + half)],
        }

    def _unseen_changes(self, before: Tensor, after: Tensor) -> float:
        """The squared losses of images on the boundary, which these may lack. Slight moves would cost those little."""
        answers = decide(before, self.task) if self.targets is None else self.targets
        moves = _margins(after, answers, self.task) - _margins(before, answers, self.task)
        sizes = (moves / (2 * _SOFTNESS)).tanh().nan_to_num(1)
        # Without labels a change counts whole, so it is the chance of one that shrinks with the move.
        return _UNSEEN_CHANGES * float((sizes.abs() if self.targets is None else sizes.square()).mean())

    def _changed(self, logits: Tensor) -> Tensor:
        return (decide(logits, self.task) != decide(self.logits, self.task)).reshape(len(self), -1).any(1)


def effects_if_unseen(effects: Tensor, left_out: Tensor, fitted: Tensor) -> Tensor:
    """What a variant would do to the `left_out` logits, from its `effects` on the `fitted` ones.

    A head learns a hard image by its finest details, which any variant blurs first. A new image has no such help to
    lose, so that part of the logits is taken to shrink only as the rest do.
    """
    parts = torch.stack([left_out, fitted - left_out], dim=2)
    parts = parts - parts.mean(0)
    usual, by_heart = torch.linalg.pinv(parts.flatten(0, 1)) @ effects.flatten()
    return effects - (by_heart - usual).clamp(max=0) * parts[..., 1]


def without_count(loss: dict[str, Any]) -> dict[str, Any]:
    """With the estimate in place of the plain count, for answers that were worked out and never given."""
    drop, error = loss["expected_drop"], loss["standard_error"]
    interval = [drop - 1.96 * error, drop + 1.96 * error]
    return loss | {"drop": drop, "interval": interval, "most_drop": drop + _STANDARD_ERRORS * error}


def fits(loss: dict[str, Any], max_drop: float) -> bool:
    is_precise = loss["standard_error"] <= _MOST_ERROR * max_drop
    return bool(loss["finite"]) and is_precise and loss["most_drop"] <= max_drop


def is_clearly_out(loss: dict[str, Any], total: int, max_drop: float) -> bool:
    """Whether the bound would pass the budget even if the rest of the `total` images went a good deal better."""
    share, error = loss["count"] / total, loss["standard_error"]
    hopeful_drop = loss["expected_drop"] - error * math.sqrt(1 - share)
    return not loss["finite"] or hopeful_drop + _STANDARD_ERRORS * error * math.sqrt(share) > max_drop


def _margins(logits: Tensor, targets: Tensor, task: Task) -> Tensor:
    """How far each image's answer is on the right side."""
    if task is Task.MULTI_LABEL:
        return torch.where(targets > 0, logits, -logits).amin(1)
    best_other = logits.scatter(1, targets[:, None], -torch.inf).amax(1)
    return logits.gather(1, targets[:, None])[:, 0] - best_other
