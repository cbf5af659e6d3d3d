"""Run any number of images through an engine: in order, in bounded memory, decoding while the model computes."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..heads.features import LogitsAndPooled, join_each
from ..image_reading import ImageError
from ..preprocessor import Preprocessor
from ..support.machine import batched, map_ahead
from .engines import Engine, EngineOutputs
from .gpu_decoding import DeviceDecoder

if TYPE_CHECKING:
    from ..data.splits import Split

T = TypeVar("T")
Decoded = Tensor | bytes | ImageError  # pixels, a JPEG left for the device, or why there are none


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
    decoder = DeviceDecoder(processor, engine.device) if gpu_decode else None

    def read(source: Any) -> Decoded:
        try:
            return torch.from_numpy(processor.pixels(source))
        except ImageError as error:
            return error

    def prepare(chunk: list[Any]) -> list[tuple[Any, Decoded]]:
        return [(source, (decoder and decoder.plain_jpeg(source)) or read(source)) for source in chunk]

    prepared = chain.from_iterable(map_ahead(prepare, batched(sources, min(engine.batch_size, 32))))
    for batch in batched(prepared, engine.batch_size):
        items = [item for _, item in batch]
        jpegs = {i: item for i, item in enumerate(items) if isinstance(item, bytes)}
        if decoder and jpegs:
            decoded = decoder(list(jpegs.values()))
            for place, i in enumerate(jpegs):
                items[i] = decoded[place] if decoded else read(batch[i][0])
        images = [item.flip(2) if mirrored else item for item in items if isinstance(item, Tensor)]
        outputs = engine(_stack(images, engine.device)).map(require_finite) if images else EngineOutputs()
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
    return LogitsAndPooled(*join_each(((each.logits.numpy(), each.pooled.numpy()) for each in batches), len(split)))


def require_finite(outputs: Tensor) -> Tensor:
    if not outputs.sum().isfinite():
        raise FloatingPointError(
            "the model's outputs are not finite; run it in fp32, or if it was, restore its weights"
        )
    return outputs


def _stack(images: list[Tensor], device: torch.device) -> Tensor:
    if not all(image.is_cpu for image in images):
        return torch.stack([image.to(device) for image in images])
    pinned = torch.empty(len(images), *images[0].shape, dtype=torch.uint8, pin_memory=device.type == "cuda")
    return torch.stack(images, out=pinned)
