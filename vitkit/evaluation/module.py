"""Our scores as a module of the `evaluate` library, which is slow to import."""

from typing import Any

import evaluate
import numpy as np
from datasets import Features, List, Value

from ..heads.tasks import MULTI_LABEL, SINGLE_LABEL
from ..results.serialising import to_dict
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
        predicted, targets = np.array(predictions), np.array(references)
        if targets.min() < 0:
            raise ValueError("some references are negative, so those images have no label; leave them out")
        task = MULTI_LABEL if targets.ndim == 2 else SINGLE_LABEL
        if predicted.ndim == 1:
            classes, ids = np.unique([predicted, targets], return_inverse=True)
            logits, targets = np.eye(len(classes))[ids[0]], ids[1]
            names: tuple[str, ...] = _FROM_ANSWERS
        else:
            _require_a_score_per_class(predicted, targets)
            are_chances = predicted.min() >= 0 and predicted.max() <= 1
            logits, names = task.logits_of(predicted) if are_chances else predicted, _FROM_ANSWERS + _FROM_SCORES
        scorecard = Scorecard([str(i) for i in range(logits.shape[1])], task)
        scorecard.add(logits, task.label_rows(targets, logits.shape[1]))
        return {name: value for name, value in to_dict(scorecard.summary()).items() if name in names}


def _require_a_score_per_class(scores: np.ndarray, targets: np.ndarray) -> None:
    fits = targets.shape == scores.shape if targets.ndim == 2 else targets.max() < scores.shape[1]
    if not fits:
        raise ValueError(f"the references do not fit the {scores.shape[1]} classes of the predictions; check both")
