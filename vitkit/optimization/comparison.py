"""Compare a faster variant with the exact model, in speed and in answers, each with its uncertainty."""

import math
import statistics
import time
from typing import Any

import torch
from torch import Tensor

from ..evaluation.metrics import decide, is_right, wilson_interval
from ..inference.engines import Engine
from ..task import Task

_ROUNDS, _LEAST_SECONDS = 7, 0.1


def run(engine: Engine, pixels: Tensor) -> Tensor:
    return torch.cat([engine(batch) for batch in pixels.split(engine.batch_size)])


def _rate(engine: Engine, pixels: Tensor) -> float:
    batch = pixels[torch.arange(engine.batch_size) % len(pixels)]
    start, count = time.perf_counter(), 0
    while True:
        count += len(engine(batch))
        seconds = time.perf_counter() - start
        if seconds >= _LEAST_SECONDS:
            return count / seconds


def race(engine: Engine, exact: Engine, pixels: Tensor) -> dict[str, Any]:
    """Time the two in turns, so that a change in the machine's load falls on both."""
    _rate(engine, pixels)
    rates = [(_rate(engine, pixels), _rate(exact, pixels)) for _ in range(_ROUNDS)]
    own, exact_rates = (sorted(each) for each in zip(*rates, strict=True))
    ratios = sorted(rate / base for rate, base in rates)
    return {
        "images_per_second": statistics.median(own),
        "speed_range": (min(own), max(own)),
        # Other work only ever slows a round down, and not both alike, so the second-best rounds are compared.
        "speedup": own[-2] / exact_rates[-2] if engine is not exact else 1.0,
        "faster": engine is not exact and ratios[1] > 1.03,  # in all rounds but one, and by more than noise
    }


def loss_against(logits: Tensor, exact: Tensor, targets: Tensor | None, task: Task) -> dict[str, Any]:
    """The points of accuracy lost, or without `targets` the percentage of answers changed, with a 95% interval.

    `expected_drop` judges each changed answer by the exact model's own probabilities. It varies far less between
    samples than the count of mistakes does, and so exposes a variant that was merely lucky.
    """
    count = len(exact)
    theirs, ours = decide(exact, task), decide(logits, task)
    changed = int((ours != theirs).reshape(count, -1).any(1).sum())
    result: dict[str, Any] = {"changed": 100 * changed / count, "finite": bool(logits.isfinite().all())}
    if targets is None:
        interval = [100 * edge for edge in wilson_interval(changed, count)]
        return result | {"drop": result["changed"], "expected_drop": result["changed"], "interval": interval}

    def belief(answers: Tensor) -> Tensor:
        if task is Task.MULTI_LABEL:
            return torch.where(answers, exact, -exact).sigmoid().prod(1)
        return exact.softmax(1).gather(1, answers[:, None])[:, 0]

    was, now = is_right(exact, targets, task), is_right(logits, targets, task)
    lost, won = int((was & ~now).sum()), int((now & ~was).sum())
    # Agresti and Min's interval for paired proportions, which stays open when no answer has changed.
    centre = (lost - won) / (count + 2)
    half = 1.96 * math.sqrt(lost + won + 1 - (lost - won) ** 2 / (count + 2)) / (count + 2)
    return result | {
        "accuracy": int(now.sum()) / count,
        "drop": 100 * (lost - won) / count,
        "expected_drop": 100 * float((belief(theirs) - belief(ours)).mean()),
        "interval": [100 * (centre - half), 100 * (centre + half)],
    }
