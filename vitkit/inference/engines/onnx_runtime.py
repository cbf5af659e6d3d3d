"""Run an ONNX graph."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...architecture import Architecture
from ...formats.onnx_session import open_session
from ...preprocessor import Preprocessor
from ...support.machine import computing_cores
from . import EngineOutputs
from .workers import IMAGES_PER_WORKER, prepare_for_forks, workers


@dataclass(frozen=True)
class Int8Model:
    config: Architecture
    image_processor: Preprocessor
    graph: bytes  # from one image to its `logits` and `pooled` vector
    file: Path | None = None  # that it came from

    @property
    def is_standard(self) -> bool:
        """Those of releases before 0.4 have an operator that is ONNX Runtime's own."""
        return b"DynamicQuantizeMatMul" not in self.graph


class OnnxEngine:
    """An int8 graph on ONNX Runtime, one image to a core.

    That keeps cores busy through the small operations of merging, and an image's answer independent of its batch.
    """

    device = "cpu"

    def __init__(
        self, graph: bytes, processor: Preprocessor, batch_size: int | None = None, file: Path | None = None
    ) -> None:
        prepare_for_forks()
        self.session = open_session(graph, threads=1, file=file)
        self.batch_size = batch_size or IMAGES_PER_WORKER * computing_cores()
        self._offset, self._gain = processor.normalisation()

    def __call__(self, pixels: np.ndarray) -> EngineOutputs:
        names = [output.name for output in self.session.get_outputs()]

        def run(image: np.ndarray) -> EngineOutputs:
            arrays = self.session.run(names, {"pixel_values": image[None] * self._gain + self._offset})
            return EngineOutputs(**dict(zip(names, arrays, strict=True)))

        return EngineOutputs.joined(list(workers().map(run, pixels)))
