"""Run any function of normalised pixels, such as a teacher, or a model in training, and leave it unchanged."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ...image_processing import VitkitImageProcessor
from ...support.machine import send
from ..memory import MemoryGuard
from . import EngineOutputs, usual_batch_size

_PIXELS_PER_TOKEN = 16 * 16  # A convnet has no tokens, and costs about as much as a ViT with these patches.
_FEWEST_TOKENS = 16


class FunctionEngine:
    def __init__(
        self,
        function: Callable[[Tensor], EngineOutputs],
        processor: VitkitImageProcessor,
        device: torch.device,
        memory: MemoryGuard | None = None,
    ) -> None:
        self.function, self.processor, self.device = function, processor, str(device)
        self.memory = memory or MemoryGuard()
        height, width = processor.output_size
        self.batch_size = usual_batch_size(max(height * width // _PIXELS_PER_TOKEN, _FEWEST_TOKENS), device.type)

    @torch.no_grad()
    def __call__(self, pixels: np.ndarray | Tensor) -> EngineOutputs:
        """Floats are taken to be normalised already."""
        batch = send(torch.as_tensor(pixels), torch.device(self.device))
        if not batch.is_floating_point():
            batch = self.processor.standardize(batch)
        return self.memory.in_pieces(self.function, batch)
