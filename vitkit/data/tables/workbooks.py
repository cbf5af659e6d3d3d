"""The sheets of an .xlsx file as tables."""

import warnings
import zipfile
from bisect import bisect_right
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..files import has_image_suffix
from ..options import ReadOptions
from .grids import GridRow, names_images, require_few_cells, require_small, table_of, without_excel_returns
from .table import Rows

WORKBOOK_SUFFIXES = ".xlsx", ".xlsm"


def read_workbook(path: Path, options: ReadOptions) -> dict[str, Rows]:
    """The visible sheets that list images; failing that, the first."""

    def lists_images(rows: list[GridRow]) -> bool:
        cells = (cell for _, row in rows[:100] for cell in row)
        return any(has_image_suffix(cell) or names_images(cell, options.image_column) for cell in cells)

    try:
        sheets = _read_sheets(path, options)
    except Exception as error:  # The zip, XML and workbook layers each have errors of their own.
        if isinstance(error, ValueError) and str(error).startswith(str(path)):
            raise
        raise ValueError(f"{path} is damaged, locked or no workbook ({error}); save it again as .xlsx or CSV") from None
    names = [name for name, rows in sheets.items() if lists_images(rows)] or list(sheets)[:1]
    return {name: replace(table_of(path, sheets[name], options.image_column), unit="row") for name in names}


def _read_sheets(path: Path, options: ReadOptions) -> dict[str, list[GridRow]]:
    import openpyxl  # Slow to import.

    with zipfile.ZipFile(path) as archive:
        require_small(path, sum(part.file_size for part in archive.infolist() if "/media/" not in part.filename))
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # They are about styles and extensions.
        book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        return {sheet.title: _rows(path, sheet, options) for sheet in visible}


def _rows(path: Path, sheet: Any, options: ReadOptions) -> list[GridRow]:
    """A sheet's own iterator makes up every blank cell before a formatted one, and hides the merged ranges."""
    from openpyxl.worksheet._reader import WorkSheetParser

    book, filled = sheet.parent, dict[int, dict[int, str]]()  # row -> column -> text
    with sheet._get_source() as source:
        parser = WorkSheetParser(source, sheet._shared_strings, True, book.epoch, book._date_formats)
        for number, cells in parser.parse():
            texts = {cell["column"]: without_excel_returns(_text(cell["value"]), options).strip() for cell in cells}
            if any(texts.values()):
                filled[number] = {column: text for column, text in texts.items() if text}
    _fill_down(path, filled, parser.merged_cells.mergeCell if parser.merged_cells else [])
    width = max(map(max, filled.values()), default=0)
    require_few_cells(path, len(filled), width)
    return [(number, [texts.get(i + 1, "") for i in range(width)]) for number, texts in filled.items()]


def _fill_down(path: Path, filled: dict[int, dict[int, str]], merged: list[Any]) -> None:
    """A merged cell's text belongs to each of its rows. Spread sideways too, a title would look like a header."""
    numbers, count = sorted(filled), 0
    for area in merged:
        text = filled.get(area.min_row, {}).get(area.min_col)
        if text:
            below = numbers[bisect_right(numbers, area.min_row) : bisect_right(numbers, area.max_row)]
            count += len(below)
            require_few_cells(path, count, 1)
            for number in below:
                filled[number][area.min_col] = text


def _text(value: Any) -> str:
    """As the sheet shows it, where 1 is stored as 1.0."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return "" if value is None else str(value)
