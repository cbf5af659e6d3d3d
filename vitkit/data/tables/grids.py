"""From the lines of a text file or a sheet to rows: find the header, under any titles and notes."""

import os
from itertools import compress
from pathlib import Path
from typing import Any

from ..files import has_image_suffix
from ..options import ReadOptions
from ..spellings import EXCEL_RETURN
from .columns import IMAGE_NAMES, is_named
from .table import Rows

_MOST_BYTES, _MOST_CELLS = 2**28, 50_000_000
GridRow = tuple[int, list[str]]  # its number in the file, and its cells


def require_small(path: Path, size: int) -> None:
    if size > _MOST_BYTES:
        raise ValueError(f"{path} is past the limit of {_MOST_BYTES // 2**20} MiB for a manifest; save it as Parquet")


def require_few_cells(path: Path, rows: int, columns: int) -> None:
    if rows * columns > _MOST_CELLS:
        raise ValueError(f"{path} is past the limit of {_MOST_CELLS:,} cells; keep only the columns that matter")


def names_images(cell: str, image_column: str | None) -> bool:
    return cell.casefold() == image_column.casefold() if image_column else is_named(cell, "|".join(IMAGE_NAMES))


def table_of_records(path: Path, records: list[dict[str, Any]], lines: list[int]) -> Rows:
    names = dict.fromkeys(key for record in records for key in record)
    require_few_cells(path, len(records), len(names))
    return Rows({name: [record.get(name) for record in records] for name in names}, lines)


def without_excel_returns(text: str, options: ReadOptions) -> str:
    return text if options.exact_labels else text.replace(EXCEL_RETURN, "")


def table_of(path: Path, rows: list[GridRow], image_column: str | None) -> Rows:
    def is_file(cell: str) -> bool:
        return has_image_suffix(cell) or (0 < len(cell) < 80 and os.path.isfile(path.parent / cell))  # noqa: PTH113

    def is_image_heading(cell: str) -> bool:
        return names_images(cell, image_column)

    if not rows:
        return Rows({}, [])
    # Titles and notes may stand above the header; the first row that names a file is data.
    first = next((i for i, (_, cells) in enumerate(rows[:100]) if any(map(is_file, cells))), None)
    above = [i for i, (_, cells) in enumerate(rows[: 100 if first is None else first]) if sum(map(bool, cells)) > 1]
    named = [i for i in above if any(map(is_image_heading, rows[i][1]))]
    alone = [i for i, (_, cells) in enumerate(rows[:1]) if len(cells) == 1 and is_image_heading(cells[0])]
    holds_file = [] if first is None else list(map(is_file, rows[first][1]))
    over_files = [i for i in named if any(map(is_image_heading, compress(rows[i][1], holds_file)))]
    candidates = over_files or named or above or alone
    if candidates:
        at = candidates[0 if first is None else -1]
        header, rows = rows[at][1], rows[at + 1 :]
    else:
        rows = rows[first:]
        header = [str(i + 1) for i in range(len(rows[0][1]))]
    rows = [row for row in rows if row[1] != header or not candidates]  # Files joined end to end repeat their header.
    width = max(i + 1 for i, name in enumerate(header) if name)
    for line, cells in rows:
        if any(cells[width:]):
            raise ValueError(f"{path} line {line} has more cells than there are columns; put its label in quotes")
    require_few_cells(path, len(rows), width)
    first_place = {name: i for i, name in reversed(list(enumerate(header)))}
    names = [name if first_place[name] == i else f"{name} ({i + 1})" for i, name in enumerate(header[:width])]
    columns = {name: [cells[i] if i < len(cells) else "" for _, cells in rows] for i, name in enumerate(names)}
    return Rows(
        {name: cells for name, cells in columns.items() if any(cells) or name[:1].strip()}, [n for n, _ in rows]
    )
