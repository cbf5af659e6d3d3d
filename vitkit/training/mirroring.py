"""Whether a mirrored image keeps its label, as far as the training images show.

A head that sees each image together with its mirror image cannot tell "left" from "right", or "b" from "d". So
mirroring is harmless if such a head tells every pair of classes apart, and about as well as an ordinary head does.
"""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data.splits import LabelledData, Split, has_label
from ..features.encoder import Encoder
from ..heads.features import join_each, unit_gain
from ..heads.ridge import Problem, solve
from ..heads.tasks import Classification
from ..inference.engines import EngineOutputs
from ..inference.engines.function import FunctionEngine
from ..inference.streaming import outputs_for
from ..modeling import ViTForImageClassification

_MOST_IMAGES = 2000
_ABOVE_CHANCE, _CLEARLY_WORSE = 2.5, 2.0  # standard errors
_SLIGHT_LOSS = 0.05
logger = logging.getLogger("vitkit")

BothViews = Callable[[Split], tuple[np.ndarray, np.ndarray]]  # (images, parts, width) as they are, and mirrored


def is_harmless(train: Split, targets: Any, classes: list[str], task: Classification | None, encode: BothViews) -> bool:
    """Says what it finds. Regression has no `task`."""
    doubt = _doubt(train, targets, classes, task, encode)
    logger.info(f"not mirroring the images, since {doubt}" if doubt else "mirroring the images, which is harmless here")
    return doubt is None


def by_model(model: ViTForImageClassification, device: torch.device) -> BothViews:
    def both_views(pixels: Tensor) -> EngineOutputs:
        views = (model.outputs(each, with_summaries=True) for each in (pixels, pixels.flip(3)))
        parts = torch.stack([_parts(view.pooled, view.summaries) for view in views], dim=1)
        return EngineOutputs.of_tensors(logits=parts)

    def encode(split: Split) -> tuple[np.ndarray, np.ndarray]:
        engine = FunctionEngine(both_views, model.to(device).eval().image_processor, device)
        views, _ = outputs_for(split, engine, model.image_processor, "trying mirror images")
        return views[:, 0], views[:, 1]

    return encode


def is_harmless_to(data: LabelledData, encoder: Encoder) -> bool:
    """For its training images, by their stored features."""
    train, classes, task = data.splits["train"], data.classes, data.classification

    def view_of(split: Split, view: str) -> np.ndarray:
        batches = (map(torch.from_numpy, (each.pooled, each.summaries)) for each in encoder.batches(split, view))
        return join_each(((_parts(*batch).numpy(),) for batch in batches), len(split))[0]

    def encode(split: Split) -> tuple[np.ndarray, np.ndarray]:
        return view_of(split, "whole"), view_of(split, "mirrored")

    return is_harmless(train, train.targets(classes, task), classes, task, encode)


def _parts(pooled: Tensor, summaries: Any) -> Tensor:
    """The pooled vector, and each kind of summary averaged over the blocks."""
    return torch.cat([pooled.unflatten(-1, (-1, summaries.shape[-1])), summaries.mean(-3)], dim=-2)


def _doubt(
    train: Split, targets: Any, classes: list[str], task: Classification | None, encode: BothViews
) -> str | None:
    if task is None or targets.dtype.kind == "f":
        return "the labels are not classes"
    order = train.even_order(seed=0)
    chosen = np.sort(order[has_label(targets)[order]][:_MOST_IMAGES])
    if len(chosen) < 2 * len(classes):
        return "there are too few to show that it is harmless"
    split = train.select(chosen)
    groups = np.arange(len(split)) if split.groups is None else np.asarray(split.groups)
    problem = Problem(task, task.label_rows(targets[chosen], len(classes)), groups, np.arange(len(split)), balance=True)
    present = problem.truth.any(0)
    truth = problem.truth[:, present]
    errors = _standard_errors(truth)
    if len(np.unique(groups)) < 2 or 0.5 + _ABOVE_CHANCE * errors.max() > 1:
        return "there are too few to show that it is harmless"

    whole, mirrored = encode(split)
    ordinary, symmetric = (
        _pair_accuracies(_left_out(features, problem)[:, present], truth) for features in (whole, whole + mirrored)
    )
    least = np.maximum(0.5 + _ABOVE_CHANCE * errors, ordinary - (_CLEARLY_WORSE * errors).clip(_SLIGHT_LOSS))
    shortfall = least - symmetric
    np.fill_diagonal(shortfall, 0)
    if shortfall.max() <= 0:
        return None
    first, second = np.array(classes)[present][list(divmod(shortfall.argmax(), len(shortfall)))]
    return f"it might confuse {first} with {second}"


def _left_out(features: np.ndarray, problem: Problem) -> np.ndarray:
    """From the pooled vector alone, or with the summaries, whichever does better."""
    scaled = features * unit_gain(features)
    choices = (parts.reshape(len(parts), -1) / parts.shape[1] ** 0.5 for parts in (scaled[:, :1], scaled))
    return min((solve(vectors, problem).out_of_fold for vectors in choices), key=lambda each: each.loss).logits


def _only_first(truth: np.ndarray) -> np.ndarray:
    """(classes, classes): how many images have the first label and not the second."""
    return truth.T @ (1 - truth)


def _standard_errors(truth: np.ndarray) -> np.ndarray:
    """Of each pair's accuracy, were it all chance."""
    counts = _only_first(truth)
    with np.errstate(divide="ignore"):
        errors = np.sqrt(1 / counts + 1 / counts.T) / 4
    np.fill_diagonal(errors, 0)
    return errors


def _pair_accuracies(logits: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """(classes, classes): balanced accuracy in choosing between the two, on the images that have just one of them."""
    wins = []
    for label, has_it in enumerate(truth.T > 0):
        is_ahead = logits[has_it, label, None] > logits[has_it]
        wins.append((is_ahead * (1 - truth[has_it])).sum(0))
    recalls = np.stack(wins) / _only_first(truth).clip(1)
    return (recalls + recalls.T) / 2
