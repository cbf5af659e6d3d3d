"""Read what a notebook holds: a DataFrame, a `datasets` object, or rows of an image and its label."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from .files import has_image_suffix
from .options import ReadOptions
from .splits import LabelledData, Split
from .tables.addresses import FileFinder
from .tables.cells import labels_of_cells
from .tables.columns import ColumnError, find_image_column, find_label_column
from .tables.table import PIECE, Rows

DATASETS = "Dataset", "DatasetDict", "IterableDataset", "IterableDatasetDict"


def is_source(item: Any) -> bool:
    """Whether an item of a list is data of its own. An image file is a row that lacks its label."""
    if isinstance(item, str | os.PathLike):
        return not has_image_suffix(os.fspath(item))
    return is_instance(item, "datasets", *DATASETS) or is_instance(item, "pandas", "DataFrame")


def read_pairs(source: Any, name: str, options: ReadOptions) -> LabelledData:
    if isinstance(source, Mapping) or not (isinstance(source, Iterable) or hasattr(source, "__getitem__")):
        raise TypeError(f"{name} is not data; give a path, a DataFrame, a Dataset or a list of (image, label) pairs")
    images, cells, _ = images_and_cells(source if hasattr(source, "__len__") else list(source))
    classes = getattr(source, "classes", None)  # torchvision's datasets number these names.
    if classes:
        cells = [classes[cell] if isinstance(cell, int) else cell for cell in cells]
    options = replace(options, label_separator=options.label_separator or "none")
    labels = labels_of_cells(cells, "label", options, lambda row: f"row {row + 1} of {name}")
    data = LabelledData(columns={name: {"label": ["label"]}})
    data.add("train", images.with_labels(labels))
    return data


def images_and_cells(rows: Any) -> tuple[Split, list[Any], list[str] | None]:
    """The images, each one's label as it was given (or None), and the class names if the rows state them.

    `rows` are a `datasets` dataset, or a sequence of (image, label) pairs, of dicts, or of images.
    """
    if is_instance(rows, "datasets", "Dataset", "IterableDataset"):
        return _of_dataset(rows)
    if isinstance(rows, list | tuple):
        pairs = [image_and_label(row) for row in rows]
        images: Any = [image for image, _ in pairs]
        cells = [cell for _, cell in pairs]
    else:  # It may decode a row each time, so its images are fetched when they are needed.
        images = _ImageColumn(rows)
        cells = [image_and_label(rows[index])[1] for index in range(len(rows))]
    return Split.unlabelled(images), cells, None


def _of_dataset(dataset: Any) -> tuple[Split, list[Any], list[str] | None]:
    from .tables.hub_datasets import DatasetTable

    table, options = DatasetTable(name="the dataset", dataset=dataset), ReadOptions()
    label = None
    try:
        image = find_image_column(table, options)
        label = find_label_column(table, image)
    except ColumnError as error:
        if error.role == "image" or error.candidates:
            raise ValueError(f"{error.fault}; rename the right one to {error.role!r}") from None
    rows, images = table.whole(image, [label] if label else [])
    if images is None:
        images = Split.unlabelled(FileFinder(table, image, options, {}).find_all(rows, ["train"] * len(rows)))
    if label is None:
        return images, [None] * len(images), None
    return images, table.named(label, rows.cells[label]), table.class_names(label)


def is_instance(source: Any, library: str, *kinds: str) -> bool:
    """Without importing the library, which is slow, and done already if `source` comes from it."""
    module = sys.modules.get(library)
    return module is not None and isinstance(source, tuple(getattr(module, kind) for kind in kinds))


def frame_pieces(frame: Any, is_whole: bool) -> Iterator[Rows]:
    size = max(len(frame), 1) if is_whole else PIECE
    for first in range(0, len(frame), size):
        piece = frame.iloc[first : first + size]
        filled = piece.astype(object).where(piece.notna(), None)
        cells = {str(name): [_plain(cell) for cell in column] for name, column in filled.items()}
        yield Rows.counted(cells, first, len(piece))


def _plain(cell: Any) -> Any:
    """Paths as text, and numpy's or torch's numbers and vectors as Python's."""
    if isinstance(cell, os.PathLike):
        return os.fspath(cell)
    return cell.tolist() if hasattr(cell, "tolist") and cell.ndim < 2 else cell


def image_and_label(row: Any) -> tuple[Any, Any]:
    if isinstance(row, Mapping):
        if "image" not in row:
            raise ValueError(f"a row has the keys {list(row)}; give it 'image' or 'pixel_values', and 'label'")
        image, label = row["image"], row.get("label", row.get("labels"))
    elif isinstance(row, list | tuple):
        image, label = row[0], row[1] if len(row) > 1 else None
    else:
        image, label = row, None
    return _plain(image), _plain(label)


@dataclass
class _ImageColumn:
    rows: Any

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Any:
        return image_and_label(self.rows[index])[0]
