"""CSV, TSV, lists with spaces and JSON Lines as columns of cells, however they were saved."""

import csv
import io
import json
import logging
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import chardet

from ..nesting import DEEPEST, require_shallow
from .columns import DETECTION_CURE, ReadOptions
from .files import IMAGE_SUFFIXES, has_image_suffix
from .grids import Row, Table, names_images, require_few_cells, require_small, table_of

logger = logging.getLogger("vitkit")
_LEADING_CELLS = 8
_RARER_LATIN = "cp1250", "cp1254", "cp1257", "cp1258"  # A few accents cannot tell these from Western European.
_SPACED = re.compile(rf"(.*?(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))}))\s+(.+)", re.IGNORECASE)
MOST_LINE_LENGTH = 2**20


def read_table(path: Path, options: ReadOptions) -> Table:
    require_small(path, path.stat().st_size)
    text = _decode(path, options.encoding).lstrip("\ufeff")
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json"):
        return _read_json(path, text)
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if len(line) > MOST_LINE_LENGTH:
            raise ValueError(
                f"{path} line {number} is past the limit of {MOST_LINE_LENGTH:,} characters; give each image a line"
            )
    return table_of(path, list(_read_delimited(path, text, options.image_column)), options.image_column)


def _decode(path: Path, encoding: str | None) -> str:
    raw = path.read_bytes()
    if encoding is None and raw.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0", b"7z\xbc\xaf", b"Rar!", b"\x1f\x8b\x08")):
        raise ValueError(
            f"{path} is a spreadsheet or an archive of a kind that vitkit does not read; "
            "unpack it, or save it as CSV or .xlsx"
        )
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
    names = dict.fromkeys(key for record in records for key in record)
    require_few_cells(path, len(records), len(names))
    return Table({name: [record.get(name) for record in records] for name in names}, lines)


def _read_delimited(path: Path, text: str, image_column: str | None) -> Iterator[Row]:
    def rows_by(delimiter: str) -> Iterator[Row]:
        return _spaced_rows(text) if delimiter == " " else _rows(path, text, delimiter)

    def evidence(delimiter: str) -> tuple[bool, bool, int, int]:
        rows = [cells for _, cells in islice(rows_by(delimiter), 100) if sum(map(bool, cells)) > 1]
        header = any(names_images(cell, image_column) for cells in rows for cell in cells)
        whole = sum(any(has_image_suffix(cell) for cell in cells) for cells in rows)
        is_clear = delimiter != " " and (header or whole > 0)  # Names hold spaces too, so those come last.
        return is_clear, header, whole, len(rows)

    return rows_by(max("\t,;| ", key=evidence))


def _spaced_rows(text: str) -> Iterator[Row]:
    """A path ends at its extension, and with no header the label is the rest. So both may hold spaces."""
    has_header = False
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        match = _SPACED.match(line.strip())
        if match:
            file, words = match[1], match[2].split()
            are_numbers = all(re.fullmatch(r"-?[\d.]+", word) for word in words)
            yield number, [file, *words] if has_header or are_numbers else [file, " ".join(words)]
        elif line.strip():
            has_header |= len(line.split()) > 2 and names_images(line.split()[0], None)
            yield number, line.split()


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
