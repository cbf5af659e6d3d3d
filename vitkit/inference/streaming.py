"""Run any number of images through an engine: in order, in bounded memory, decoding while the model computes."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..framing import Framing
from ..image_reading import ImageError
from ..support.machine import batched, map_ahead
from .engines import Engine, EngineOutputs
from .gpu_decoding import DeviceDecoder

if TYPE_CHECKING:
    from ..data.splits import Split

Decoded = Tensor | bytes | ImageError  # pixels, a JPEG left for the device, or why there are none


def stream_outputs(
    engine: Engine, processor: Framing, sources: Iterable[Any], gpu_decode: bool = False, mirrored: bool = False
) -> Iterator[tuple[Any, EngineOutputs | ImageError]]:
    """Each source with the engine's outputs for it, or with the reason that it has none."""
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
        rows = engine(_stack(images, engine.device)).map(require_finite).rows() if images else iter(())
        for (source, _), item in zip(batch, items, strict=True):
            yield source, item if isinstance(item, ImageError) else next(rows)


def rows_for(split: "Split", engine: Engine, processor: Framing, mirrored: bool = False) -> Iterator[EngineOutputs]:
    """The engine's outputs for every image of a split, where each must be readable."""
    for index, (_, row) in enumerate(stream_outputs(engine, processor, split, mirrored=mirrored)):
        if isinstance(row, ImageError):
            raise split.located(row, index)
        yield row


def outputs_for(split: "Split", engine: Engine, processor: Framing, title: str) -> EngineOutputs:
    rows = tqdm(rows_for(split, engine, processor), title, len(split), unit="img")
    return EngineOutputs(*stack_each(rows, len(split)))


def stack_each(rows: Iterable[Sequence[Tensor]], count: int) -> list[Tensor]:
    """The first tensor of every row, then the second, and so on, without holding any twice."""
    stacks: list[Tensor] = []
    for index, row in enumerate(rows):
        stacks = stacks or [torch.empty(count, *each.shape) for each in row]
        for stack, each in zip(stacks, row, strict=True):
            stack[index] = each
    return stacks


def require_finite(outputs: Tensor) -> Tensor:
    if not outputs.isfinite().all():
        raise FloatingPointError(
            "the model's outputs are not finite; run it in fp32, or if it was, restore its weights"
        )
    return outputs


def _stack(images: list[Tensor], device: torch.device) -> Tensor:
    if not all(image.is_cpu for image in images):
        return torch.stack([image.to(device) for image in images])
    pinned = torch.empty(len(images), *images[0].shape, dtype=torch.uint8, pin_memory=device.type == "cuda")
    return torch.stack(images, out=pinned)
