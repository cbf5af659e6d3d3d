"""The sheets of an .xlsx file as tables."""

import warnings
import zipfile
from pathlib import Path
from typing import Any

from .columns import ReadOptions
from .files import has_image_suffix
from .grids import Row, Table, names_images, require_few_cells, require_small, table_of


def is_workbook(path: Path) -> bool:
    return path.suffix.lower() in (".xlsx", ".xlsm")


def read_workbook(path: Path, options: ReadOptions) -> dict[str, Table]:
    """The visible sheets that list images; failing that, the first."""

    def lists_images(rows: list[Row]) -> bool:
        cells = (cell for _, row in rows[:100] for cell in row)
        return any(has_image_suffix(cell) or names_images(cell, options.image_column) for cell in cells)

    try:
        sheets = _read_sheets(path)
    except Exception as error:  # The zip, XML and workbook layers each have errors of their own.
        if isinstance(error, ValueError) and str(error).startswith(str(path)):
            raise
        raise ValueError(f"{path} is damaged, locked or no workbook ({error}); save it again as .xlsx or CSV") from None
    names = [name for name, rows in sheets.items() if lists_images(rows)] or list(sheets)[:1]
    return {name: table_of(path, sheets[name], options.image_column) for name in names}


def _read_sheets(path: Path) -> dict[str, list[Row]]:
    import openpyxl  # Slow to import.

    with zipfile.ZipFile(path) as archive:
        require_small(path, sum(part.file_size for part in archive.infolist() if "/media/" not in part.filename))
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # They are about styles and extensions.
        book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        return {sheet.title: _rows(path, sheet) for sheet in book.worksheets if sheet.sheet_state == "visible"}


def _rows(path: Path, sheet: Any) -> list[Row]:
    sheet.reset_dimensions()  # Programs often state them wrongly.
    rows, width = [], 1
    for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
        width = max(width, len(values))
        require_few_cells(path, number, width)
        cells = [_text(value) for value in values]
        if any(cells):
            rows.append((number, cells))
    return rows


def _text(value: Any) -> str:
    """As the sheet shows it, where 1 is stored as 1.0."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return "" if value is None else str(value).strip()
