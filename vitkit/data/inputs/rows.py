"""From the rows of any table to inputs."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..disk_index import DiskIndex
from ..options import InputOptions
from ..splits import split_named
from ..tables.addresses import FileFinder
from ..tables.columns import find_id_column, find_image_column, find_split_column, is_blank
from ..tables.table import Rows, Table
from . import Input, Roles, Shard, as_archived


def is_wanted(split: str | None, wanted: str | None) -> bool:
    """What states no split is the training split."""
    split = split or "train"
    return wanted is None or (split_named(split) or split) == (split_named(wanted) or wanted)


def find_roles(table: Table, options: InputOptions) -> Roles:
    image = find_image_column(table, options.reading)
    split = find_split_column(table, options.split_column, taken=[image]) if options.split else None
    return Roles(image, find_id_column(table, options.id_column), split)


def wanted_rows(table: Table, rows: Rows, column: str | None, wanted: str | None) -> Rows:
    """Those whose cell in the split column, if there is one, names that split."""
    if column is None:
        return rows
    splits = table.named(column, rows.cells[column])
    return rows.select([index for index, split in enumerate(splits) if is_wanted(str(split), wanted)])


def inputs_of(source: str, rows: Rows, roles: Roles) -> Iterator[Input]:
    """Without a column of ids, the id is the path as the table has it, or else the table's name and the row."""
    for index, (row, image) in enumerate(zip(rows.numbers, rows.cells[roles.image], strict=True)):
        path = image.get("path") if isinstance(image, dict) else image
        key: Any = path if isinstance(path, str) and path else f"{source}#{row}"
        name = key
        if roles.id:
            key = rows.cells[roles.id][index]
            key = key.hex() if isinstance(key, bytes) else key
            key = key if key is None or type(key) is int else str(key)
            name = name if is_blank(key) else str(key)
        yield Input(key, name, image, source, row, "the row has no image" if is_blank(image) else None)


def listed_inputs(table: Table, roles: Roles, options: InputOptions) -> Iterator[Input | Shard]:
    """A file that is not found is its row's error. If none of the first piece is, the table is at fault."""
    pieces = filter(len, (wanted_rows(table, rows, roles.split, options.split) for rows in table.pieces(roles.names)))
    finder = FileFinder(table, roles.image, options.reading, DiskIndex())
    split = split_named(options.split or table.split or "train") or "train"
    for number, rows in enumerate(pieces):
        stated = rows.cells[roles.split] if roles.split else [split] * len(rows)
        found = finder.find(rows, [split_named(str(cell)) or split for cell in stated])
        if number == 0 and not any(found):
            raise finder.fault(rows, [])
        for index, (each, files) in enumerate(zip(inputs_of(table.name, rows, roles), found, strict=True)):
            if len(files) == 1:
                yield _with_file(each, files[0], finder.folder.unpacked)
            else:
                yield each._replace(image=None, error=str(finder.fault(rows.select([index]), files)))


def _with_file(each: Input, file: str, unpacked: dict[Path, Path]) -> Input | Shard:
    each = each._replace(name=file, image=file)
    for archive, content in unpacked.items():
        if file.startswith(str(content)):
            return as_archived(each, content, archive)
    return each
