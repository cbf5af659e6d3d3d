"""CSV, TSV, lists with spaces and JSON Lines as columns of cells, however they were saved."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import chardet

from ...repository import DEEPEST, require_shallow
from ..files import IMAGE_SUFFIXES, has_image_suffix
from ..options import ReadOptions
from . import tools
from .columns import DETECTION_CURE
from .grids import GridRow, names_images, require_small, table_of, table_of_records, without_excel_returns
from .table import Rows

_SPACED = re.compile(rf"(.*?(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))}))\s+(.+)", re.IGNORECASE)
_MOST_LINE_LENGTH = 2**20
_PIECE_LENGTH = 2**18


def is_text(path: Path) -> bool:
    with path.open("rb") as file:
        return chardet.detect(file.read(4096))["encoding"] is not None


def read_whole(path: Path, options: ReadOptions) -> Rows:
    require_small(path, path.stat().st_size)
    if path.suffix.lower() == ".xml":
        return tools.read_cvat(path)
    return _table_in(path, *_decode(path, options.encoding), options)


def read_in_pieces(path: Path, options: ReadOptions) -> Iterator[Rows]:
    """A table of any length, some thousand rows at a time. One that is not a row to a line comes whole."""
    encoding = options.encoding or "utf-8"
    is_long = path.suffix.lower() not in (".json", ".xml") and path.stat().st_size > _PIECE_LENGTH
    if not (is_long and _is_in(path, encoding)):
        yield read_whole(path, options)
        return
    header, skipped = None, 0
    with path.open(encoding=encoding) as file:
        for lines in _pieces(file, is_json=path.suffix.lower() in (".jsonl", ".ndjson")):
            try:
                table = _table_in(path, "".join([*(header or ()), *lines]).lstrip("\ufeff"), None, options)
            except ValueError:
                read_whole(path, options)  # This names the line by its number in the whole file.
                raise
            yield replace(table, lines=[line + skipped - len(header or ()) for line in table.lines])
            if header is None and table.lines:
                header = lines[: table.lines[0] - 1]
            skipped += len(lines)


def _is_in(path: Path, encoding: str) -> bool:
    try:
        with path.open(encoding=encoding) as file:
            return all("\0" not in text for text in iter(lambda: file.read(_PIECE_LENGTH), ""))
    except (UnicodeError, LookupError):
        return False


def _pieces(file: Iterable[str], is_json: bool) -> Iterator[list[str]]:
    """Cut only between rows: before an object, or outside quotes."""
    lines: list[str] = []
    length = quotes = 0
    for line in file:
        if length > _PIECE_LENGTH and (line.startswith("{") if is_json else quotes % 2 == 0):
            yield lines
            lines, length = [], 0
        lines.append(line)
        length += len(line)
        quotes += line.count('"')
    yield lines


def _table_in(path: Path, text: str, guess: str | None, options: ReadOptions) -> Rows:
    text = without_excel_returns(text, options)
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json"):
        return replace(_read_json(path, text), guessed_encoding=guess)
    rows = _read_delimited(path, text, options.image_column)
    table, synsets = tools.vertex_rows(path, rows), path.with_name("synsets.txt")
    if table is None and synsets.is_file() and not options.exact_labels:
        require_small(synsets, synsets.stat().st_size)
        names, its_guess = _decode(synsets, options.encoding)
        table, guess = tools.numbered_list(path, rows, names.rstrip().splitlines()), guess or its_guess
    if table is None:
        table = tools.label_studio_table(path, table_of(path, rows, options.image_column))
    return replace(table, guessed_encoding=guess)


def _decode(path: Path, encoding: str | None) -> tuple[str, str | None]:
    """The text, and its encoding if that is a guess. Unicode proves itself, but a few words cannot tell the others."""
    raw = path.read_bytes()
    era = chardet.EncodingEra.MODERN_WEB
    used = encoding or chardet.detect(raw, encoding_era=era, prefer_superset=True, max_bytes=len(raw) + 1)["encoding"]
    if used is None:
        raise ValueError(f"{path} is not text in any known encoding; save it as UTF-8 or .xlsx, or pass --encoding")
    try:
        text = raw.decode(used).lstrip("\ufeff")
    except (UnicodeDecodeError, LookupError) as error:
        raise ValueError(f"{path} is not readable text ({error}); save it as UTF-8, or pass --encoding") from None
    return text, None if encoding or used.lower().startswith("utf") or text.isascii() else used


def _read_json(path: Path, text: str) -> Rows:
    records, lines = _json_records(path, text)
    exported = tools.read_json_export(path, records) if records else None
    return tools.label_studio_table(path, table_of_records(path, records, lines)) if exported is None else exported


def _json_records(path: Path, text: str) -> tuple[list[dict[str, Any]], list[int]]:
    """One object per line, or one array of them. Numbers stay as they were written."""
    decoder, space = json.JSONDecoder(parse_int=str, parse_float=str), re.compile(r"[\s,\[\]]*|")
    records, lines, line, end = [], [], 1, 0
    while (start := end + len(space.match(text, end)[0])) < len(text):  # type: ignore[index]
        line += text.count("\n", end, start)
        try:
            record, end = decoder.raw_decode(text, start)
            require_shallow(record)
        except RecursionError:
            raise ValueError(f"{path} line {line} is nested more than {DEEPEST} deep; flatten it") from None
        except json.JSONDecodeError as error:
            raise ValueError(f"{path} line {error.lineno} is not valid JSON ({error.msg}); correct it") from None
        if not isinstance(record, dict):
            raise ValueError(f'{path} line {line} is not an object; write {{"file": ..., "label": ...}} on each line')
        if {"images", "annotations"} <= record.keys():
            raise ValueError(f"{path} describes a detection set, in COCO's form; {DETECTION_CURE}")
        records.append({key.strip(): value for key, value in record.items()})
        lines.append(line)
        line += text.count("\n", start, end)
    return records, lines


def _read_delimited(path: Path, text: str, image_column: str | None) -> list[GridRow]:
    lines = io.StringIO(text + "\n", newline=None).readlines()
    for number, line in enumerate(lines, 1):
        if len(line) > _MOST_LINE_LENGTH:
            raise ValueError(
                f"{path} line {number} is past the limit of {_MOST_LINE_LENGTH:,} characters; give each image a line"
            )

    def rows_by(delimiter: str, checks_quotes: bool = False) -> Iterator[GridRow]:
        return _spaced_rows(lines) if delimiter == " " else _rows(path, lines, delimiter, checks_quotes)

    def evidence(delimiter: str) -> tuple[bool, bool, int, int]:
        rows = [cells for _, cells in islice(rows_by(delimiter), 100) if sum(map(bool, cells)) > 1]
        header = any(names_images(cell, image_column) for cells in rows for cell in cells)
        whole = sum(any(has_image_suffix(cell) for cell in cells) for cells in rows)
        is_clear = delimiter != " " and (header or whole > 0)  # Names hold spaces too, so those come last.
        return is_clear, header, whole, len(rows)

    return list(rows_by(max("\t,;| ", key=evidence), checks_quotes=True))


def _spaced_rows(lines: list[str]) -> Iterator[GridRow]:
    """A path ends at its extension, and with no header the label is the rest. So both may hold spaces."""
    has_header = False
    for number, line in enumerate(lines, 1):
        match = _SPACED.match(line.strip())
        if match:
            file, words = match[1], match[2].split()
            are_numbers = all(re.fullmatch(r"-?[\d.]+", word) for word in words)
            yield number, [file, *words] if has_header or are_numbers else [file, " ".join(words)]
        elif line.strip():
            has_header |= len(line.split()) > 2 and names_images(line.split()[0], None)
            yield number, line.split()


def _rows(path: Path, lines: list[str], delimiter: str, checks_quotes: bool) -> Iterator[GridRow]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            runs_on = checks_quotes and "\n" in "".join(cells)
            if runs_on and _has_stray_quote(lines[line - 1 : reader.line_num], cells, delimiter):
                raise ValueError(f"{path} line {line} opens a quote that takes in what follows it; close its quotes")
            cells = [cell.strip() for cell in cells]
            if any(cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{path} line {line} cannot be read ({error}); close its quotes") from None


def _has_stray_quote(lines: list[str], cells: list[str], delimiter: str) -> bool:
    """Of one row on several lines: its quote never ends, or ends within a cell, or the lines are rows themselves."""
    unpadded = [re.sub(rf'" +(?={re.escape(delimiter)}|$)', '"', line) for line in lines]
    try:
        next(csv.reader(unpadded, delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        return True
    at = next((i for i, cell in enumerate(cells) if has_image_suffix(cell.strip()) and "\n" not in cell), None)
    is_padded = f"{delimiter} " in lines[0].partition('"')[0]

    def is_row(line: str) -> bool:
        parts = line.split(delimiter)
        if len(parts) < max(2, len(cells)):
            return False
        is_prose = not is_padded and parts[1].startswith(" ")
        if at is None:
            return len(parts) == len(cells) and not is_prose
        return has_image_suffix(parts[at].strip().strip('"')) and not is_prose

    return sum(map(is_row, lines)) > 1
