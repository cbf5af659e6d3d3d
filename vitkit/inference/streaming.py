"""Run any number of images through an engine: in order, in bounded memory, decoding while the model computes."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from ..heads.features import LogitsAndPooled, join_each
from ..image_reading import ImageError
from ..preprocessor import Preprocessor
from ..support.machine import batched, map_ahead
from .engines import Engine, EngineOutputs

if TYPE_CHECKING:
    from torch import Tensor

    from ..data.splits import Split

T = TypeVar("T")
Values = TypeVar("Values", np.ndarray, "Tensor")
Decoded = np.ndarray | bytes | ImageError  # pixels, a JPEG left for the device, or why there are none


@dataclass(frozen=True)
class OutputBatch:
    sources: list[Any]
    errors: dict[int, ImageError]  # by place among the sources
    outputs: EngineOutputs  # of the others

    def results(self, answer: Callable[[EngineOutputs], Iterable[T]]) -> list[T | ImageError]:
        """For each source, what `answer` makes of the outputs, or the reason that it has none."""
        answers = iter(answer(self.outputs) if self.outputs.size else ())
        return [self.errors.get(place) or next(answers) for place in range(len(self.sources))]


def stream_batches(
    engine: Engine, processor: Preprocessor, sources: Iterable[Any], gpu_decode: bool = False, mirrored: bool = False
) -> Iterator[OutputBatch]:
    decoder = None
    if gpu_decode:
        from .gpu_decoding import DeviceDecoder

        decoder = DeviceDecoder(processor, engine.device)

    def read(source: Any) -> Decoded:
        try:
            return processor.pixels(source)
        except ImageError as error:
            return error

    def prepare(chunk: list[Any]) -> list[tuple[Any, Decoded]]:
        return [(source, (decoder and decoder.plain_jpeg(source)) or read(source)) for source in chunk]

    prepared = chain.from_iterable(map_ahead(prepare, batched(sources, min(engine.batch_size, 32))))
    for batch in batched(prepared, engine.batch_size):
        items: list[Any] = [item for _, item in batch]
        jpegs = {i: item for i, item in enumerate(items) if isinstance(item, bytes)}
        if decoder and jpegs:
            decoded = decoder(list(jpegs.values()))
            for place, i in enumerate(jpegs):
                items[i] = decoded[place] if decoded else read(batch[i][0])
        images = [item[..., ::-1] if mirrored else item for item in items if not isinstance(item, ImageError)]
        stack = decoder.stack if decoder else np.stack
        outputs = engine(stack(images)).map(require_finite) if images else EngineOutputs()
        errors = {place: item for place, item in enumerate(items) if isinstance(item, ImageError)}
        yield OutputBatch([source for source, _ in batch], errors, outputs)


def all_readable(batches: Iterable[OutputBatch], split: "Split") -> Iterator[EngineOutputs]:
    """The outputs of a split's batches. An image with none is an error that says where it lies."""
    start = 0
    for batch in batches:
        for place, error in batch.errors.items():
            raise split.located(error, start + place)
        start += len(batch.sources)
        yield batch.outputs


def with_progress(batches: Iterable[OutputBatch], title: str, total: int) -> Iterator[OutputBatch]:
    from tqdm.auto import tqdm  # One photo does without.

    with tqdm(desc=title, total=total, unit="img", leave=False, delay=2) as bar:
        for batch in batches:
            yield batch
            bar.update(len(batch.sources))


def rows_for(
    split: "Split", engine: Engine, processor: Preprocessor, mirrored: bool = False
) -> Iterator[EngineOutputs]:
    for outputs in all_readable(stream_batches(engine, processor, split, mirrored=mirrored), split):
        yield from outputs.rows()


def outputs_for(split: "Split", engine: Engine, processor: Preprocessor, title: str) -> LogitsAndPooled:
    batches = all_readable(with_progress(stream_batches(engine, processor, split), title, len(split)), split)
    return LogitsAndPooled(*join_each(((each.logits, each.pooled) for each in batches), len(split)))


def require_finite(outputs: Values) -> Values:
    if not (abs(outputs) < math.inf).all():
        raise FloatingPointError(
            "the model's outputs are not finite; run it in fp32, or if it was, restore its weights"
        )
    return outputs
