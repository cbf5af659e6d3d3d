"""Read a manifest: a table with a row for each image file."""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from PIL import Image

from ..image_reading import is_array
from ..text import clean_label, first_few
from .columns import ReadOptions, find_columns, read_labels, read_splits
from .files import has_image_suffix, walk_images
from .splits import LabelledData, Split
from .text_tables import read_table

MANIFEST_SUFFIXES = ".csv", ".tsv", ".jsonl", ".ndjson"


def read_manifest(path: Path, options: ReadOptions, data: LabelledData, split: str = "train") -> None:
    """Add the manifest's images to `data`: to `split`, unless a column says otherwise."""
    table = read_table(path, options)

    def where(row: int) -> str:
        return f"{path} line {table.lines[row]}"

    data.tables.append(path)
    add_columns(data, table.columns, str(path), path.parent, where, options, split)


def add_columns(
    data: LabelledData,
    cells: dict[str, list[Any]],
    source: str,
    folder: Path,
    where: Callable[[int], str],
    options: ReadOptions,
    split: str = "train",
) -> None:
    """`cells` are a table's columns by name. Its images are paths from `folder`, or images themselves."""
    holding = [name for name, column in cells.items() if holds_paths(column[:100]) or _holds_images(column)]
    columns = find_columns(source, list(cells), holding, options)
    images = cells[columns.image]
    if not _holds_images(images):
        images = FileFinder(folder).find_all(images, where)
    labels = read_labels(cells[columns.label], columns.label, options.label_separator, where)
    for row, names in enumerate(labels):
        if any("\n" in name or "\r" in name for name in names):
            raise ValueError(f"{where(row)} has a label that runs over several lines; close its quotes")
    splits = read_splits(cells[columns.split], columns.split, where) if columns.split else [split] * len(images)
    data.add_rows(Split.of(images, labels), splits)


def _holds_images(cells: Sequence[Any]) -> bool:
    first = cells[0]
    encoded = isinstance(first, bytes) or (isinstance(first, dict) and "bytes" in first)
    return encoded or isinstance(first, Image.Image) or (is_array(first) and first.ndim > 1)


def holds_paths(cells: Sequence[Any]) -> bool:
    return 2 * sum(isinstance(cell, str) and has_image_suffix(cell.strip()) for cell in cells) > len(cells)


class FileFinder:
    """Finds a listed file as written, or else the only one that differs by case, accents, folder or extension."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def find_all(self, cells: Sequence[Any], where: Callable[[int], str]) -> list[str]:
        found = [self._candidates(str(cell or "").strip()) for cell in cells]
        faults = [row for row, paths in enumerate(found) if len(paths) != 1]
        if faults:
            row = faults[0]
            if found[row]:
                raise ValueError(f"{where(row)}: {cells[row]} could be {first_few(found[row])}; give its whole path")
            others = f" (nor {first_few(cells[i] for i in faults[1:])})" if faults[1:] else ""
            raise FileNotFoundError(
                f"{where(row)}: there is no file {cells[row] or '(blank)'}{others} under {self.folder}; "
                "correct the path or remove the row"
            )
        return [paths[0] for paths in found]

    def _candidates(self, name: str) -> list[str]:
        for spelling in name, name.replace("\\", "/"):
            path = self.folder / spelling
            if os.path.isfile(path):  # noqa: PTH113  (never raises, whatever the cell holds)
                return [str(path)]
        return self._index.get(_key(name.replace("\\", "/").removeprefix("./")), [])

    @cached_property
    def _index(self) -> dict[str, list[str]]:
        index = defaultdict(list)
        for file in walk_images(str(self.folder), {}):
            path = Path(file).relative_to(self.folder)
            tails = [Path(*path.parts[i:]) for i in range(len(path.parts))]
            for key in {_key(tail.as_posix()) for tail in tails + [tail.with_suffix("") for tail in tails]}:
                index[key].append(file)
        return index


def _key(name: str) -> str:
    return clean_label(name).casefold()
