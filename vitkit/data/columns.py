"""Find the image, label and split columns of a table, and read their cells. Manifests and datasets share this."""

import ast
import logging
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..text import clean_label, first_few
from .splits import Labels, split_named

logger = logging.getLogger("vitkit")

# Usual names, as patterns over a column's lower-case letters. The second of each pair counts only without the first.
IMAGE_NAMES = (
    r"(image|img|photo|picture)s?(file)?(name|path)?|(file|rel|relative|full)?path|(file|f)names?|files?|jpg|png|webp",
    r"(image|img|file)?id|name|url|src",
)
_LABEL_NAMES = (
    r"(fine|coarse)?label(s|name|text)?|class(es|name|label)?|categor(y|ies|yname)|target|tags?|species|breed",
    r"(label|class|category)(id|idx|index)|cls|y|type|diagnosis|annotation|groundtruth",
)
_SPLIT_NAMES = r"(data)?(split|set)|subset|partition|usage", r"phase|stage"


@dataclass(frozen=True)
class ReadOptions:
    """For when a dataset does not speak for itself."""

    image_column: str | None = None
    label_column: str | None = None
    split_column: str | None = None  # "none" for no split column
    label_separator: str | None = None  # "none" keeps each cell whole
    encoding: str | None = None
    stream: bool = False


def is_named(column: str, pattern: str) -> bool:
    return bool(re.fullmatch(pattern, re.sub(r"[\W_]", "", column.lower())))


class ColumnError(ValueError):
    """No column, or more than one, could play a role."""

    def __init__(self, source: str, role: str, candidates: list[str], columns: list[str], given: str | None) -> None:
        self.role, self.candidates = role, candidates
        if candidates:
            self.fault = f"{source} could have its {role} in {first_few(candidates)}"
        else:
            self.fault = f"{source} has no {role} column {given or ''}".strip()
        super().__init__(f"{self.fault}; pass --{role}-column with one of: {first_few(columns, 20)}")


class Columns(NamedTuple):
    image: str
    label: str
    split: str | None


def find_columns(source: str, columns: list[str], holding_images: list[str], options: ReadOptions) -> Columns:
    """`holding_images` are the columns whose cells look like images."""
    image = find_image_column(source, columns, holding_images, options)
    rest = [column for column in columns if column not in (image, options.label_column, options.split_column)]
    split = None
    by_name = _usually_named(rest, _SPLIT_NAMES)
    if options.split_column != "none" and (by_name or options.split_column is not None):
        split = _only(source, "split", options.split_column, by_name, columns)
    rest = [column for column in rest if column != split]
    no_labels = r"|id|index|unnamed\d*|" + IMAGE_NAMES[0]
    unexplained = [column for column in rest if column not in holding_images and not is_named(column, no_labels)]
    label = _only(source, "label", options.label_column, _usually_named(rest, _LABEL_NAMES) or unexplained, columns)
    return Columns(image, label, split)


def find_image_column(source: str, columns: list[str], holding_images: list[str], options: ReadOptions) -> str:
    free = [column for column in columns if column not in (options.label_column, options.split_column)]
    candidates = _usually_named(holding_images or free, IMAGE_NAMES) or holding_images
    return _only(source, "image", options.image_column, candidates, columns)


def _usually_named(columns: list[str], patterns: Sequence[str]) -> list[str]:
    """Those that match the first pattern that any does."""
    for pattern in patterns:
        matching = [column for column in columns if is_named(column, pattern)]
        if matching:
            return matching
    return []


def _only(source: str, role: str, given: str | None, candidates: list[str], columns: list[str]) -> str:
    """The column that the user named, or else the one candidate."""
    if given in columns:
        return given
    if given is not None:
        candidates = [column for column in columns if column.casefold() == given.strip().casefold()]
    if len(candidates) != 1:
        raise ColumnError(source, role, candidates, columns, given)
    return candidates[0]


def read_labels(cells: Sequence[Any], column: str, separator: str | None, where: Callable[[int], str]) -> list[Labels]:
    """Each cell's labels as text. A cell is a name, a list of names, or names joined by a separator."""
    if separator is None:
        separator = _guess_separator({cell for cell in cells if isinstance(cell, str)}, column)
    labels: list[Labels] = []
    known: dict[str, Labels] = {}
    for row, cell in enumerate(cells):
        key = repr(cell)
        if key not in known:
            names = names_in(cell, separator)
            if names is None:
                raise ValueError(f"{where(row)} has no label in the column {column!r}; fill it in or remove the row")
            known[key] = names
        labels.append(known[key])
    return labels


def read_splits(cells: Sequence[Any], column: str, where: Callable[[int], str]) -> list[str]:
    known = {text: split_named(text) for text in set(map(str, cells))}
    for row, cell in enumerate(cells):
        if known[str(cell)] is None:
            raise ValueError(
                f"{where(row)} has {cell!r} in the split column {column!r}; use train, validation or test, "
                "or pass --split-column none"
            )
    return [str(known[str(cell)]) for cell in cells]


def names_in(cell: Any, separator: str = "none") -> Labels | None:
    """None for a blank cell."""
    if isinstance(cell, str) and separator != "none":
        if re.fullmatch(r"""\[\s*((['"].*['"]|[\d, ]+)\s*)?\]""", cell.strip()):  # A list as pandas writes it.
            try:
                cell = ast.literal_eval(re.sub(r"""(['"])\s+(['"])""", r"\1,\2", cell.strip()))
            except (ValueError, SyntaxError):
                cell = [cell]
        else:
            cell = [part for part in cell.split(separator) if part.strip()] or None
    values = cell if isinstance(cell, list | tuple) else [cell]
    if any(value is None or value != value or isinstance(value, dict | list) for value in values):  # NaN is blank too
        return None
    names = [clean_label(int(value) if isinstance(value, float) and value.is_integer() else value) for value in values]
    return tuple(dict.fromkeys(names)) if all(names) else None


def _guess_separator(cells: set[str], column: str) -> str:
    """Names hold commas and spaces too ("tench, Tinca tinca"), so those split only on good evidence."""
    plural = is_named(column, "labels|tags|classes|categories")
    cells = {cell.strip() for cell in cells if not cell.lstrip().startswith("[")}
    for separator in ";|, ":
        joined = sorted(cell for cell in cells if separator in cell)
        if not joined:
            continue
        parts = Counter(part for cell in cells for part in {part.strip() for part in cell.split(separator)})
        inside = {part.strip() for cell in joined for part in cell.split(separator)}
        recurring = sum(parts[part] > 1 for part in inside) / len(inside)
        stand_alone = inside <= cells
        if {";": plural or recurring > 0, "|": plural or recurring > 0, " ": plural and stand_alone}.get(
            separator, stand_alone or (plural and recurring >= 0.5)
        ):
            logger.info(f"reading {joined[0]!r} as several labels; pass --label-separator none to keep cells whole")
            return separator
        if separator != " " and (separator != "," or plural or recurring >= 0.5):
            logger.warning(f"reading {joined[0]!r} as one label; pass --label-separator '{separator}' to split it")
    return "\0"  # Splits nothing, but lists are still read.
