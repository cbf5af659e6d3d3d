"""Scale and shift a head's outputs so that they are the logits of true chances."""

import math

import torch
import torch.nn.functional as F
from scipy.optimize import minimize, minimize_scalar
from torch import Tensor

from ..architecture import Task

_LOG_TEMPERATURES, _COMMON_SHIFTS, _RARITY_SLOPES = (-3, 3), (-20, 20), (-3, 3)
_SHORT_OF_A_TIE = 0.95


def log_losses(logits: Tensor, rows: Tensor, task: Task) -> Tensor:
    """Per image."""
    if task is Task.MULTI_LABEL:
        return F.binary_cross_entropy_with_logits(logits, rows, reduction="none").mean(1)
    return -(logits.log_softmax(1) * rows).sum(1)


def fit_temperature(logits: Tensor, rows: Tensor, task: Task = Task.SINGLE_LABEL) -> float:
    """The divisor of the logits that minimises their log loss. It changes no answer."""
    if not len(logits):
        return 1.0
    logits, rows = logits.double(), _doubted(rows, len(rows), task)

    def loss(log_temperature: float) -> float:
        return float(log_losses(logits / math.exp(log_temperature), rows, task).mean())

    return math.exp(minimize_scalar(loss, bounds=_LOG_TEMPERATURES, method="bounded", options={"xatol": 1e-3}).x)


def calibrate(logits: Tensor, rows: Tensor, task: Task, counts: Tensor, weights: Tensor) -> tuple[float, Tensor]:
    """The divisor of the logits, and each class's shift after it, that minimise their weighted log loss.

    `counts` are the training images of each class. Ridge regression shrinks a rare class's outputs most, however its
    images are weighted. So the shifts follow rarity; with several labels an image, they also have a part in common.
    """
    rarity = -counts.double().clamp(min=1).log()
    rarity -= rarity.mean()
    directions = [(rarity, _RARITY_SLOPES)] if counts.min() < counts.max() else []
    if task is Task.MULTI_LABEL:
        directions.append((torch.ones_like(rarity), _COMMON_SHIFTS))
    if not directions or not len(logits):
        return fit_temperature(logits, rows, task), torch.zeros(len(counts))
    basis = torch.stack([direction for direction, _ in directions])
    shares = weights.double() / weights.sum()
    logits, rows = logits.double(), _doubted(rows, float(1 / shares.square().sum()), task)

    def loss(point: Tensor) -> float:
        return float(shares @ log_losses(logits / point[0].exp() + point[1:] @ basis, rows, task))

    bounds = [_LOG_TEMPERATURES, *(bounds for _, bounds in directions)]
    best = torch.tensor(minimize(lambda point: loss(torch.tensor(point)), [0.0] * len(bounds), bounds=bounds).x)
    return math.exp(best[0]), (best[1:] @ basis).float()


def headroom(logits: Tensor, rows: Tensor, classes: Tensor, task: Task) -> float:
    """How far the logits of the masked `classes` can rise, and take no right answer from an image of the others."""
    if task is Task.MULTI_LABEL:
        gaps = -logits[:, classes][rows[:, classes] < 0.5]
    else:
        best, answers = logits.max(1)
        gaps = (best - logits[:, classes].amax(1))[answers == rows.argmax(1)]
    return _SHORT_OF_A_TIE * float(gaps.min().clamp(min=0)) if len(gaps) else 0.0


def _doubted(rows: Tensor, images: float, task: Task) -> Tensor:
    """As in Platt scaling, n images can vouch for no more than (n + 1) / (n + 2).

    So a few images with no mistakes do not drive the temperature to zero.
    """
    choices = 2 if task is Task.MULTI_LABEL else rows.shape[1]
    doubt = min(1.0, 1 / (images + 2) / (1 - 1 / choices))
    return rows.double() * (1 - doubt) + doubt / choices
