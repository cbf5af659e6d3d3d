"""Fast prediction."""

import logging
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from ..architecture import Architecture
from ..formats.opening import int8_graph, open_model, optimized_precision, read_architecture, read_processor
from ..heads.abstainer import Abstainer
from ..heads.features import LogitsAndPooled
from ..heads.out_of_distribution import Drift
from ..heads.predictions import answers_of
from ..heads.tasks import classification_if_any
from ..image_reading import ImageError, each_image
from ..preprocessor import Preprocessor
from ..repository import expanded
from ..support.answers import USUAL_TOP_K
from ..support.machine import fast_half_precision, pick_device
from .engines import Engine, EngineOutputs
from .engines.choice import engine_for
from .engines.onnx_runtime import OnnxEngine
from .streaming import OutputBatch, all_readable, outputs_for, stream_batches, with_progress
from .training_set import TrainingSet, require_abstainer

if TYPE_CHECKING:
    from ..data.splits import Split

logger = logging.getLogger("vitkit")


class Classifier:
    """Labels images with a model from a folder or the Hub. None of the repository's own code is run.

        answers = Classifier("my-model").predict(["one.jpg", "two.jpg"])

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
        name_or_folder = expanded(name_or_folder)
        self.source, self._gpu_decode = name_or_folder, gpu_decode
        self.engine: Engine
        self.config: Architecture
        self.processor: Preprocessor
        chosen = optimized_precision(name_or_folder)
        if (precision or chosen) == "int8":
            self._open_graph(device, batch_size, compile)
        else:
            self._open_model(pick_device(device), precision, chosen, batch_size, compile)
        if gpu_decode and self.engine.device.type != "cuda":
            raise ValueError("--gpu-decode needs a CUDA GPU; drop the flag")
        self.labels: list[str] = self.config.labels
        self.task = classification_if_any(self.config)
        self.channels = self.processor.num_channels

    def _open_graph(self, device: str | torch.device | None, batch_size: int | None, compile: bool) -> None:
        source, graph = self.source, int8_graph(self.source)
        if pick_device(device or "cpu").type != "cpu":
            raise ValueError(f"{source} is int8, which runs on the CPU; use that, or --precision bf16")
        if compile:
            logger.warning(f"{source} is int8, which ONNX Runtime runs, so --compile has no effect")
        self.config, self.processor = read_architecture(source), read_processor(source)
        self.engine = OnnxEngine(graph, self.processor, batch_size)

    def _open_model(
        self, device: torch.device, asked: str | None, chosen: str, batch_size: int | None, compile: bool
    ) -> None:
        if asked is None and chosen == "bf16" and not fast_half_precision(device):
            logger.info(f"{self.source} was optimised for bf16, which this device lacks; computing in fp32")
            chosen = "fp32"
        model = open_model(self.source)
        self.config, self.processor = model.config, model.image_processor
        self.engine = engine_for(model, device, asked or chosen, compile, batch_size)

    @cached_property
    def training_set(self) -> TrainingSet | None:
        return TrainingSet.if_any(self.source)

    @property
    def abstainer(self) -> Abstainer | None:
        return self.training_set.abstainer if self.training_set else None

    def predict(self, images: Any, top_k: int = USUAL_TOP_K, abstain: bool = False) -> list[Any]:
        """For each image, [{"label", "score"}, ...], best first. An unreadable image raises ValueError.

        A multi-label model adds "applies" to each, and gives every label that applies, even past `top_k`.
        A regression gives one of them, with "value" and "interval".
        With `abstain`, each answer is {"predictions": that list, "status": "sure", "unsure" or "unknown"}.
        """
        answers = []
        for _, answer in self.stream(images, top_k, abstain):
            if isinstance(answer, ImageError):
                raise answer
            answers.append(answer)
        return answers

    def stream(self, images: Any, top_k: int = USUAL_TOP_K, abstain: bool = False) -> Iterator[tuple[Any, Any]]:
        """Yield (image, its answer or its error) in order, holding only a few batches at a time."""
        if top_k < 1:
            raise ValueError(f"top_k must be at least 1, not {top_k}")
        abstainer = (self.abstainer or require_abstainer(self.source)) if abstain else None

        def answer(outputs: EngineOutputs) -> list[Any]:
            return [each if abstain else each["predictions"] for each in self.answers(outputs, top_k, abstainer)]

        for batch in self.batches(each_image(images)):
            yield from zip(batch.sources, batch.results(answer), strict=True)

    def batches(self, images: Iterable[Any]) -> Iterator[OutputBatch]:
        return stream_batches(self.engine, self.processor, images, self._gpu_decode)

    def answers(
        self, outputs: EngineOutputs, top_k: int, abstainer: Abstainer | None, drift: Drift | None = None
    ) -> list[dict[str, Any]]:
        """Each image's "predictions" and any value, and with an abstainer its "status"."""
        logits = outputs.logits.numpy()
        answers = answers_of(logits, self.labels, self.config.problem_type, self.config.quantity, top_k)
        if abstainer is None:
            return answers
        statuses = abstainer.statuses(logits, outputs.pooled.numpy(), drift)
        return [each | {"status": status} for each, status in zip(answers, statuses, strict=True)]

    def outputs(self, split: "Split", title: str) -> Iterator[EngineOutputs]:
        """A batch at a time."""
        return all_readable(with_progress(self.batches(split), title, len(split)), split)

    def logits_and_pooled(self, split: "Split", title: str) -> LogitsAndPooled:
        return outputs_for(split, self.engine, self.processor, title)
