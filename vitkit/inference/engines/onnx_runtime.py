"""Run an ONNX graph."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ...formats.onnx_format import open_session
from ...image_processing import VitkitImageProcessor
from . import normalisation


class OnnxEngine:
    """An int8 graph on ONNX Runtime, one image to a core.

    That keeps cores busy through the small operations of merging, and an image's answer independent of its batch.
    """

    device = torch.device("cpu")

    def __init__(self, graph: bytes | Path, processor: VitkitImageProcessor, batch_size: int | None = None) -> None:
        self.session = open_session(graph, threads=1)
        self.batch_size = batch_size or 4 * torch.get_num_threads()
        self._offset, self._gain = (each.numpy() for each in normalisation(processor, self.device))

    def __call__(self, pixels: Tensor) -> Tensor:
        def run(image: np.ndarray) -> np.ndarray:
            return self.session.run(None, {"pixel_values": image[None] * self._gain + self._offset})[0][0]

        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            return torch.from_numpy(np.stack(list(pool.map(run, pixels.numpy()))))
