"""Training and evaluation examples, as batches of pixels and labels."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import default_data_collator

from ...data.splits import Split
from ...heads.tasks import dense
from ...image_processing import VitkitImageProcessor
from ...image_reading import ImageError
from ...preprocessor import DRAFT_MARGIN, stack_planes
from ...support.machine import batched

CACHE_BYTES = 2**30
Item = tuple[int, Any]  # from Split.visit


class Loaded(NamedTuple):
    pixels: Tensor  # uint8, or floats that the user has already preprocessed
    labels: Tensor | None
    aspects: np.ndarray


class Images:
    """Images that we decode ourselves, at most once each if all of them fit in `cache_bytes` bytes.

    With `for_crops` the whole picture is kept, squeezed onto a canvas a little larger than the model's input.
    Otherwise, and where that would undo the processor's padding, each is preprocessed for evaluation.
    """

    def __init__(
        self, split: Split, targets: Any, processor: VitkitImageProcessor, cache_bytes: int, for_crops: bool
    ) -> None:
        self.split, self.targets, self.processor = split, targets, processor
        self.size = processor.output_size
        self.canvas = self._choose_canvas() if for_crops and not processor.pads else None
        shape = len(split), processor.num_channels, *(self.canvas or processor.output_size)
        self.cache = np.empty(shape, np.uint8) if np.prod(shape) <= cache_bytes else None
        self.cached = np.zeros(len(split), bool)
        self.aspects = np.full(len(split), self.size[1] / self.size[0] if processor.pads else 1.0)

    def _choose_canvas(self) -> tuple[int, int]:
        height, width = (round(side / 0.875) for side in self.processor.output_size)
        sizes = {self.processor.planes(image, max(height, width))[0].size for image in self.split.peek(32)}
        (native_w, native_h), *others = sizes
        are_all_small_and_alike = not others and native_h <= height and native_w <= width
        return (native_h, native_w) if are_all_small_and_alike else (height, width)

    def _decode(self, index: int, image: Any) -> np.ndarray:
        try:
            image = self.split.image(index) if image is None else image
            if self.canvas is None:
                return self.processor.pixels(image)
            planes = self.processor.planes(image, DRAFT_MARGIN * max(self.canvas))
        except ImageError as error:
            raise self.split.located(error, index) from None
        self.aspects[index] = planes[0].width / planes[0].height
        return stack_planes([plane.resize(self.canvas[::-1], self.processor.resample) for plane in planes])

    def load(self, items: list[Item]) -> Loaded:
        indices = np.array([index for index, _ in items])
        if self.cache is None:
            pixels = np.stack([self._decode(*item) for item in items])
        else:
            for i in np.flatnonzero(~self.cached[indices]):
                self.cache[indices[i]] = self._decode(*items[i])
                self.cached[indices[i]] = True
            pixels = self.cache[indices]
        labels = None if self.targets is None else torch.from_numpy(dense(self.targets[indices]))
        return Loaded(torch.from_numpy(pixels), labels, self.aspects[indices])

    def labels(self, limit: int | None = None) -> Any:
        """All of them may be sparse."""
        return self.targets if self.targets is None or limit is None else dense(self.targets[:limit])


@dataclass
class Preprocessed:
    """Rows that the user's own transform or collator turns into `pixel_values` and `labels`."""

    split: Split
    collate: Callable[[list[Any]], Mapping[str, Any]]

    @classmethod
    def of(cls, rows: Any, collate: Callable[[list[Any]], Mapping[str, Any]] | None) -> "Preprocessed":
        return cls(Split.unlabelled(rows), collate or _collate_tensors)

    @cached_property
    def size(self) -> tuple[int, int]:
        height, width = self.first_pixels(1).shape[2:]
        return height, width

    def load(self, items: list[Item]) -> Loaded:
        batch = self.collate([self.split.image(index) if row is None else row for index, row in items])
        return Loaded(batch["pixel_values"].float(), batch.get("labels"), np.ones(len(items)))

    def first_pixels(self, count: int) -> Tensor:
        return self._peek(list(islice(self.split.visit(), count))).pixels

    def labels(self, limit: int | None = None) -> np.ndarray | None:
        parts = [self._peek(items).labels for items in batched(islice(self.split.visit(), limit), 16)]
        return None if parts[0] is None else np.concatenate([np.asarray(part) for part in parts])

    def _peek(self, items: list[Item]) -> Loaded:
        """A random transform must not disturb the run's random state."""
        with torch.random.fork_rng(devices=[], device_type="cpu"):
            return self.load(items)


Examples = Images | Preprocessed


def is_preprocessed(dataset: Any) -> bool:
    if isinstance(dataset, Split | str | Path):
        return False
    row = dataset[0] if hasattr(dataset, "__len__") else next(iter(dataset))
    return isinstance(row, Mapping) and "pixel_values" in row


def _collate_tensors(rows: list[Mapping[str, Any]]) -> Mapping[str, Any]:
    """Other columns, such as the image that a transform started from, are left behind."""
    wanted = "pixel_values", "label", "labels"
    return default_data_collator([{name: row[name] for name in wanted if name in row} for row in rows])
