"""Scale and shift a head's outputs so that they are the logits of true chances."""

import math

import numpy as np
from scipy.optimize import minimize, minimize_scalar

from .tasks import Classification

_LOG_TEMPERATURES, _COMMON_SHIFTS, _RARITY_SLOPES = (-3, 3), (-20, 20), (-3, 3)
_SHORT_OF_A_TIE = 0.95


def fit_temperature(logits: np.ndarray, labels: np.ndarray, task: Classification) -> float:
    """The divisor of the logits that minimises their log loss. It changes no answer."""
    if not len(logits):
        return 1.0
    logits, labels = logits.astype(float), _smoothed(labels, len(labels), task)

    def loss(log_temperature: float) -> float:
        return task.log_losses(logits / math.exp(log_temperature), labels).mean()

    return math.exp(minimize_scalar(loss, bounds=_LOG_TEMPERATURES, method="bounded", options={"xatol": 1e-3}).x)


def fit_temperature_and_shifts(
    logits: np.ndarray, labels: np.ndarray, task: Classification, counts: np.ndarray, weights: np.ndarray
) -> tuple[float, np.ndarray]:
    """The divisor of the logits, and each class's shift after it, that minimise their weighted log loss.

    `counts` are the training images of each class. Ridge regression shrinks a rare class's outputs most, however its
    images are weighted. So the shifts follow rarity; with several labels an image, they also have a part in common.
    """
    rarity = -np.log(counts.clip(1), dtype=float)
    rarity -= rarity.mean()
    directions = [(rarity, _RARITY_SLOPES)] if counts.min() < counts.max() else []
    if task.is_multi_label:
        directions.append((np.ones_like(rarity), _COMMON_SHIFTS))
    if not directions or not len(logits):
        return fit_temperature(logits, labels, task), np.zeros(len(counts), np.float32)
    basis = np.stack([direction for direction, _ in directions])
    shares = weights.astype(float) / weights.sum()
    logits, labels = logits.astype(float), _smoothed(labels, 1 / (shares @ shares), task)

    def loss_and_slopes(point: np.ndarray) -> tuple[float, np.ndarray]:
        scaled = logits / math.exp(point[0])
        shifted = scaled + point[1:] @ basis
        slopes = shares[:, None] * task.log_loss_slopes(shifted, labels)
        return shares @ task.log_losses(shifted, labels), np.append(-(slopes * scaled).sum(), basis @ slopes.sum(0))

    bounds = [_LOG_TEMPERATURES, *(bounds for _, bounds in directions)]
    # L-BFGS-B calls SciPy's own BLAS, whose threads then wait for numpy's.
    best = minimize(loss_and_slopes, np.zeros(len(bounds)), method="SLSQP", jac=True, bounds=bounds, tol=1e-8).x
    return math.exp(best[0]), (best[1:] @ basis).astype(np.float32)


def headroom(logits: np.ndarray, labels: np.ndarray, classes: np.ndarray, task: Classification) -> float:
    """How far the logits of the masked `classes` can rise, and take no right answer from an image of the others."""
    if task.is_multi_label:
        gaps = -logits[:, classes][labels[:, classes] < 0.5]
    else:
        gaps = (logits.max(1) - logits[:, classes].max(1))[task.is_right(logits, labels)]
    return _SHORT_OF_A_TIE * max(float(gaps.min()), 0.0) if len(gaps) else 0.0


def _smoothed(labels: np.ndarray, images: float, task: Classification) -> np.ndarray:
    """As in Platt scaling, n images can vouch for no more than (n + 1) / (n + 2).

    So a few images with no mistakes do not drive the temperature to zero.
    """
    choices = task.choices(labels.shape[1])
    doubt = min(1.0, 1 / (images + 2) / (1 - 1 / choices))
    return labels.astype(float) * (1 - doubt) + doubt / choices
