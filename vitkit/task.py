"""What a model is asked to do. This file needs no torch."""

from enum import Enum


class Task(Enum):
    """The values are those of transformers' `problem_type`."""

    SINGLE_LABEL = "single_label_classification"
    MULTI_LABEL = "multi_label_classification"
    REGRESSION = "regression"
