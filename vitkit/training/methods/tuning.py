"""What the methods that change the backbone share: the images held out, the head to start from, and calibration."""

import logging
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...data.holdout import hold_out
from ...data.splits import Split, dense
from ...features.probing import ProbeData, fit_starting_head
from ...features.reader import FeatureReader
from ...features.ridge import calibrate
from ...inference.engines.layers import light_copy
from ...inference.engines.pytorch import TorchEngine
from ...inference.streaming import outputs_for
from ...modeling import ViTForImageClassification
from ..objective import label_rows
from .base import Fitted, Job, Predictions

_MOST_STARTING_IMAGES, _MOST_EXAMPLES = 4000, 2000
logger = logging.getLogger("vitkit")


def train_and_validation(job: Job) -> tuple[Split, Split]:
    splits = job.data.splits
    if "validation" in splits:
        return splits["train"], splits["validation"]
    assert splits["train"].groups is not None
    train, validation = hold_out(splits["train"], splits["train"].groups, job.settings.seed)
    logger.info(f"holding out {len(validation)} of the images, class by class")
    return train, validation


def start_from_fitted_head(job: Job, train: Split) -> None:
    model = job.model
    if model.was_given_new_head and model.config.head_hidden_size is None:
        data = ProbeData(
            train.even_sample(_MOST_STARTING_IMAGES, job.settings.seed), balance=job.recipe.balance_classes
        )
        fit_starting_head(FeatureReader(model.eval(), job.device), data)


def calibrated(
    job: Job, model: ViTForImageClassification, validation: Split, logits: Tensor
) -> tuple[Predictions, float]:
    """Calibrate the model on its logits for the validation images. Also returns the temperature."""
    classes, task = job.data.classes, job.data.task
    rows, _ = label_rows(torch.from_numpy(dense(validation.targets(classes, task))), len(classes), task)
    temperature, _ = calibrate(logits, rows, task, may_shift=False)
    divide_logits(model, temperature)
    how = "validation" if "validation" in job.data.splits else "held out"
    return Predictions(how, validation, logits / temperature), temperature


def with_examples(job: Job, fitted: Fitted) -> Fitted:
    """With what the tuned model makes of some training images, and of some that it has not seen."""
    assert fitted.trained_on is not None
    assert fitted.scored is not None
    engine = TorchEngine(light_copy(fitted.model), job.device)
    seen, unseen = fitted.trained_on.even_sample(_MOST_EXAMPLES, 0), fitted.scored.split.sample(_MOST_EXAMPLES // 5)
    pooled = [outputs_for(split, engine, fitted.model.image_processor, "encoding").pooled for split in (seen, unseen)]
    return replace(fitted, scored=replace(fitted.scored, pooled=pooled[1]), examples=(seen, pooled[0]))


@torch.no_grad()
def divide_logits(model: ViTForImageClassification, temperature: float, shift: float = 0.0) -> None:
    """In the heads' weights, so that every loader and export gets calibrated scores."""
    for head in filter(None, [*model.heads, model.summary_classifier]):
        last: Any = getattr(head, "out", head)
        last.weight.div_(temperature)
        last.bias.div_(temperature).add_(shift)
