"""Our scores as a module of the `evaluate` library, which is slow to import."""

from typing import Any

import evaluate
import numpy as np
import torch
import torch.nn.functional as F
from datasets import Features, List, Value
from torch import Tensor

from ..architecture import Task
from .metrics import Scorecard

_FROM_ANSWERS = "accuracy", "balanced_accuracy", "f1"
_FROM_SCORES = "top5_accuracy", "calibration_error"
_INPUTS = """
predictions: for each image a class id, or a row of logits or of probabilities.
references: for each image a class id, or with several labels an image, a row of 0 and 1.
"""


class Vitkit(evaluate.Metric):
    """Accuracy, balanced accuracy and macro F1; from scores, also top-5 accuracy and the calibration error."""

    def _info(self) -> evaluate.MetricInfo:
        number, row = Value("int64"), List(Value("float64"))
        forms = (number, number), (row, number), (row, row)
        features = [Features(predictions=predicted, references=true) for predicted, true in forms]
        return evaluate.MetricInfo(str(self.__doc__), citation="", features=features, inputs_description=_INPUTS)

    def _compute(self, predictions: list[Any], references: list[Any]) -> dict[str, float]:
        predicted, targets = torch.from_numpy(np.array(predictions)), torch.from_numpy(np.array(references))
        if targets.min() < 0:
            raise ValueError("some references are negative, so those images have no label; leave them out")
        task = Task.MULTI_LABEL if targets.ndim == 2 else Task.SINGLE_LABEL
        if predicted.ndim == 1:
            ids = torch.stack([predicted, targets]).unique(return_inverse=True)[1]
            logits, targets = F.one_hot(ids[0], int(ids.max()) + 1).float(), ids[1]
            names: tuple[str, ...] = _FROM_ANSWERS
        else:
            _require_a_score_per_class(predicted, targets)
            logits, names = _as_logits(predicted, task), _FROM_ANSWERS + _FROM_SCORES
        scorecard = Scorecard([str(i) for i in range(logits.shape[1])], task)
        scorecard.add(logits, targets)
        return {name: value for name, value in scorecard.summary().items() if name in names}


def _require_a_score_per_class(scores: Tensor, targets: Tensor) -> None:
    fits = targets.shape == scores.shape if targets.ndim == 2 else targets.max() < scores.shape[1]
    if not fits:
        raise ValueError(f"the references do not fit the {scores.shape[1]} classes of the predictions; check both")


def _as_logits(scores: Tensor, task: Task) -> Tensor:
    if scores.min() < 0 or scores.max() > 1:
        return scores
    return scores.logit(eps=1e-12) if task is Task.MULTI_LABEL else scores.clamp(min=1e-300).log()
