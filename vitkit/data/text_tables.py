"""CSV, TSV and JSON Lines files as columns of cells, however they were saved."""

import codecs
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

import charset_normalizer

from .columns import IMAGE_NAMES, ReadOptions, is_named
from .files import has_image_suffix

logger = logging.getLogger("vitkit")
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
    try:
        if encoding is None and b"\0" not in raw and not raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return raw.decode("utf-8")
        return raw.decode(encoding or json.detect_encoding(raw))
    except (UnicodeDecodeError, LookupError) as error:
        if encoding is not None or b"\0" in raw:
            raise ValueError(f"{path} is not readable text ({error}); save it as UTF-8, or pass --encoding") from None
    # Detectors are unreliable on a few accents, and those come singly or in pairs, unlike other alphabets' letters.
    western = charset_normalizer.from_bytes(raw, cp_isolation=["cp1252"], threshold=1).best()
    only_accents = western and not re.search(rb"[\x80-\xff]{3}|(?<![A-Za-z])[\x80-\xff]{2}(?![A-Za-z])", raw)
    guess = western if only_accents else charset_normalizer.from_bytes(raw).best()
    if guess is None:
        raise ValueError(f"{path} is in an unknown encoding; save it as UTF-8, or pass --encoding")
    logger.warning(f"{path} is not UTF-8; reading it as {guess.encoding} (pass --encoding if the labels look wrong)")
    return str(guess)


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
    if candidates := named or above:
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
            if any(cells := [cell.strip() for cell in cells]):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{path} line {line} cannot be read ({error}); check its quotes") from None
