"""Fast prediction."""

import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..checkpoint import Checkpoint
from ..configuration import PRECISION_KEY, ViTConfig
from ..formats.opening import open_classifier
from ..image_processing import VitkitImageProcessor
from ..image_reading import ImageError, each_image
from ..machine import pick_device
from ..ownership import INT8_GRAPH
from ..repository import find_file
from ..task import Task
from .engines import Engine
from .engines.onnx_runtime import OnnxEngine
from .engines.pytorch import TorchEngine
from .streaming import stream_outputs

Predictions = list[dict[str, Any]]
logger = logging.getLogger("vitkit")


class Classifier:
    """Labels images with a model from a folder or the Hub. None of the repository's own code is run.

    It computes exactly, in fp32, unless the folder comes from `vitkit optimize` or `precision` says otherwise.
    """

    def __init__(
        self,
        name_or_folder: str | Path,
        *,
        device: str | torch.device | None = None,
        batch_size: int | None = None,
        precision: str | None = None,
        compile: bool = False,
        gpu_decode: bool = False,
    ) -> None:
        if batch_size is not None and batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, not {batch_size}")
        checkpoint = Checkpoint.find(name_or_folder)
        # An int8 graph knows nothing of an adapter.
        chosen = "fp32" if checkpoint.adapter else checkpoint.settings().get(PRECISION_KEY, "fp32")
        precision = precision or chosen
        self._gpu_decode = gpu_decode
        self._engine: Engine
        if precision == "int8":
            graph = (
                find_file(name_or_folder, INT8_GRAPH) if chosen == "int8" else None
            )  # Any other is of older weights.
            if graph is None:
                raise OSError(f"{name_or_folder} has no int8 graph of its own; run `vitkit optimize`, or use fp32")
            if pick_device(device or "cpu").type != "cpu":
                raise ValueError(f"{name_or_folder} is int8, which runs on the CPU; use that, or --precision bf16")
            if compile:
                logger.warning(f"{name_or_folder} is int8, which ONNX Runtime runs, so --compile has no effect")
            self.config = ViTConfig.from_pretrained(name_or_folder)
            self.processor = VitkitImageProcessor.from_pretrained(name_or_folder)
            self._engine = OnnxEngine(graph, self.processor, batch_size)
        else:
            model = open_classifier(name_or_folder)
            self.config, self.processor = model.config, model.image_processor
            self._engine = TorchEngine(model, pick_device(device), precision, compile, batch_size)
        if gpu_decode and self._engine.device.type != "cuda":
            raise ValueError("--gpu-decode needs a CUDA GPU; drop the flag")
        self.labels: list[str] = self.config.labels

    def predict(self, images: Any, top_k: int = 5) -> list[Predictions]:
        """For each image, [{"label", "score"}, ...], best first. An unreadable image raises ValueError."""
        answers = []
        for _, answer in self.stream(images, top_k):
            if isinstance(answer, ImageError):
                raise answer
            answers.append(answer)
        return answers

    def stream(self, images: Any, top_k: int = 5) -> Iterator[tuple[Any, Predictions | ImageError]]:
        """Yield (image, its predictions or its error) in order, holding only a few batches at a time."""
        if top_k < 1:
            raise ValueError(f"top_k must be at least 1, not {top_k}")
        for image, logits in self._logits(each_image(images)):
            if isinstance(logits, ImageError):
                yield image, logits
            else:
                best = logits.topk(min(top_k, len(logits))).indices
                pairs = zip(best.tolist(), to_scores(logits, self.config)[best].tolist(), strict=True)
                yield image, [{"label": self.labels[index], "score": score} for index, score in pairs]

    def _logits(self, images: Iterable[Any]) -> Iterator[tuple[Any, Tensor | ImageError]]:
        return stream_outputs(self._engine, self.processor, images, self._gpu_decode)


def to_scores(logits: Tensor, config: ViTConfig) -> Tensor:
    """Probabilities, as transformers' pipeline gives them; for regression, the values themselves."""
    if config.problem_type == Task.REGRESSION.value:  # Where that is not stated, the pipeline takes a sigmoid.
        return logits
    return logits.softmax(-1) if config.task is Task.SINGLE_LABEL else logits.sigmoid()
