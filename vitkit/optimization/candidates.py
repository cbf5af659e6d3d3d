"""Run one shape of a model in lower precision and with merged tokens, and measure what that gains and loses."""

import logging
import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..data.splits import Split
from ..formats.onnx_format import to_engine_graph
from ..inference.engines import Engine, EngineOutputs
from ..inference.engines.choice import engine_for
from ..inference.engines.layers import light_copy
from ..inference.engines.onnx_runtime import OnnxEngine
from ..modeling import ViTForImageClassification
from ..support.machine import map_ahead
from ..training.time_limit.clock import Clock
from .comparison import Reference, effects_if_unseen, fits, is_clearly_out, without_count
from .int8 import to_int8
from .scenes import distant_answers, loss_elsewhere
from .shapes import Shape
from .timing import Runner, race

_CALIBRATION_IMAGES, _IMAGES_BETWEEN_LOOKS = 24, 32
logger = logging.getLogger("vitkit")


@dataclass
class Candidate:
    evaluator: "Evaluator"
    precision: str
    token_merging: int | list[int] = 0
    saving: float = 0.0  # the share of the arithmetic that merging removes
    speed: dict[str, Any] = field(default_factory=dict)
    overall: dict[str, Any] | None = None  # its loss, on the images that it was run on
    drop_elsewhere: float | None = None  # what its merging may lose under a change of scene
    seconds_to_build: float = 0.0  # and to time
    fits: bool = False
    bias: Tensor | None = None  # what it adds to each logit, on average
    displacement: float = 0.0  # the cosine distance by which it moves nearly every pooled vector, at most
    strangeness: float = 0.0  # what it adds to that of an answer, on average

    @property
    def name(self) -> str:
        parts = self.evaluator.shape.name, self.precision, self.saving and f"merging {self.saving:.0%}"
        name = ", ".join(str(part) for part in parts if part)
        return "exact" if name == "fp32" else name

    @property
    def is_plain(self) -> bool:
        return self.precision == "fp32" and not self.saving

    @property
    def is_too_lossy(self) -> bool:
        return self.overall is not None and not self.fits

    def record(self) -> dict[str, Any]:
        settings = {"name": self.name, "precision": self.precision, "token_merging": self.token_merging}
        losses = {"overall": self.overall, "drop_elsewhere": self.drop_elsewhere}
        return settings | self.speed | losses | {"fits": self.fits}


@dataclass(frozen=True)
class Baseline:
    """What all candidates are measured by."""

    images: Split
    order: np.ndarray  # in which to run them: shuffled, so that any first few are a fair sample
    reference: Reference
    exact: Runner
    max_drop: float
    clock: Clock


def model_for(model: ViTForImageClassification, candidate: Candidate) -> ViTForImageClassification:
    """With the candidate's merging, and once that has been measured, with its bias taken out of the logits."""
    model = light_copy(model)
    model.config.token_merging = candidate.token_merging
    if candidate.bias is not None:
        for head in model.heads:
            last = list(head.modules())[-1]
            assert isinstance(last, nn.Linear)
            last.bias = nn.Parameter(last.bias - candidate.bias, requires_grad=False)
    return model


def pixels_of(images: Split, model: ViTForImageClassification) -> Tensor:
    return torch.from_numpy(np.stack(list(map_ahead(model.image_processor.pixels, images))))


@dataclass
class Evaluator:
    shape: Shape
    baseline: Baseline

    @cached_property
    def pixels(self) -> Tensor:
        """The first few images."""
        return self._pixels_at(self.baseline.order[: max(_CALIBRATION_IMAGES, self.baseline.exact.engine.batch_size)])

    def _pixels_at(self, rows: np.ndarray) -> Tensor:
        return pixels_of(self.baseline.images.select(rows), self.shape.model)[rows.argsort().argsort()]

    @cached_property
    def _int8(self) -> ViTForImageClassification:
        model = self.shape.model
        return to_int8(model, model.image_processor.standardize(self.pixels[:_CALIBRATION_IMAGES]))

    def graph(self, candidate: Candidate) -> bytes:
        return to_engine_graph(model_for(self._int8, candidate))

    def engine(self, candidate: Candidate) -> Engine:
        if candidate.name == "exact":
            return self.baseline.exact.engine
        if candidate.precision == "int8":
            return OnnxEngine(self.graph(candidate), self.shape.model.image_processor)
        model = model_for(self.shape.model, candidate)
        return engine_for(model, self.baseline.exact.engine.device, candidate.precision)

    def measure(self, candidate: Candidate, to_beat: float, seconds: float = math.inf) -> None:
        """Its speed, and unless that rules it out, its loss on as many images as the `seconds` allow."""
        clock, started = self.baseline.clock, self.baseline.clock.used
        engine = self.engine(candidate)
        candidate.speed = race(Runner(engine, self.pixels), self.baseline.exact)
        candidate.seconds_to_build = clock.used - started
        said = f"{candidate.name}: {candidate.speed['speedup']:.2f}x"
        if candidate.name == "exact" or (candidate.speed["faster"] and candidate.speed["speedup"] > to_beat):
            deadline = min(
                started + seconds, clock.used + clock.left - candidate.seconds_to_build
            )  # Saving builds too.
            loss = self._judge(candidate, engine, deadline)
            verdict = "fits" if candidate.fits else "is too lossy"
            said += f", {loss['drop']:.1f} lost on {loss['count']} images; it {verdict}"
        logger.info(said)

    def answers(
        self, engine: Engine, max_drop: float, deadline: float = math.inf, is_rounding: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Logits and pooled vectors in the baseline's order, and the bias.

        It stops once the loss is clearly past the budget, or the clock past the deadline. On an image that the head
        has learnt from, the variant's effect is added to the answer that left it out.
        """
        order, shape = self.baseline.order, self.shape
        step = engine.batch_size * math.ceil(_IMAGES_BETWEEN_LOOKS / engine.batch_size)
        outputs = []
        for start in range(0, len(order), step):
            outputs += [
                engine(batch) for batch in self._pixels_at(order[start : start + step]).split(engine.batch_size)
            ]
            so_far = EngineOutputs.joined(outputs)
            done = order[: len(so_far.logits)]
            effects = so_far.logits - shape.fitted_logits[done]
            bias = effects.mean(0)
            own = shape.logits[done]
            logits = own + effects_if_unseen(effects - bias, own, shape.fitted_logits[done])
            loss = self._loss(logits, is_rounding)
            if is_clearly_out(loss, len(order), max_drop) or self.baseline.clock.used > deadline:
                break
        return logits, so_far.pooled, bias

    def _loss(self, logits: Tensor, is_rounding: bool) -> dict[str, Any]:
        order, shape = self.baseline.order, self.shape
        loss = self.baseline.reference[order].judge(logits, shape.logits[order], is_rounding)
        # On training images, what `effects_if_unseen` misses all counts as lost.
        return without_count(loss) if is_rounding and not torch.equal(shape.logits, shape.fitted_logits) else loss

    def _drop_elsewhere(self, own_pooled: Tensor, pooled: Tensor) -> float:
        """An upper bound, since the pooled vectors alone show only about half of the loss."""
        labels = self.baseline.reference[self.baseline.order[: len(pooled)]]
        own, disturbed = distant_answers(own_pooled, labels, pooled).chunk(2)
        return float(without_count(loss_elsewhere(own, disturbed, labels))["most_drop"])

    def _strangeness(self, logits: Tensor, pooled: Tensor) -> float:
        habits = self.shape.known.habits if self.shape.known else None
        if habits is None:
            return 0.0
        return float(habits.strangeness(logits, habits.distances(pooled), self.shape.model.config.task).mean())

    def _judge(self, candidate: Candidate, engine: Engine, deadline: float) -> dict[str, Any]:
        order, max_drop = self.baseline.order, self.baseline.max_drop
        logits, own_pooled = self.shape.logits[order], self.shape.pooled[order]
        is_rounding = not (candidate.is_plain or candidate.saving)
        if not candidate.is_plain:
            logits, pooled, candidate.bias = self.answers(engine, max_drop, deadline, is_rounding)
            own_pooled, own_logits = own_pooled[: len(pooled)], self.shape.logits[order[: len(pooled)]]
            candidate.displacement = float((1 - F.cosine_similarity(pooled, own_pooled)).quantile(0.95))
            candidate.strangeness = self._strangeness(logits, pooled) - self._strangeness(own_logits, own_pooled)
        candidate.overall = self._loss(logits, is_rounding)
        candidate.fits = fits(candidate.overall, max_drop)
        if candidate.fits and candidate.saving and self.baseline.reference.targets is not None:
            candidate.drop_elsewhere = self._drop_elsewhere(own_pooled, pooled)
            candidate.fits = candidate.drop_elsewhere <= max_drop
        return candidate.overall
