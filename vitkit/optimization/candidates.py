"""Build faster variants of a model, and measure them on two halves of the user's images."""

import logging
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data.splits import Split
from ..formats.onnx_format import to_onnx
from ..inference.engines import Engine
from ..inference.engines.layers import light_copy
from ..inference.engines.onnx_runtime import OnnxEngine
from ..inference.engines.pytorch import TorchEngine
from ..machine import map_ahead
from ..modeling import ViTForImageClassification
from .comparison import loss_against, race, run
from .int8 import to_int8

_CALIBRATION_IMAGES, _FEWEST_IMAGES = 32, 20
logger = logging.getLogger("vitkit")


@dataclass
class Candidate:
    precision: str
    token_merging: int | list[int] = 0
    saving: float = 0.0  # the share of the arithmetic that merging removes
    speed: dict[str, Any] = field(default_factory=dict)
    search: dict[str, Any] | None = None
    confirmation: dict[str, Any] | None = None

    @property
    def name(self) -> str:
        if self.saving:
            return f"{self.precision}, merging {self.saving:.0%}"
        return self.precision.replace("fp32", "exact")

    def record(self) -> dict[str, Any]:
        settings = {"name": self.name, "precision": self.precision, "token_merging": self.token_merging}
        return settings | self.speed | {"search": self.search, "confirmation": self.confirmation}


class Bench:
    """Half 0 of the images is for the search, and half 1 for confirming its winner."""

    def __init__(
        self, model: ViTForImageClassification, images: Split, device: torch.device, seed: int, scratch: Path
    ) -> None:
        self.model, self.device, self.scratch = model, device, scratch
        self.task = model.config.task
        labelled = images.labels[0] is not None
        targets = torch.from_numpy(images.targets(model.config.labels, self.task)) if labelled else None
        pixels = np.stack(list(map_ahead(model.image_processor.pixels, images)))
        # Copies of an image go to the same half, or the confirmation would not be on unseen images.
        _, group = np.unique([hash(image.tobytes()) for image in pixels], return_inverse=True)
        _, first = np.unique(group, return_index=True)
        place = np.random.default_rng(seed).permutation(len(pixels))[first][group]
        if len(first) < _FEWEST_IMAGES:
            raise ValueError(f"{len(first)} different images are too few to measure on; give at least {_FEWEST_IMAGES}")
        order = np.argsort(place, kind="stable")
        halves = np.split(order, [np.count_nonzero(place < np.median(place))])
        self.pixels = [torch.from_numpy(pixels[half]) for half in halves]
        self.targets = [None if targets is None else targets[half] for half in halves]
        self.exact, self.exact_logits = TorchEngine(light_copy(model), device), dict[int, Tensor]()

    @cached_property
    def _int8(self) -> ViTForImageClassification:
        return to_int8(self.model, self.model.image_processor.standardize(self.pixels[0][:_CALIBRATION_IMAGES]))

    def graph(self, candidate: Candidate) -> Path:
        path = self.scratch / f"{candidate.saving}.onnx"
        if not path.exists():
            self._int8.config.token_merging = candidate.token_merging
            path.write_bytes(to_onnx(self._int8, any_batch=False))
        return path

    def engine(self, candidate: Candidate) -> Engine:
        if candidate.precision == "int8":
            return OnnxEngine(self.graph(candidate), self.model.image_processor)
        variant = light_copy(self.model)
        variant.config.token_merging = candidate.token_merging
        return TorchEngine(variant, self.device, candidate.precision)

    def loss(self, engine: Engine, half: int) -> dict[str, Any]:
        if half not in self.exact_logits:
            self.exact_logits[half] = run(self.exact, self.pixels[half])
        exact = self.exact_logits[half]
        logits = exact if engine is self.exact else run(engine, self.pixels[half])
        return loss_against(logits, exact, self.targets[half], self.task)

    def measure(self, candidate: Candidate) -> None:
        """Its speed, and unless that rules it out, its loss on the search half."""
        engine = self.exact if candidate.name == "exact" else self.engine(candidate)
        candidate.speed = race(engine, self.exact, self.pixels[0])
        if candidate.speed["faster"] or engine is self.exact:
            candidate.search = self.loss(engine, 0)
        lost = f", {candidate.search['drop']:.1f} lost" if candidate.search else ""
        logger.info(f"{candidate.name}: {candidate.speed['speedup']:.2f}x{lost}")

    def confirm(self, candidate: Candidate) -> None:
        logger.info(f"confirming {candidate.name} on the other images")
        candidate.confirmation = self.loss(self.engine(candidate), 1)
