"""Judge every label by a head that never saw that image, nor its near-duplicates."""

from collections import Counter
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..architecture import Task
from ..features.ridge import Problem, solve
from ..training.doubts import chance_wrong

_ROUNDS, _LEAST_TRUST = 3, 0.05
_LEAST_CONFUSED_SHARE, _FEWEST_CONFUSED = 0.2, 3


class Verdicts(NamedTuple):
    logits: Tensor  # (images, classes)
    chance_wrong: Tensor  # (images,)


def judge_labels(features: Tensor, problem: Problem) -> Verdicts:
    """Wrong labels also mislead the head about other images, so each round gives the doubtful ones less weight."""
    can_tell = problem.informative
    doubt = torch.zeros(len(features))
    for _ in range(_ROUNDS):
        logits = solve(features, replace(problem, trust=(1 - doubt).clamp(min=_LEAST_TRUST))).logits
        if can_tell.any():
            doubt[can_tell] = chance_wrong(logits[can_tell], problem.truth[can_tell], problem.task).float()
    # The only image of a class has nothing to be compared with, so its label stands.
    return Verdicts(torch.where(can_tell[:, None], logits, problem.truth), doubt)


def suggestions(logits: Tensor, classes: list[str], task: Task) -> list[tuple[str, ...]]:
    if task is Task.MULTI_LABEL:
        return [tuple(classes[i] for i in np.flatnonzero(row > 0)) for row in logits.numpy()]
    return [(classes[i],) for i in logits.argmax(1).tolist()]


def confused_classes(labels: list[tuple[str, ...]], suggested: list[tuple[str, ...]]) -> list[dict[str, Any]]:
    """Pairs whose images are often taken for each other. At a share of one half, nothing tells them apart."""
    sizes = Counter(name for names in labels for name in names)
    mistakes = Counter[tuple[str, ...]]()
    for true, said in zip(map(set, labels), map(set, suggested), strict=True):
        mistakes.update(tuple(sorted((missed, added))) for missed in true - said for added in said - true)
    shares = {pair: count / sum(sizes[name] for name in pair) for pair, count in mistakes.items()}
    return [
        {"classes": list(pair), "share": shares[pair], "count": mistakes[pair]}
        for pair in sorted(shares, key=lambda pair: (-shares[pair], pair))
        if shares[pair] >= _LEAST_CONFUSED_SHARE and mistakes[pair] >= _FEWEST_CONFUSED
    ]
