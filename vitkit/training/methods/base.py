"""What a method is given, what it must do, and what it returns."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ...data.examining import DecodedPixels
from ...data.splits import LabelledData, Split
from ...features.encoder import Elsewhere, Encoder
from ...features.probing import HeadData
from ...formats.arrays import arrays_of
from ...heads.class_means import KnownRegion
from ...heads.features import LogitsAndPooled
from ...heads.ridge import Linear
from ...heads.tasks import REGRESSION
from ...support.machine import pick_device
from ..frozen import FrozenModel
from ..knowledge import Knowledge
from ..recipe import Recipe
from ..settings import Options, Settings

if TYPE_CHECKING:
    import torch

    from ...modeling import ViTForImageClassification
    from ..names import ClassNames
    from ..teacher import Teacher


@dataclass(frozen=True)
class Job:
    backbone: "ViTForImageClassification | FrozenModel"  # It is frozen only for the head method.
    data: LabelledData  # with a train split, and a validation split if the user gave one
    settings: Settings  # with nothing left open
    teacher: "Teacher | None"
    names: "ClassNames | None"
    unlabelled: Split | None
    output: Path  # for checkpoints
    options: Options
    device_name: str
    decoded: DecodedPixels | None = None
    cluster: Elsewhere | None = None

    def encoder(self) -> Encoder:
        return self.quickened(self.float_encoder())

    def quickened(self, encoder: Encoder) -> Encoder:
        """int8 shifts all features a little, which a value, a promised recall or a patch's distance would show."""
        needs_floats = self.data.task is REGRESSION or self.settings.recall or self.settings.normal
        return encoder if needs_floats else encoder.suited_to(self.data.splits["train"])

    def float_encoder(self) -> Encoder:
        backbone = self.backbone if isinstance(self.backbone, FrozenModel) else self.backbone.eval()
        return Encoder(backbone, self.device_name, decoded=self.decoded, elsewhere=self.cluster)

    @property
    def model(self) -> "ViTForImageClassification":
        assert not isinstance(self.backbone, FrozenModel)
        return self.backbone

    @cached_property
    def device(self) -> "torch.device":
        return pick_device(self.device_name)

    @property
    def recipe(self) -> Recipe:
        assert self.settings.recipe is not None
        return self.settings.recipe


def teacher_caveat(job: Job, scored: Split) -> str | None:
    """A validation split is taken at its word, unless the teacher is known to have learnt from it."""
    teacher = job.teacher
    if teacher is None or (teacher.has_learnt is None and "validation" in job.data.splits):
        return None
    return None if teacher.knowledge_of(scored) is Knowledge.NONE else "known"


def head_data(job: Job, images: Split) -> HeadData:
    data = job.data
    return HeadData(images, data.classes, data.task, job.settings.views, job.recipe.balance_classes, unit=data.unit)


@dataclass(frozen=True)
class Predictions:
    """Calibrated answers for images that the model, or a fit like it, had not seen."""

    how: str  # "validation", "held out" or "cross-validation"
    split: Split
    logits: np.ndarray  # to score by
    own_logits: np.ndarray  # as the saved model would give them, which may be a less fair score
    distances: np.ndarray | None  # to the nearest class mean of other images, if there are enough of those
    plain_logits: np.ndarray | None = None  # if it also has a summary head
    teacher_caveat: str | None = None  # for `Basis`

    @classmethod
    def of_new(
        cls,
        how: str,
        split: Split,
        answers: LogitsAndPooled,
        model: "ViTForImageClassification | FrozenModel",
        region: KnownRegion | None,
        teacher_caveat: str | None = None,
    ) -> "Predictions":
        """For images that are not among the training images."""
        distances = region.distances(answers.pooled) if region else None
        plain = None
        if model.config.keeps_plain_head:
            tensors = arrays_of(model).tensors
            plain_head = Linear(tensors["plain_head.weight"], tensors["plain_head.bias"])
            plain = plain_head(answers.pooled[:, : model.config.plain_width])
        return cls(how, split, answers.logits, answers.logits, distances, plain, teacher_caveat)


@dataclass(frozen=True)
class Fitted:
    model: "ViTForImageClassification | FrozenModel"  # calibrated
    trained_on: Split | None
    scored: Predictions | None
    temperature: float = 1.0
    region: KnownRegion | None = None
    history: list[dict[str, float]] = field(default_factory=list)
    best_checkpoint: str | None = None
    was_mirrored: bool = False  # at random, as it trained
    untuned_logits: np.ndarray | None = None  # for the scored images, by the default head on the backbone as it came
    final_logits: np.ndarray | None = None  # for those, by a model that went on to learn from them
    adapted_to: int | None = None  # photos with no labels


class Start(Enum):
    """The weights that a run starts from."""

    SCRATCH = auto()
    PRETRAINED = auto()
    DELICATE = auto()  # Few images and a usual rate take more from SigLIP than they add.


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

    def default_recipe(self, start: Start, device: "torch.device") -> Recipe:
        """For a method that follows a schedule."""
        raise NotImplementedError

    @abstractmethod
    def fit(self, job: Job) -> Fitted: ...
