"""Run an ONNX graph."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ...formats.onnx_format import open_session
from ...preprocessor import Preprocessor
from . import EngineOutputs
from .workers import IMAGES_PER_WORKER, prepare_for_forks, worker_count, workers


class OnnxEngine:
    """An int8 graph on ONNX Runtime, one image to a core.

    That keeps cores busy through the small operations of merging, and an image's answer independent of its batch.
    """

    device = torch.device("cpu")

    def __init__(self, graph: bytes | Path, processor: Preprocessor, batch_size: int | None = None) -> None:
        prepare_for_forks()
        self.session = open_session(graph, threads=1)
        self.batch_size = batch_size or IMAGES_PER_WORKER * worker_count()
        self._offset, self._gain = processor.normalisation()

    def __call__(self, pixels: Tensor) -> EngineOutputs:
        names = [output.name for output in self.session.get_outputs()]

        def run(image: np.ndarray) -> EngineOutputs:
            arrays = self.session.run(names, {"pixel_values": image[None] * self._gain + self._offset})
            return EngineOutputs(**dict(zip(names, map(torch.from_numpy, arrays), strict=True)))

        return EngineOutputs.joined(list(workers().map(run, pixels.numpy())))
