"""The one way from inputs to answers, for `predict` and `embed`: printed, written to a file, or as a job."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, Self, cast

from ..data.inputs import Input
from ..formats.opening import open_model, optimized_precision, read_architecture
from ..heads.abstainer import Abstainer
from ..heads.out_of_distribution import Drift
from ..heads.tasks import classification_if_any
from ..image_reading import ImageError, image_name
from ..support.answers import Answer
from .classifier import Classifier
from .engines import Engine
from .opened import OpenedModel
from .streaming import stream_batches
from .training_set import abstainer_of, require_abstainer

Outcome = dict[str, Any] | ImageError  # an image's answer, or why it has none


class Answered(NamedTuple):
    input: Input
    outcome: Outcome

    @property
    def error(self) -> str | None:
        """The cause alone, without the image's name."""
        if not isinstance(self.outcome, ImageError):
            return None
        return self.input.error or str(self.outcome).removeprefix(f"{image_name(self.input.image)}: ")

    def record(self) -> Answer:
        each, said = self.input, {"error": self.error} if isinstance(self.outcome, ImageError) else self.outcome
        origin = {"id": each.id, "source": each.source, "row": each.row} if each.source else {}
        return cast(Answer, {"path": each.name, **said, **origin})


@dataclass(frozen=True)
class Driver(ABC):
    """It opens its model when it is first run."""

    model: str
    speed: dict[str, Any]  # keywords of `Classifier`

    def run(self, inputs: Iterable[Input], drift: Drift | None = None) -> Iterator[list[Answered]]:
        """In order, a batch at a time. The images that get a status are also added to `drift`."""
        waiting: deque[Input] = deque()

        def images() -> Iterator[Any]:
            for each in inputs:
                waiting.append(each)
                yield each.image

        for outcomes in self._outcomes(images(), drift):
            yield [Answered(waiting.popleft(), each) for each in outcomes]

    def portable(self, device: str) -> Self:
        """A copy for the workers of a cluster, which has read all that it needs."""
        copy = replace(self, speed=self.speed | {"device": device})
        copy._read_model()
        return copy

    @property
    @abstractmethod
    def keys(self) -> list[str]:
        """Those that its answers and their predictions have."""

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """Beside the model, all that changes the answers."""

    @abstractmethod
    def _read_model(self) -> object: ...

    @abstractmethod
    def _outcomes(self, images: Iterable[Any], drift: Drift | None) -> Iterator[list[Outcome]]: ...


@dataclass(frozen=True)
class Predictor(Driver):
    top_k: int
    abstain: bool | None  # None: if the model can

    @cached_property
    def _opened(self) -> OpenedModel:
        return OpenedModel.of(self.model, self.speed.get("precision"), mapped=True)

    def _read_model(self) -> object:
        return self._opened, self.abstainer, self.keys

    @cached_property
    def classifier(self) -> Classifier:
        classifier = Classifier(self._opened, **self.speed)
        vars(self).pop("_opened")  # Its engine keeps what it needs of the weights.
        return classifier

    @cached_property
    def abstainer(self) -> Abstainer | None:
        if self.abstain is None:
            return abstainer_of(self.model)
        return require_abstainer(self.model) if self.abstain else None

    @cached_property
    def keys(self) -> list[str]:
        config = read_architecture(self.model)
        task = classification_if_any(config)
        optional = {"applies": task and task.is_multi_label, "status": self.abstainer, "value": config.quantity}
        return ["label", "score", "predictions", *(key for key, is_given in optional.items() if is_given)]

    def settings(self) -> dict[str, Any]:
        precision, abstains = self.speed.get("precision") or optimized_precision(self.model), "status" in self.keys
        return {"the command": "predict", "--precision": precision, "--top-k": self.top_k, "--abstain": abstains}

    def _outcomes(self, images: Iterable[Any], drift: Drift | None) -> Iterator[list[Outcome]]:
        answers = partial(self.classifier.answers, top_k=self.top_k, abstainer=self.abstainer, drift=drift)
        return (batch.results(answers) for batch in self.classifier.batches(images))


@dataclass(frozen=True)
class Embedder(Driver):
    """Gives ViTModel's `pooler_output`."""

    @property
    def keys(self) -> list[str]:
        return ["embedding"]

    @cached_property
    def width(self) -> int:
        return read_architecture(self.model).hidden_size

    def settings(self) -> dict[str, Any]:
        return {"the command": "embed", "--precision": self.speed.get("precision", "fp32")}

    @cached_property
    def _opened(self) -> OpenedModel:
        return OpenedModel(self.model, open_model(self.model, head="unused"), self.speed.get("precision") or "fp32")

    def _read_model(self) -> object:
        return self._opened, self.width

    @cached_property
    def _engine(self) -> Engine:
        return self._opened.engine(
            self.speed.get("device"), self.speed.get("compile", False), self.speed.get("batch_size")
        )

    def _outcomes(self, images: Iterable[Any], drift: Drift | None) -> Iterator[list[Outcome]]:
        processor = self._opened.weights.image_processor
        for batch in stream_batches(self._engine, processor, images, self.speed.get("gpu_decode", False)):
            yield batch.results(lambda outputs: [{"embedding": row} for row in outputs.pooled[:, : self.width]])
