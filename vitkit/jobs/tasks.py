"""What a job computes for each image. A task is small, and opens its model only where the work is done."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from .. import architecture
from ..formats.opening import optimized_precision, read_architecture
from ..heads.out_of_distribution import Drift
from ..image_reading import ImageError
from ..inference.classifier import Classifier
from ..inference.embedding import Embedder
from ..inference.training_set import abstainer_of
from ..repository import ADAPTER_CONFIG, SHIPPED, find_file
from ..support.ownership import CARD, RECEIPT, RUN_FILE, SEARCH_RECORD, digest, model_files

# From images to each with its cells, or with its error
Stream = Callable[[Iterator[Any]], Iterator[tuple[Any, dict[str, Any] | ImageError]]]
_NO_PART_IN_ANSWERS = CARD, RECEIPT, RUN_FILE, SEARCH_RECORD, *SHIPPED


@dataclass(frozen=True)
class Predicting:
    model: str
    speed: dict[str, Any]
    top_k: int
    abstain: bool | None  # None: if the model can
    is_multi_label: bool = False

    def settled(self) -> "Predicting":
        abstain = abstainer_of(self.model) is not None if self.abstain is None else self.abstain
        is_multi_label = read_architecture(self.model).task is architecture.Task.MULTI_LABEL
        return replace(self, abstain=abstain, is_multi_label=is_multi_label)

    @property
    def columns(self) -> dict[str, pa.DataType]:
        best = {"label": pa.string(), "score": pa.float32()}
        if self.is_multi_label:
            best["applies"] = pa.bool_()
        return best | {"predictions": pa.list_(pa.struct(best)), "status": pa.string()}

    def settings(self) -> dict[str, Any]:
        """Beside the model, all that changes the answers."""
        precision = self.speed.get("precision") or optimized_precision(self.model)
        return {"the command": "predict", "--precision": precision, "--top-k": self.top_k, "--abstain": self.abstain}

    def open(self, drift: Drift) -> Stream:
        classifier = Classifier(self.model, **self.speed)

        def cells(answer: Any) -> dict[str, Any]:
            answer = answer if self.abstain else {"predictions": answer}
            return answer["predictions"][0] | answer

        return lambda images: _mapped(cells, classifier.stream(images, self.top_k, bool(self.abstain), drift))


@dataclass(frozen=True)
class Embedding:
    model: str
    speed: dict[str, Any]

    def settled(self) -> "Embedding":
        return self

    @property
    def columns(self) -> dict[str, pa.DataType]:
        return {"embedding": pa.list_(pa.float32())}  # Parquet's readers stumble on a null among lists of fixed size.

    def settings(self) -> dict[str, Any]:
        return {"the command": "embed", "--precision": self.speed.get("precision", "fp32")}

    def open(self, drift: Drift) -> Stream:
        embedder = Embedder(self.model, **self.speed)
        return lambda images: _mapped(lambda vector: {"embedding": vector}, embedder.stream(images))


Task = Predicting | Embedding


def _mapped(cells: Callable[[Any], dict[str, Any]], results: Iterator[tuple[Any, Any]]) -> Iterator[tuple[Any, Any]]:
    return ((image, result if isinstance(result, ImageError) else cells(result)) for image, result in results)


def model_identity(model: str) -> dict[str, str]:
    """The digests of a folder's files, wherever it lies; or the commit of a model on the Hub."""
    if Path(model).is_dir():
        files = {*model_files(model), *Path(model).glob("*.safetensors")}
        return {file.name: digest(file) for file in sorted(files) if file.name not in _NO_PART_IN_ANSWERS}
    config = find_file(model, "config.json") or find_file(model, ADAPTER_CONFIG)
    return {"repository": model, "commit": config.parent.name if config else ""}
