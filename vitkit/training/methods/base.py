"""What a method is given, what it must do, and what it returns."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...data.splits import LabelledData, Split
from ...modeling import ViTForImageClassification
from ..recipe import Recipe
from ..settings import Options
from ..teacher import Teacher


@dataclass(frozen=True)
class Job:
    model: ViTForImageClassification
    data: LabelledData  # with a train and a validation split
    recipe: Recipe
    seed: int
    teacher: Teacher | None
    unlabelled: Split | None
    output: Path  # for checkpoints
    options: Options
    device: torch.device


@dataclass(frozen=True)
class Fitted:
    model: ViTForImageClassification
    logits: Tensor  # on the validation split
    history: list[dict[str, float]] = field(default_factory=list)
    best_checkpoint: str | None = None


class Method(ABC):
    needs_pretrained_weights = True
    # Whether it runs for the recipe's epochs. Such a method can have a teacher, and writes checkpoints.
    follows_schedule = True

    def model_options(self) -> dict[str, Any]:
        """Changes to the config of a pretrained model."""
        return {}

    @abstractmethod
    def default_recipe(self, from_scratch: bool, device: torch.device) -> Recipe: ...

    @abstractmethod
    def fit(self, job: Job) -> Fitted: ...
