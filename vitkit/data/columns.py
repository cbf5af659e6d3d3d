"""Find the image, label and split columns of a table, and read their cells. Manifests and datasets share this."""

import ast
import logging
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..text import clean_label, some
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


def find_columns(
    source: str, columns: list[str], holding_images: list[str], options: ReadOptions
) -> tuple[str, str, str | None]:
    """The image, label and split columns. `holding_images` are those whose cells look like images."""

    def find(role: str, given: str | None, among: list[str], names: Sequence[str], or_else: list[str]) -> str | None:
        if given is not None:
            found = [given] if given in columns else [c for c in columns if c.casefold() == given.strip().casefold()]
        else:
            by_name = ([column for column in among if is_named(column, pattern)] for pattern in names)
            found = next(filter(None, by_name), or_else)
        if len(found) == 1 or (role == "split" and not found and given is None):
            return found[0] if found else None
        fault = f"could have its {role} in {some(found)}" if found else f"has no {role} column {given or ''}".strip()
        raise ValueError(f"{source} {fault}; pass --{role}-column with one of: {some(columns, 20)}")

    rest = [column for column in columns if column not in (options.label_column, options.split_column)]
    image = find("image", options.image_column, holding_images or rest, IMAGE_NAMES, holding_images)
    rest = [column for column in rest if column != image]
    split = None if options.split_column == "none" else find("split", options.split_column, rest, _SPLIT_NAMES, [])
    rest = [column for column in rest if column != split]
    unnamed = [
        c for c in rest if c not in holding_images and not is_named(c, r"|id|index|unnamed\d*|" + IMAGE_NAMES[0])
    ]
    return str(image), str(find("label", options.label_column, rest, _LABEL_NAMES, unnamed)), split


def read_labels(cells: Sequence[Any], column: str, separator: str | None, where: Callable[[int], str]) -> list[Labels]:
    """Each cell's labels as text. A cell is a name, a list of names, or names joined by a separator."""
    if separator is None:
        separator = _guess_separator({cell for cell in cells if isinstance(cell, str)}, column)
    labels: list[Labels] = []
    known: dict[str, Labels] = {}
    for row, cell in enumerate(cells):
        if (key := repr(cell)) not in known:
            names = _names(cell, separator)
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


def _names(cell: Any, separator: str) -> Labels | None:
    if isinstance(cell, str) and separator != "none":
        if re.fullmatch(r"""\[\s*((['"].*['"]|[\d, ]+)\s*)?\]""", cell.strip()):  # A list as pandas writes it.
            try:
                cell = ast.literal_eval(re.sub(r"""(['"])\s+(['"])""", r"\1,\2", cell.strip()))
            except (ValueError, SyntaxError):
                cell = [cell]
        else:
            cell = [part for part in cell.split(separator) if part.strip()] or None
    values = cell if isinstance(cell, list) else [cell]
    if any(value is None or value != value or isinstance(value, dict | list) for value in values):  # NaN is blank too
        return None
    names = [clean_label(int(value) if isinstance(value, float) and value.is_integer() else value) for value in values]
    return tuple(dict.fromkeys(names)) if all(names) else None


def _guess_separator(cells: set[str], column: str) -> str:
    """Names hold commas and spaces too ("tench, Tinca tinca"), so those split only on good evidence."""
    plural = is_named(column, "labels|tags|classes|categories")
    cells = {cell.strip() for cell in cells if not cell.lstrip().startswith("[")}
    for separator in ";|, ":
        if not (joined := sorted(cell for cell in cells if separator in cell)):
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
