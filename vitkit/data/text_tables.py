"""CSV, TSV and JSON Lines files as columns of cells, however they were saved."""

import csv
import io
import json
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import chardet

from .columns import IMAGE_NAMES, ReadOptions, is_named
from .files import has_image_suffix

logger = logging.getLogger("vitkit")
_LEADING_CELLS = 8
_RARER_LATIN = "cp1250", "cp1254", "cp1257", "cp1258"  # A few accents cannot tell these from Western European.
Row = tuple[int, list[str]]  # line number, cells


@dataclass
class Table:
    columns: dict[str, list[Any]]
    lines: list[int]  # where each row is in the file


def read_table(path: Path, options: ReadOptions) -> Table:
    text = _decode(path, options.encoding).lstrip("\ufeff")
    is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json")
    table = _read_json(path, text) if is_json else _read_delimited(path, text, options.image_column)
    if not table.lines:
        raise ValueError(f"{path} lists no images; it needs a row for each, with its file and its label")
    return table


def _decode(path: Path, encoding: str | None) -> str:
    raw = path.read_bytes()
    if encoding is None and raw.startswith(b"PK\3\4"):
        raise ValueError(f"{path} is a spreadsheet or an archive; save it as CSV")
    if encoding is None:
        encoding = _detect_encoding(raw)
        if encoding is None:
            raise ValueError(f"{path} is not text in any known encoding; save it as UTF-8, or pass --encoding")
        if not encoding.lower().startswith("utf") and not raw.isascii():
            logger.warning(f"{path} is not UTF-8; reading it as {encoding} (pass --encoding if the labels look wrong)")
    try:
        return raw.decode(encoding)
    except (UnicodeDecodeError, LookupError) as error:
        raise ValueError(f"{path} is not readable text ({error}); save it as UTF-8, or pass --encoding") from None


def _detect_encoding(raw: bytes) -> str | None:
    """The detector is made for prose, and a manifest is a few words repeated among file names. It gets those once."""
    cells = list(dict.fromkeys(re.split(rb"[,;\t\r\n]", raw)))
    words = b" ".join(cells[:_LEADING_CELLS] + [cell for cell in cells[_LEADING_CELLS:] if not cell.isascii()])
    era = chardet.EncodingEra.MODERN_WEB
    found = chardet.detect(words, encoding_era=era, prefer_superset=True, exclude_encodings=_RARER_LATIN)
    return found["encoding"]


def _read_json(path: Path, text: str) -> Table:
    """One object per line, or one array of them. Numbers stay as they were written."""
    decoder, space = json.JSONDecoder(parse_int=str, parse_float=str), re.compile(r"[\s,\[\]]*|")
    records, lines, line, end = [], [], 1, 0
    while (start := end + len(space.match(text, end)[0])) < len(text):  # type: ignore[index]
        line += text.count("\n", end, start)
        try:
            record, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise ValueError(f"{path} line {error.lineno} is not valid JSON ({error.msg}); correct it") from None
        if not isinstance(record, dict):
            raise ValueError(f'{path} line {line} is not an object; write {{"file": ..., "label": ...}} on each line')
        records.append({key.strip(): value for key, value in record.items()})
        lines.append(line)
        line += text.count("\n", start, end)
    names = dict.fromkeys(key for record in records for key in record)
    return Table({name: [record.get(name) for record in records] for name in names}, lines)


def _read_delimited(path: Path, text: str, image_column: str | None) -> Table:
    def names_images(cell: str) -> bool:
        return cell.casefold() == image_column.casefold() if image_column else is_named(cell, "|".join(IMAGE_NAMES))

    def is_file(cell: str) -> bool:
        return has_image_suffix(cell) or (0 < len(cell) < 80 and "\0" not in cell and (path.parent / cell).is_file())

    def evidence(delimiter: str) -> tuple[bool, int, int]:
        rows = [cells for _, cells in islice(_rows(path, text, delimiter), 100) if sum(map(bool, cells)) > 1]
        header = any(names_images(cell) for cells in rows for cell in cells)
        whole = sum(any(has_image_suffix(cell) for cell in cells) for cells in rows)
        return header, whole, len(rows)

    rows = list(_rows(path, text, max("\t,;|", key=evidence)))
    if not rows:
        return Table({}, [])
    # Titles and notes may stand above the header; the first row that names a file is data.
    first = next((i for i, (_, cells) in enumerate(rows[:100]) if any(map(is_file, cells))), None)
    above = [i for i, (_, cells) in enumerate(rows[: 100 if first is None else first]) if sum(map(bool, cells)) > 1]
    named = [i for i in above if any(map(names_images, rows[i][1]))]
    candidates = named or above
    if candidates:
        at = candidates[0 if first is None else -1]
        header, rows = rows[at][1], rows[at + 1 :]
    else:
        rows = rows[first:]
        header = [str(i + 1) for i in range(len(rows[0][1]))]
    rows = [row for row in rows if row[1] != header]  # Files joined end to end repeat their header.
    width = max(i + 1 for i, name in enumerate(header) if name)
    for line, cells in rows:
        if any(cells[width:]):
            raise ValueError(f"{path} line {line} has more cells than there are columns; put its label in quotes")
    names = [name if header.index(name) == i else f"{name} ({i + 1})" for i, name in enumerate(header[:width])]
    columns = {name: [cells[i] if i < len(cells) else "" for _, cells in rows] for i, name in enumerate(names)}
    return Table(
        {name: cells for name, cells in columns.items() if any(cells) or name[:1].strip()}, [n for n, _ in rows]
    )


def _rows(path: Path, text: str, delimiter: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            if any(cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{path} line {line} cannot be read ({error}); check its quotes") from None
