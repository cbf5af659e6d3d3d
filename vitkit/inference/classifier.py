"""Fast prediction."""

from collections.abc import Callable, Iterable, Iterator, Sized
from functools import cached_property, partial
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..architecture import Architecture
from ..formats.arrays import NetworkArrays
from ..formats.network_graph import NetworkGraph
from ..heads.abstainer import Abstainer
from ..heads.features import LogitsAndPooled
from ..heads.out_of_distribution import Drift
from ..heads.predictions import answers_of
from ..heads.tasks import classification_if_any
from ..image_reading import ImageError, each_image
from ..preprocessor import Preprocessor
from ..support.answers import USUAL_TOP_K
from .engines import Engine, EngineOutputs
from .engines.interpreter import FEWEST_COMPILED, NumpyEngine
from .opened import OpenedModel
from .streaming import OutputBatch, all_readable, outputs_for, stream_batches, with_progress
from .training_set import TrainingSet, require_abstainer

if TYPE_CHECKING:
    import torch

    from ..data.splits import Split


class Classifier:
    """Labels images with a model from a folder or the Hub. None of the repository's own code is run.

        answers = Classifier("my-model").predict(["one.jpg", "two.jpg"])

    It computes exactly, in fp32, unless the folder comes from `vitkit optimize` or `precision` says otherwise.
    """

    def __init__(
        self,
        name_or_folder: str | Path | OpenedModel,
        *,
        device: "str | torch.device | None" = None,
        batch_size: int | None = None,
        precision: str | None = None,
        compile: bool = False,
        gpu_decode: bool = False,
    ) -> None:
        if batch_size is not None and batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, not {batch_size}")
        model = name_or_folder if isinstance(name_or_folder, OpenedModel) else OpenedModel.of(name_or_folder, precision)
        self.source, self._gpu_decode, self._batch_size = model.source, gpu_decode, batch_size
        self.config: Architecture = model.weights.config
        self.processor: Preprocessor = model.weights.image_processor
        self.labels: list[str] = self.config.labels
        self.task = classification_if_any(self.config)
        self.channels = self.processor.num_channels
        self._open_engine: Callable[[], Engine] = partial(model.engine, device, compile, batch_size)
        self._for_few: Engine | None = None  # It spares a few images the start of the other.
        self._images_seen = 0
        is_usual = model.precision == "fp32" and device in (None, "cpu") and not (compile or gpu_decode)
        if is_usual and isinstance(model.weights, NetworkArrays):
            self._for_few = NumpyEngine(NetworkGraph(model.weights).graph, self.processor, batch_size)
            return
        is_cuda = self.engine.device.startswith("cuda")  # Opening it shows any fault in the options.
        if gpu_decode and not is_cuda:
            raise ValueError("--gpu-decode needs a CUDA GPU; drop the flag")

    @cached_property
    def engine(self) -> Engine:
        """The one for many images."""
        engine, self._for_few = self._open_engine(), None
        self._open_engine = lambda: engine  # This lets go of the weights, which a GPU no longer needs.
        return engine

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
        for _, answer in self._answered(self.batches(each_image(images)), top_k, abstain):
            if isinstance(answer, ImageError):
                raise answer
            answers.append(answer)
        return answers

    def stream(self, images: Any, top_k: int = USUAL_TOP_K, abstain: bool = False) -> Iterator[tuple[Any, Any]]:
        """Yield (image, its answer or its error) in order, holding only a few batches at a time.

        A source with no length, such as a camera's generator, is live: each image is answered before the next is taken.
        With a `batch_size`, it is read ahead as a list is, which is faster.
        """
        images = each_image(images)
        is_live = not isinstance(images, Sized) and self._batch_size is None
        batches = chain.from_iterable(self.batches([image]) for image in images) if is_live else self.batches(images)
        return self._answered(batches, top_k, abstain)

    def _answered(self, batches: Iterable[OutputBatch], top_k: int, abstain: bool) -> Iterator[tuple[Any, Any]]:
        if top_k < 1:
            raise ValueError(f"top_k must be at least 1, not {top_k}")
        abstainer = (self.abstainer or require_abstainer(self.source)) if abstain else None

        def answer(outputs: EngineOutputs) -> list[Any]:
            return [each if abstain else each["predictions"] for each in self.answers(outputs, top_k, abstainer)]

        for batch in batches:
            yield from zip(batch.sources, batch.results(answer), strict=True)

    def batches(self, images: Iterable[Any]) -> Iterator[OutputBatch]:
        images = iter(images)
        first = list(islice(images, FEWEST_COMPILED if self._for_few else 0))
        self._images_seen += len(first)
        engine = self._for_few if self._for_few and self._images_seen < FEWEST_COMPILED else self.engine
        yield from stream_batches(engine, self.processor, chain(first, images), self._gpu_decode)

    def answers(
        self, outputs: EngineOutputs, top_k: int, abstainer: Abstainer | None, drift: Drift | None = None
    ) -> list[dict[str, Any]]:
        """Each image's "predictions" and any value, and with an abstainer its "status"."""
        logits = outputs.logits
        answers = answers_of(logits, self.labels, self.config.problem_type, self.config.quantity, top_k)
        if abstainer is None:
            return answers
        statuses = abstainer.statuses(logits, outputs.pooled, drift)
        return [each | {"status": status} for each, status in zip(answers, statuses, strict=True)]

    def outputs(self, split: "Split", title: str) -> Iterator[EngineOutputs]:
        """A batch at a time."""
        return all_readable(with_progress(self.batches(split), title, len(split)), split)

    def logits_and_pooled(self, split: "Split", title: str) -> LogitsAndPooled:
        return outputs_for(split, self.engine, self.processor, title)
