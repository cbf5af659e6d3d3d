"""What a method is given, what it must do, and what it returns."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...data.splits import LabelledData, Split
from ...modeling import ViTForImageClassification
from ..names import ClassNames
from ..recipe import Recipe
from ..settings import Options, Settings
from ..teacher import Teacher


@dataclass(frozen=True)
class Job:
    model: ViTForImageClassification
    data: LabelledData  # with a train split, and a validation split if the user gave one
    settings: Settings  # with nothing left open
    teacher: Teacher | None
    names: ClassNames | None
    unlabelled: Split | None
    output: Path  # for checkpoints
    options: Options
    device: torch.device

    @property
    def recipe(self) -> Recipe:
        assert self.settings.recipe is not None
        return self.settings.recipe


@dataclass(frozen=True)
class Predictions:
    """Calibrated answers for images that the model, or a fit like it, had not seen."""

    how: str  # "validation", "held out" or "cross-validation"
    split: Split
    logits: Tensor
    pooled: Tensor | None = None  # if these are not training images
    plain_logits: Tensor | None = None  # if they are: of the plain head
    distances: Tensor | None = None  # if they are: to the nearest class mean, as if they were not
    own_logits: Tensor | None = None  # as the saved model would give them, where `logits` are a fairer score
    teacher_caveat: str | None = None  # one of those in `score_notes`


@dataclass(frozen=True)
class Fitted:
    model: ViTForImageClassification  # calibrated
    trained_on: Split | None
    scored: Predictions | None
    temperature: float = 1.0
    history: list[dict[str, float]] = field(default_factory=list)
    best_checkpoint: str | None = None
    examples: tuple[Split, Tensor] | None = None  # some or all of the training images, with their pooled vectors
    was_mirrored: bool = False  # at random, as it trained


class Method(ABC):
    needs_pretrained_weights = True
    needs_data = True
    fits_head_only = False  # on the cached features of a frozen backbone
    has_adapters = False
    takes_teacher = False
    takes_class_names = False
    follows_schedule = False  # whether it runs for the recipe's epochs, at its rate
    writes_checkpoints = False  # Such a method also shares its work among several processes.

    def model_options(self, settings: Settings) -> dict[str, Any]:
        """Changes to the config of the model that it starts from."""
        return {"head_hidden_size": None}

    def default_recipe(self, from_scratch: bool, device: torch.device) -> Recipe:
        return Recipe()

    @abstractmethod
    def fit(self, job: Job) -> Fitted: ...
