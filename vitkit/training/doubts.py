"""How likely each label is to be wrong, given what a model that never saw that image makes of it."""

import torch
from torch import Tensor

from ..architecture import Task

DOUBTFUL = 0.5
_SCALES = torch.linspace(-1, 2, 16).exp().tolist()
_WRONG_SHARES = 0.02, 0.03, 0.05, 0.07, 0.1, 0.14, 0.2, 0.28, 0.4
_LEAST_CHANCE = 1e-12


def chance_wrong(logits: Tensor, rows: Tensor, task: Task) -> Tensor:
    """Per image. `logits` are left-out ones, and `rows` its labels, one-hot or multi-hot.

    A label is taken to be right, but for some share that is drawn at random, a common class more often than a rare one.
    That share is not known, and nor is the logits' true scale, since wrong labels make calibration too timid. So Bayes'
    rule is applied for many values of both, each weighted by how well it explains the labels.
    """
    is_multi_label, classes = task is Task.MULTI_LABEL, rows.shape[1]
    drawn = (rows @ rows.mean(0)).double()[:, None]  # the chance that a random label is this image's
    chances, log_likelihoods = [], []
    for scale in _SCALES:
        scaled = scale * logits.double()
        if is_multi_label:
            belief = torch.where(rows > 0, scaled, -scaled).sigmoid()  # (images, classes)
        else:
            belief = (scaled.softmax(1) * rows).sum(1, keepdim=True)  # (images, 1)
        for share in _WRONG_SHARES:
            if is_multi_label:
                strays = torch.tensor(share / classes)
                stays = 1 - strays
            else:
                redrawn = share * classes / (classes - 1)  # A redrawn label may be the true one.
                stays, strays = 1 - redrawn * (1 - drawn), redrawn * drawn
            wrong = (1 - belief) * strays
            either = (belief * stays + wrong).clamp(min=_LEAST_CHANCE)
            chances.append((wrong / either).amax(1))
            log_likelihoods.append(either.log().sum())
    return torch.stack(log_likelihoods).softmax(0) @ torch.stack(chances)
