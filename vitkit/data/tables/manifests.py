"""Read a manifest: a table with a row for each image file."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any

from PIL import Image

from ...image_reading import is_array
from ...support.text import first_few
from ..options import ReadOptions
from ..splits import LabelledData, Split, split_mentioned
from .addresses import finder_for, holds_paths
from .cells import labels_in, read_splits, with_occasions
from .columns import Cells, ColumnError, find_columns, is_blank, names_annotators
from .grids import Table
from .reviews import is_reviewed, settle_review
from .text_tables import read_table
from .workbooks import is_workbook, read_workbook

MANIFEST_SUFFIXES = ".csv", ".tsv", ".jsonl", ".ndjson", ".xlsx", ".txt", ".json", ".xml"
logger = logging.getLogger("vitkit")


def read_manifest(path: Path, options: ReadOptions, data: LabelledData, split: str = "train") -> None:
    """Add the manifest's images to `data`: to `split`, unless a column or a sheet's name says otherwise."""
    data.tables.append(path)
    if not is_workbook(path):
        _add_table(data, read_table(path, options), str(path), path.parent, options, split)
        return
    sheets = read_workbook(path, options)
    for name, table in sheets.items():
        its_split = split if len(sheets) == 1 else split_mentioned(name)
        if its_split is None:
            raise ValueError(
                f"{path} lists images on several sheets ({first_few(sheets)}); "
                "keep one, or name them train, validation and test"
            )
        _add_table(data, table, f"{path} (sheet {name})", path.parent, options, its_split)


def _add_table(data: LabelledData, table: Table, source: str, folder: Path, options: ReadOptions, split: str) -> None:
    def where(row: int) -> str:
        return f"{source} {table.unit} {table.lines[row]}"

    if not table.lines:
        raise ValueError(f"{source} lists no images; it needs a row for each, with its file and its label")
    try:
        add_table(data, table, source, folder, where, options, split)
    except (ValueError, FileNotFoundError) as error:
        if table.guessed_encoding is None or str(error).isascii():
            raise
        raise ValueError(
            f"{error}; if that is garbled, pass --encoding ({table.guessed_encoding} is a guess)"
        ) from None


def add_table(
    data: LabelledData,
    table: Table,
    source: str,
    folder: Path,
    where: Callable[[int], str],
    options: ReadOptions,
    split: str = "train",
) -> None:
    """The table's images are paths from `folder`, or images themselves."""
    finder, are_checked = finder_for(folder, options, data.claims), list[bool]()
    if is_reviewed(table.columns, options):
        table, where, finder, are_checked = settle_review(data, table, source, folder, where, options)
    cells, options = table.columns, replace(options, label_column=options.label_column or table.label_column)
    try:
        columns = find_columns(source, cells, image_columns(cells), options)
    except ColumnError as error:
        if split == "test" and error.role == "label" and (options.label_column or not error.candidates):
            return leave_out_unlabelled(data, source)
        raise
    if split == "test" and all(is_blank(cell) for name in columns.labels for cell in cells[name]):
        return leave_out_unlabelled(data, source)
    data.columns[source] = columns.by_role()
    data.has_annotators |= names_annotators(cells, columns)
    splits = read_splits(cells[columns.split], columns.split, where) if columns.split else None
    splits = splits or [split] * len(cells[columns.image])
    images = cells[columns.image]
    if not holds_images(images):
        images = finder.find_all(images, where, splits)
        data.checked.update(compress(images, are_checked))
    labels = labels_in(cells, columns, options, where, table.may_lack_labels)
    for row, names in enumerate(labels):
        if any("\n" in name or "\r" in name for name in names or ()):
            raise ValueError(f"{where(row)} has a label that runs over several lines; close its quotes")
    if table.guessed_encoding:
        doubtful = {name for names in labels for name in names or () if not name.isascii()}
        data.guessed_names[f"{source} is not UTF-8, and {table.guessed_encoding} is a guess"] = sorted(doubtful)
    data.add_rows(with_occasions(Split.of(images, labels), cells, columns, where), splits)


def leave_out_unlabelled(data: LabelledData, source: str) -> None:
    logger.warning(f"{source} has no labels, so it is left out")
    data.ignored[source] = "a test split with no labels"


def image_columns(cells: Cells) -> list[str]:
    """Those that hold images, or their paths."""
    return [name for name, column in cells.items() if holds_paths(column[:100]) or holds_images(column)]


def holds_images(cells: Sequence[Any]) -> bool:
    first: Any = next((cell for cell in cells if cell is not None), None)
    encoded = isinstance(first, bytes) or (isinstance(first, dict) and "bytes" in first)
    return encoded or isinstance(first, Image.Image) or (is_array(first) and first.ndim > 1)
