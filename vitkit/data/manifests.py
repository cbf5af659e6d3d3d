"""Read a manifest: a table with a row for each image file."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from PIL import Image

from ..image_reading import is_array
from ..text import clean_label, first_few
from .cells import labels_in, read_groups, read_splits
from .columns import ColumnError, ReadOptions, find_columns
from .files import has_image_suffix, walk_images
from .grids import Table
from .splits import LabelledData, Split, split_mentioned
from .text_tables import read_table
from .workbooks import is_workbook, read_workbook

MANIFEST_SUFFIXES = ".csv", ".tsv", ".jsonl", ".ndjson", ".xlsx", ".txt", ".json"
_MOST_NAMESAKES = 10
logger = logging.getLogger("vitkit")


def read_manifest(path: Path, options: ReadOptions, data: LabelledData, split: str = "train") -> None:
    """Add the manifest's images to `data`: to `split`, unless a column or a sheet's name says otherwise."""
    data.tables.append(path)
    if not is_workbook(path):
        _add_table(data, read_table(path, options), str(path), "line", path.parent, options, split)
        return
    sheets = read_workbook(path, options)
    for name, table in sheets.items():
        its_split = split if len(sheets) == 1 else split_mentioned(name)
        if its_split is None:
            raise ValueError(
                f"{path} lists images on several sheets ({first_few(sheets)}); "
                "keep one, or name them train, validation and test"
            )
        _add_table(data, table, f"{path} (sheet {name})", "row", path.parent, options, its_split)


def _add_table(
    data: LabelledData, table: Table, source: str, unit: str, folder: Path, options: ReadOptions, split: str
) -> None:
    if not table.lines:
        raise ValueError(f"{source} lists no images; it needs a row for each, with its file and its label")
    add_columns(data, table.columns, source, folder, lambda row: f"{source} {unit} {table.lines[row]}", options, split)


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
    try:
        columns = find_columns(source, cells, holding, options)
    except ColumnError as error:
        if split == "test" and error.role == "label" and (options.label_column or not error.candidates):
            return leave_out_unlabelled(data, source)
        raise
    if split == "test" and all(cell in (None, "") for name in columns.labels for cell in cells[name]):
        return leave_out_unlabelled(data, source)
    data.columns[source] = columns.by_role()
    splits = read_splits(cells[columns.split], columns.split, where) if columns.split else None
    splits = splits or [split] * len(cells[columns.image])
    images = cells[columns.image]
    if not _holds_images(images):
        images = FileFinder(folder).find_all(images, where, splits)
    labels = labels_in(cells, columns, options.label_separator, where)
    for row, names in enumerate(labels):
        if any("\n" in name or "\r" in name for name in names):
            raise ValueError(f"{where(row)} has a label that runs over several lines; close its quotes")
    groups = read_groups(cells[columns.group], columns.group, where) if columns.group else None
    data.add_rows(Split.of(images, labels, groups), splits)


def leave_out_unlabelled(data: LabelledData, source: str) -> None:
    logger.warning(f"{source} has no labels, so it is left out")
    data.ignored[source] = "a test split with no labels"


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

    def find_all(self, cells: Sequence[Any], where: Callable[[int], str], splits: Sequence[str]) -> list[str]:
        """Where train/ and test/ both hold a name, the row's split tells which is meant."""
        found = [self._candidates("" if cell is None else str(cell).strip()) for cell in cells]
        for row, (paths, split) in enumerate(zip(found, splits, strict=True)):
            if 1 < len(paths) <= _MOST_NAMESAKES:
                found[row] = [path for path in paths if self._split_of(path) == split] or paths
        faults = [row for row, paths in enumerate(found) if len(paths) != 1]
        if faults:
            row = faults[0]
            if re.match(r"https?://", str(cells[row])):
                raise ValueError(
                    f"{where(row)} names a URL, and vitkit fetches none; download the images, and list those"
                )
            if found[row]:
                raise ValueError(f"{where(row)}: {cells[row]} could be {first_few(found[row])}; give its whole path")
            others = f" (nor {first_few(cells[i] for i in faults[1:])})" if faults[1:] else ""
            raise FileNotFoundError(
                f"{where(row)}: there is no file {cells[row] or '(blank)'}{others} under {self.folder}; "
                "correct the path or remove the row"
            )
        return [paths[0] for paths in found]

    def _split_of(self, path: str) -> str | None:
        return split_mentioned(str(Path(path).parent.relative_to(self.folder)))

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
