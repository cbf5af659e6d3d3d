"""Run a model at some precision, and time it."""

import logging
import statistics
import time
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from ..data.splits import Split
from ..formats.arrays import NetworkArrays
from ..formats.network_graph import ACTIVATIONS
from ..formats.onnx_format import to_engine_graph
from ..formats.onnx_session import require_onnx
from ..heads.features import LogitsAndPooled
from ..inference.engines import Engine
from ..inference.engines.choice import engine_for, int8_engine, warm_up
from ..inference.engines.fp8 import has_fp8
from ..inference.engines.int8 import to_int8
from ..inference.engines.onnx_runtime import Int8Model
from ..inference.streaming import outputs_for
from ..modeling import ViTForImageClassification
from ..results.optimization import Timing
from ..support.machine import computing_cores, fast_half_precision, map_ahead

CALIBRATION_IMAGES = 24
_ROUNDS, _LEAST_SECONDS, _NOISE = 3, 0.25, 1.03
logger = logging.getLogger("vitkit")


def lower_precisions(device: torch.device, activation: str) -> list[str]:
    """Those that may be faster than fp32 here, the likeliest first."""
    if device.type != "cpu":
        half = "bf16" if fast_half_precision(device) else "fp16"
        return ["fp8", half] if has_fp8(device) else [half]
    halves = ["bf16"] if fast_half_precision(device) else []
    if activation not in ACTIVATIONS:
        logger.warning(f"int8 is left out of the search: it cannot run the activation {activation}")
        return halves
    try:
        require_onnx()
    except ImportError as error:
        logger.warning(f"int8 is left out of the search: {error}")
        return halves
    return ["int8", *halves]


@dataclass(frozen=True)
class Runner:
    model: ViTForImageClassification
    precision: str
    device: torch.device
    images: Split  # to calibrate and time it on

    @cached_property
    def _pixels(self) -> np.ndarray:
        few = self.images.peek(CALIBRATION_IMAGES)
        return np.stack(list(map_ahead(self.model.image_processor.pixels, few)))

    @cached_property
    def int8_graph(self) -> bytes:
        return to_engine_graph(to_int8(NetworkArrays.of(self.model), self._pixels))

    @cached_property
    def engine(self) -> Engine:
        if self.precision == "int8":
            engine = int8_engine(Int8Model(self.model.config, self.model.image_processor, self.int8_graph))
        else:
            engine = engine_for(self.model, str(self.device), self.precision)
        warm_up(engine, self._pixels[:2])
        return engine

    def answers(self, images: Split) -> LogitsAndPooled:
        return outputs_for(images, self.engine, self.model.image_processor, self.precision)

    def rate(self) -> float:
        """Images a second. A CPU is at work with an image a core, and a longer turn would tell little more."""
        size = min(self.engine.batch_size, computing_cores()) if self.device.type == "cpu" else self.engine.batch_size
        batch = self._pixels[np.arange(size) % len(self._pixels)]
        start, count = time.perf_counter(), 0
        while time.perf_counter() - start < _LEAST_SECONDS:
            self.engine(batch)
            count += size
        return count / (time.perf_counter() - start)


def race(runner: Runner, exact: Runner) -> Timing:
    """Time the two in turns, so that a change in the machine's load falls on both."""
    own, exact_rates = [], []
    for _ in range(_ROUNDS):
        own.append(runner.rate())
        exact_rates.append(own[-1] if runner is exact else exact.rate())
    ratios = np.sort(np.divide(own, exact_rates))
    # Other work only ever slows a round down, and not both alike, so the best rounds are compared.
    return Timing(statistics.median(own), (min(own), max(own)), max(own) / max(exact_rates), bool(ratios[1] > _NOISE))
