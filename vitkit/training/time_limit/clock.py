"""How much of a time limit is left, and how long each piece of work will take on this machine."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from ...configuration import ViTConfig
from ...features.probing import MOST_WHOLE_ROWS
from ...support.costs import BlockCosts
from ...support.machine import fast_half_precision
from ...vit import pair, patch_grid
from ...weights import Checkpoint
from ..methods.blocks import KEPT_PATCHES, TUNED_BLOCKS
from ..settings import Settings

_SAFETY = 1.1  # times every estimate
_SECONDS_TO_LOAD, _SECONDS_TO_SAVE = 3.0, 6.0
# A training step, in forward passes of the same tokens: the backward pass, the optimiser, and weights not packed.
# With bf16 both are quicker, the forward pass more so.
_STEP_COST, _HALF_PRECISION_STEP_COST = 5.5, 6.0


class OutOfTime(Exception):
    pass


@dataclass
class Clock:
    minutes: float
    started: float  # by `time.monotonic`
    device: torch.device
    _latest_rate: float = math.inf  # multiply-adds a second
    _rates: dict[str | None, float] = field(default_factory=dict)  # by backbone, since a wide one is more efficient
    _checkpoints: dict[str, tuple[ViTConfig, tuple[int, int]]] = field(default_factory=dict)

    @property
    def used(self) -> float:
        return time.monotonic() - self.started

    @property
    def left(self) -> float:
        return 60 * self.minutes - self.used - _SECONDS_TO_SAVE

    def require_time(self) -> None:
        if self.left < -0.04 * 60 * self.minutes:  # Work that is nearly done is worth a little of the 10% allowed.
            raise OutOfTime

    @contextmanager
    def paused(self) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        finally:
            self.started += time.monotonic() - start

    def time_encoding(self, settings: Settings, seconds_per_image: float) -> None:
        work = self._config(settings).num_hidden_layers * self._block(settings)
        self._rates[settings.model] = self._latest_rate = work / seconds_per_image

    def encoding(self, settings: Settings, images: int) -> float:
        """Seconds, with loading the model."""
        work = images * self._config(settings).num_hidden_layers * self._block(settings)
        return _SAFETY * work / self._rate(settings) + _SECONDS_TO_LOAD

    def solving(self, rows: int) -> float:
        rows = min(rows, MOST_WHOLE_ROWS)
        return _SAFETY * 45 * rows**2 * (rows + 1000) / self._latest_rate

    def tuning(self, settings: Settings, images: int) -> float:
        """Seconds to tune the last blocks once, and to fit the heads before and after."""
        assert settings.recipe is not None
        step = _HALF_PRECISION_STEP_COST if fast_half_precision(self.device) else _STEP_COST
        passes = settings.recipe.epochs * KEPT_PATCHES * step + 2.5 * len(settings.views)
        blocks = min(TUNED_BLOCKS, self._config(settings).num_hidden_layers)
        work = images * passes * blocks * self._block(settings)
        return _SAFETY * work / self._rate(settings) + self.solving(images * len(settings.views))

    def image_size(self, settings: Settings) -> tuple[int, int]:
        self._config(settings)
        return pair(settings.image_size or self._checkpoints[str(settings.model)][1])

    def scaled_size(self, settings: Settings, factor: float) -> list[int]:
        """In whole patches."""
        sides = zip(self.image_size(settings), pair(self._config(settings).patch_size), strict=True)
        return [round(side * factor / patch) * patch for side, patch in sides]

    def _rate(self, settings: Settings) -> float:
        return self._rates.get(settings.model, self._latest_rate)

    def _config(self, settings: Settings) -> ViTConfig:
        source = str(settings.model)
        if source not in self._checkpoints:
            checkpoint = Checkpoint.find(source)
            config, processor = checkpoint.config(), checkpoint.processor()
            self._checkpoints[source] = config, processor.output_size if processor else pair(config.image_size)
        return self._checkpoints[source][0]

    def _block(self, settings: Settings) -> int:
        """The multiply-adds of one block for one image."""
        config = self._config(settings)
        tokens = math.prod(patch_grid(self.image_size(settings), config.patch_size)) + config.num_prefix_tokens
        return BlockCosts(config.hidden_size, config.intermediate_size).multiply_adds(tokens)
