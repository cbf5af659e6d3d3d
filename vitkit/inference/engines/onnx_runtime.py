"""Run an ONNX graph."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ...formats.onnx_format import open_session
from ...framing import Framing
from .workers import worker_count, workers


class OnnxEngine:
    """An int8 graph on ONNX Runtime, one image to a core. Its outputs come side by side, the logits first.

    That keeps cores busy through the small operations of merging, and an image's answer independent of its batch.
    """

    device = torch.device("cpu")

    def __init__(self, graph: bytes | Path, framing: Framing, batch_size: int | None = None) -> None:
        self.session = open_session(graph, threads=1)
        self.batch_size = batch_size or 8 * worker_count()
        self._offset, self._gain = framing.normalisation()

    def __call__(self, pixels: Tensor) -> Tensor:
        def run(image: np.ndarray) -> np.ndarray:
            return np.hstack(self.session.run(None, {"pixel_values": image[None] * self._gain + self._offset}))

        return torch.from_numpy(np.concatenate(list(workers().map(run, pixels.numpy()))))
