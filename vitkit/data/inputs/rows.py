"""From the rows of any table to inputs."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ..in_memory import columns_of, is_instance
from ..options import InputOptions
from ..sources import describe
from ..splits import split_mentioned, split_named
from ..tables.columns import Cells, find_id_column, find_image_column, find_split_column, is_blank
from ..tables.manifests import holds_images, image_columns
from ..tables.reviews import DROPPED, REVIEW, is_reviewed
from ..tables.text_tables import read_in_pieces
from ..tables.workbooks import is_workbook, read_workbook
from . import Input, Roles

PIECE = 1000  # rows


def is_wanted(split: str | None, wanted: str | None) -> bool:
    """What states no split is the training split."""
    split = split or "train"
    return wanted is None or (split_named(split) or split) == (split_named(wanted) or wanted)


def find_roles(source: str, columns: list[str], holding: list[str], options: InputOptions) -> Roles:
    """`holding` are the columns whose cells look like images."""
    image = find_image_column(source, columns, holding, options.reading)
    split = find_split_column(source, columns, options.split_column) if options.split else None
    return Roles(image, find_id_column(source, columns, options.id_column), split)


def input_of(source: str, row: int, cells: Mapping[str, Any], roles: Roles) -> Input:
    """Without a column of ids, the id is the path as the table has it, or else the table's name and the row."""
    image = cells.get(roles.image)
    path = image.get("path") if isinstance(image, dict) else image
    key: Any = path if isinstance(path, str) and path else f"{source}#{row}"
    name = key
    if roles.id:
        key = cells.get(roles.id)
        key = key.hex() if isinstance(key, bytes) else key
        key = key if key is None or type(key) is int else str(key)
        name = name if is_blank(key) else str(key)
    return Input(key, name, image, source, row, "the row has no image" if is_blank(image) else None)


def table_inputs(
    source: str, pieces: Iterable[Cells], folder: Path, split: str | None, options: InputOptions
) -> Iterator[Input]:
    """`split` is that of the whole table, unless a column says otherwise. Paths start from `folder`."""
    from .finder import TableFinder

    roles, finder, start = None, TableFinder(source, folder, options), 0
    for cells in pieces:
        rows = [dict(zip(cells, row, strict=True)) for row in zip(*cells.values(), strict=True)]
        if not rows:
            continue
        roles = roles or find_roles(source, list(cells), image_columns(cells), options)
        if not (roles.split or is_wanted(split, options.split)):
            return
        splits = [str(row.get(roles.split)) if roles.split else split or "train" for row in rows]
        wanted = [i for i, its in enumerate(splits) if is_wanted(its, options.split)]
        if is_reviewed(cells, options.reading):
            wanted = [i for i in wanted if rows[i][REVIEW] != DROPPED]
        inputs = [input_of(source, start + i, rows[i], roles) for i in wanted]
        start += len(rows)
        if holds_images([each.image for each in inputs]):
            yield from inputs
        elif inputs:
            yield from finder.located(inputs, [split_named(splits[i]) or "train" for i in wanted])
    if roles is None:
        raise ValueError(f"{source} lists no images; it needs a row for each")


def manifest_inputs(path: Path, split: str | None, options: InputOptions) -> Iterator[Input]:
    if not is_workbook(path):
        pieces = (table.columns for table in read_in_pieces(path, options.reading))
        yield from table_inputs(str(path), pieces, path.parent, split, options)
        return
    sheets = read_workbook(path, options.reading)
    for name, table in sheets.items():
        source, its_split = (str(path), split) if len(sheets) == 1 else (f"{path} ({name})", split_mentioned(name))
        yield from table_inputs(source, [table.columns], path.parent, its_split, options)


def object_inputs(table: Any, options: InputOptions) -> Iterator[Input]:
    """Of a DataFrame, or of a `datasets` object."""
    if is_instance(table, "pandas", "DataFrame"):
        pieces = (columns_of(table.iloc[start : start + PIECE]) for start in range(0, len(table), PIECE))
        return table_inputs(describe(table), pieces, Path(), None, options)
    from .hub_datasets import dataset_inputs

    return dataset_inputs(table, describe(table), options)
