"""Whether a mirrored image keeps its label, as far as the training images show.

A head that sees each image together with its mirror image cannot tell "left" from "right", or "b" from "d". So
mirroring is harmless if such a head tells every pair of classes apart, and about as well as an ordinary head does.
"""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..architecture import Task
from ..data.splits import Split, has_label
from ..features.reader import FeatureReader
from ..features.ridge import Problem, solve, unit_gain
from ..inference.engines import EngineOutputs
from ..inference.engines.function import FunctionEngine
from ..inference.streaming import outputs_for, stack_each
from ..modeling import ViTForImageClassification

_MOST_IMAGES = 2000
_ABOVE_CHANCE, _CLEARLY_WORSE = 2.5, 2.0  # standard errors
_SLIGHT_LOSS = 0.05
logger = logging.getLogger("vitkit")

Encoder = Callable[[Split], tuple[Tensor, Tensor]]  # (images, parts, width) as they are, and mirrored


def is_harmless(train: Split, targets: Any, classes: list[str], task: Task, encode: Encoder) -> bool:
    """Says what it finds."""
    doubt = _doubt(train, targets, classes, task, encode)
    logger.info(f"not mirroring the images, since {doubt}" if doubt else "mirroring the images, which is harmless here")
    return doubt is None


def by_model(model: ViTForImageClassification, device: torch.device) -> Encoder:
    def both_views(pixels: Tensor) -> EngineOutputs:
        views = (model.outputs(each, with_summaries=True) for each in (pixels, pixels.flip(3)))
        parts = [_parts(view.pooled, view.summaries) for view in views]
        return EngineOutputs(summaries=torch.stack(parts, dim=1))

    def encode(split: Split) -> tuple[Tensor, Tensor]:
        model.to(device).eval()
        engine = FunctionEngine(both_views, model.image_processor, device)
        views = outputs_for(split, engine, model.image_processor, "trying mirror images").summaries
        return views[:, 0], views[:, 1]

    return encode


def by_reader(reader: FeatureReader) -> Encoder:
    """Through the feature cache."""

    def view_of(split: Split, view: str) -> Tensor:
        rows = ([_parts(each.pooled, each.summaries)] for each in reader.features(split, view))
        return stack_each(rows, len(split))[0]

    return lambda split: (view_of(split, "whole"), view_of(split, "mirrored"))


def _parts(pooled: Tensor, summaries: Any) -> Tensor:
    """The pooled vector, and each kind of summary averaged over the blocks."""
    return torch.cat([pooled.unflatten(-1, (-1, summaries.shape[-1])), summaries.mean(-3)], dim=-2)


def _doubt(train: Split, targets: Any, classes: list[str], task: Task, encode: Encoder) -> str | None:
    if task is Task.REGRESSION or targets.dtype.kind == "f":
        return "the labels are not classes"
    order = train.even_order(seed=0)
    chosen = np.sort(order[has_label(targets)[order]][:_MOST_IMAGES])
    if len(chosen) < 2 * len(classes):
        return "there are too few to show that it is harmless"
    split = train.select(chosen)
    groups = np.arange(len(split)) if split.groups is None else np.asarray(split.groups)
    problem = Problem.of(targets[chosen], len(classes), task)
    problem = replace(problem, groups=groups, scored=np.arange(len(split)), balance=True)
    present = problem.truth.any(0)
    truth = problem.truth[:, present]
    errors = _standard_errors(truth)
    if len(np.unique(groups)) < 2 or 0.5 + _ABOVE_CHANCE * errors.max() > 1:
        return "there are too few to show that it is harmless"

    whole, mirrored = encode(split)
    ordinary, symmetric = (
        _pair_accuracies(_left_out(features, problem)[:, present], truth) for features in (whole, whole + mirrored)
    )
    least = torch.maximum(0.5 + _ABOVE_CHANCE * errors, ordinary - (_CLEARLY_WORSE * errors).clamp(min=_SLIGHT_LOSS))
    shortfall = (least - symmetric).fill_diagonal_(0)
    if shortfall.max() <= 0:
        return None
    first, second = np.array(classes)[present.numpy()][list(divmod(int(shortfall.argmax()), len(shortfall)))]
    return f"it might confuse {first} with {second}"


def _left_out(features: Tensor, problem: Problem) -> Tensor:
    """From the pooled vector alone, or with the summaries, whichever does better."""
    scaled = features * unit_gain(features)
    solutions = (solve(parts.flatten(1) / parts.shape[1] ** 0.5, problem) for parts in (scaled[:, :1], scaled))
    return min(solutions, key=lambda solution: float(solution.losses.sum())).logits


def _only_first(truth: Tensor) -> Tensor:
    """(classes, classes): how many images have the first label and not the second."""
    return truth.T @ (1 - truth)


def _standard_errors(truth: Tensor) -> Tensor:
    """Of each pair's accuracy, were it all chance."""
    counts = _only_first(truth)
    return ((1 / counts + 1 / counts.T).sqrt() / 4).fill_diagonal_(0)


def _pair_accuracies(logits: Tensor, truth: Tensor) -> Tensor:
    """(classes, classes): balanced accuracy in choosing between the two, on the images that have just one of them."""
    wins = []
    for label, has_it in enumerate(truth.T.bool()):
        is_ahead = logits[has_it, label, None] > logits[has_it]
        wins.append((is_ahead * (1 - truth[has_it])).sum(0))
    recalls = torch.stack(wins) / _only_first(truth).clamp(min=1)
    return (recalls + recalls.T) / 2
