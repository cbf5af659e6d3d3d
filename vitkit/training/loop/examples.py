"""Training and evaluation examples, as batches of pixels and labels."""

import sys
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

from ...configuration import ViTConfig
from ...data.columns import ReadOptions
from ...data.splits import LabelledData, Split
from ...image_processing import DRAFT_MARGIN, VitkitImageProcessor, stack_planes
from ...image_reading import ImageError
from ...machine import batched

CACHE_BYTES = 2**30
Item = tuple[int, Any]  # from Split.visit


class Loaded(NamedTuple):
    pixels: Tensor  # uint8, or floats that the user has already preprocessed
    labels: Tensor | None
    aspects: np.ndarray


class Images:
    """Images that we decode ourselves, at most once each if all of them fit in `budget` bytes.

    With `for_crops` the whole picture is kept, squeezed onto a canvas a little larger than the model's input.
    Otherwise each is preprocessed for evaluation.
    """

    def __init__(
        self, split: Split, targets: np.ndarray | None, processor: VitkitImageProcessor, budget: int, for_crops: bool
    ) -> None:
        self.split, self.targets, self.processor = split, targets, processor
        self.size = processor.output_size
        self.canvas = self._choose_canvas() if for_crops else None
        shape = len(split), processor.num_channels, *(self.canvas or processor.output_size)
        self.cache = np.empty(shape, np.uint8) if np.prod(shape) <= budget else None
        self.cached = np.zeros(len(split), bool)
        self.aspects = np.ones(len(split))

    def _choose_canvas(self) -> tuple[int, int]:
        height, width = (round(side / 0.875) for side in self.processor.output_size)
        sizes = {self.processor.planes(image, max(height, width))[0].size for image in self.split.peek(32)}
        (native_w, native_h), *others = sizes
        return (native_h, native_w) if not others and native_h <= height and native_w <= width else (height, width)

    def _decode(self, index: int, image: Any) -> np.ndarray:
        try:
            image = self.split.image(index) if image is None else image
            if self.canvas is None:
                return self.processor.pixels(image)
            planes = self.processor.planes(image, DRAFT_MARGIN * max(self.canvas))
        except ImageError as error:
            where = self.split.describe(index)
            raise ImageError(str(error) if where in str(error) else f"{where}: {error}") from None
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
        labels = None if self.targets is None else torch.from_numpy(self.targets[indices])
        return Loaded(torch.from_numpy(pixels), labels, self.aspects[indices])

    def all_labels(self, limit: int | None) -> np.ndarray:
        assert self.targets is not None
        return self.targets[:limit]


@dataclass
class Preprocessed:
    """Rows that the user's own transform or collator turns into `pixel_values` and `labels`."""

    split: Split
    collate: Callable[[list[Any]], Mapping[str, Any]]

    @cached_property
    def size(self) -> tuple[int, int]:
        height, width = self._peek(1)[0].pixels.shape[2:]
        return height, width

    def load(self, items: list[Item]) -> Loaded:
        batch = self.collate([self.split.image(index) if row is None else row for index, row in items])
        return Loaded(batch["pixel_values"].float(), batch.get("labels"), np.ones(len(items)))

    def all_labels(self, limit: int | None) -> np.ndarray:
        labels = [loaded.labels for loaded in self._peek(limit)]
        if labels[0] is None:
            raise ValueError("the training rows have no labels; add a 'label' or 'labels' column")
        return np.concatenate([np.asarray(part) for part in labels])

    def _peek(self, limit: int | None) -> list[Loaded]:
        """The first rows' labels and shapes. A random transform must not disturb the run's random state."""
        with torch.random.fork_rng(devices=[]):
            batches = map(self.load, batched(islice(self.split.visit(), limit), 16))
            return [batch._replace(pixels=batch.pixels.to("meta")) for batch in batches]


def collate_tensors(rows: list[Mapping[str, Any]]) -> Mapping[str, Any]:
    """Other columns, such as the image that a transform started from, are left behind."""
    wanted = "pixel_values", "label", "labels"
    return default_data_collator([{name: row[name] for name in wanted if name in row} for row in rows])


Examples = Images | Preprocessed


def is_preprocessed(dataset: Any) -> bool:
    row = None if isinstance(dataset, Split | str | Path) else _first_row(dataset)
    return isinstance(row, Mapping) and "pixel_values" in row


def rows_of(dataset: Any) -> Split:
    return Split.of(dataset, [None] * (len(dataset) if hasattr(dataset, "__len__") else sum(1 for _ in dataset)))


def labelled_images(dataset: Any, config: ViTConfig) -> tuple[Split, np.ndarray]:
    """The images of a Split, a `datasets` dataset, or a sequence of (image, label) pairs or dicts, and their targets.

    Names are matched to the model's classes; a model whose classes have no names yet takes the dataset's.
    """
    hub = sys.modules.get("datasets")
    if isinstance(dataset, Split):
        images, names = dataset, None
    elif hub and isinstance(dataset, hub.Dataset | hub.IterableDataset):
        images, names = _from_datasets(dataset)
    else:
        rows = [_image_and_label(dataset[i])[1] for i in range(len(dataset))]
        images, names = (
            Split.of(_Column(dataset), [row.tolist() if hasattr(row, "tolist") else row for row in rows]),
            None,
        )
    cells: list[Any] = list(images.labels)
    flat = [value for cell in cells for value in (cell if isinstance(cell, list | tuple) else [cell])]
    if not any(isinstance(value, str) for value in flat) and not isinstance(dataset, Split):
        return images, _numeric_targets(cells, config)

    named = Split(
        images.parts, images.places, [(c,) if isinstance(c, str) else None if c is None else tuple(c) for c in cells]
    )
    data = LabelledData()
    data.add("train", named)
    names = names or data.classes
    if config.labels == [f"LABEL_{i}" for i in range(len(names))]:
        config.id2label, config.label2id = dict(enumerate(names)), {name: i for i, name in enumerate(names)}
    if data.multi_label and config.problem_type is None:
        config.problem_type = "multi_label_classification"
    return named, named.targets(config.labels, config.problem_type == "multi_label_classification")


def _from_datasets(dataset: Any) -> tuple[Split, list[str] | None]:
    from ...data import tables  # `datasets` is slow to import, and is loaded already if we get here.

    dataset, image, label, _ = tables.open_columns(dataset, "the dataset", ReadOptions(split_column="none"))
    parts = [
        Split.of(tables.images_of(shard, image, "the dataset", Path()), tables.read_columns(shard, [label])[label])
        for shard in tables.shards_of(dataset)
    ]
    kind = dataset.features[label]
    return sum(parts[1:], parts[0]), getattr(getattr(kind, "feature", kind), "names", None)


def _numeric_targets(cells: list[Any], config: ViTConfig) -> np.ndarray:
    blank = np.full_like(next((cell for cell in cells if cell is not None), 0), -1).tolist()
    targets = np.array([blank if cell is None else cell for cell in cells])
    if targets.ndim == 1 and targets.dtype.kind == "i" and config.num_labels > 1 and targets.max() >= config.num_labels:
        raise ValueError(
            f"row {targets.argmax() + 1} has class id {targets.max()}, but the model has {config.num_labels} classes; "
            "set num_labels"
        )
    return targets.astype(np.float32) if targets.dtype.kind == "f" else targets


def _first_row(dataset: Any) -> Any:
    return dataset[0] if hasattr(dataset, "__len__") else next(iter(dataset))


def _image_and_label(row: Any) -> tuple[Any, Any]:
    if not isinstance(row, Mapping):
        return row[0], row[1]
    if "image" not in row:
        raise ValueError(f"a row has the keys {list(row)}; give it 'image' or 'pixel_values', and 'label'")
    return row["image"], row.get("label", row.get("labels"))


@dataclass
class _Column:
    rows: Any

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Any:
        return _image_and_label(self.rows[index])[0]
