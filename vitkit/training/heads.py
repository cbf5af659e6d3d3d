"""Fit a linear head on frozen features, and a temperature on held-out logits."""

import math
from collections.abc import Iterable

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import minimize_scalar
from torch import Tensor, nn

from ..task import Task
from .objective import class_weights, label_rows, training_loss
from .recipe import Recipe

_PENALTIES = 1.0, 0.1, 0.01, 0.001  # L2, against the loss summed over images whose features have unit length
_CHUNK = 8192


def fit_head(
    train: tuple[Tensor, np.ndarray],
    held_out: tuple[Tensor, np.ndarray],
    classes: int,
    task: Task = Task.SINGLE_LABEL,
    balance: bool = False,
) -> nn.Linear:
    """Logistic regression on (features, targets), with the penalty that does best on `held_out`."""
    features, targets = train[0], torch.from_numpy(train[1]).to(train[0].device)
    device = features.device
    centre, spread = features.mean(0), features.var(0, correction=0).sum().sqrt().clamp(min=1e-6)
    weights = class_weights(train[1], classes, task).to(device) if balance else None
    # Fitted at a scale where L-BFGS is well conditioned: each feature varies by about 1.
    gain, plain = math.sqrt(features.shape[1]), Recipe()
    weight = torch.zeros(classes, features.shape[1], device=device, requires_grad=True)
    bias = torch.zeros(classes, device=device, requires_grad=True)

    def losses(penalty: float) -> Iterable[Tensor]:
        yield penalty / 2 * (gain * weight).square().sum() / len(features)
        for x, y in zip(features.split(_CHUNK), targets.split(_CHUNK), strict=True):
            logits = F.linear((x - centre).mul_(gain / spread), weight, bias)
            loss = training_loss((logits, None), *label_rows(y, classes, task), None, plain, weights, task)
            yield loss * (classes if task is Task.MULTI_LABEL else 1) * len(x) / len(features)

    def fit(penalty: float) -> tuple[float, nn.Linear]:
        optimiser = torch.optim.LBFGS([weight, bias], max_iter=100, history_size=10, line_search_fn="strong_wolfe")

        def evaluate() -> float:
            optimiser.zero_grad()
            total = 0.0
            for loss in losses(penalty):
                loss.backward()
                total += loss.item()
            return total

        optimiser.step(evaluate)
        head = nn.Linear(features.shape[1], classes, device="meta")
        scaled = (weight * gain / spread).detach()
        head.load_state_dict({"weight": scaled.cpu(), "bias": (bias.detach() - scaled @ centre).cpu()}, assign=True)
        return fit_temperature(head(held_out[0]).detach(), held_out[1], task)[1], head

    with torch.enable_grad():
        return min(map(fit, _PENALTIES), key=lambda fitted: fitted[0])[1]


def fit_temperature(logits: Tensor, targets: np.ndarray, task: Task = Task.SINGLE_LABEL) -> tuple[float, float]:
    """The divisor of the logits that minimises their log loss, and that loss.

    As in Platt scaling, n images can vouch for no more than (n + 1) / (n + 2), so a small validation set with no
    mistakes does not drive the temperature to zero.
    """
    rows, known = label_rows(torch.from_numpy(targets), logits.shape[1], task)
    choices = 2 if task is Task.MULTI_LABEL else logits.shape[1]
    doubt = Recipe(label_smoothing=min(1.0, 1 / (len(logits) + 2) / (1 - 1 / choices)))

    def loss(log_temperature: float) -> float:
        scaled = logits.float() / math.exp(log_temperature)
        return training_loss((scaled, None), rows, known, None, doubt, task=task).item()

    best = minimize_scalar(loss, bounds=(-3, 3), method="bounded", options={"xatol": 1e-3})
    return math.exp(best.x), float(best.fun)
