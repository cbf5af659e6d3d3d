"""Read a table's labels, splits and groups from its cells."""

import ast
import logging
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...support.text import clean_label
from ..group_keys import number_of
from ..measurements import numbers_among
from ..options import ReadOptions
from ..splits import GroupKey, Labels, Split, split_named
from .columns import Columns, as_flag, is_blank, is_named
from .table import Cells

Where = Callable[[int], str]  # a row's place, for a message
_SPREADSHEET_ERROR = re.compile(r"#(N/A|NV|NULL!|DIV/0!|VALUE!|REF!|NAME\?|NUM!|SPILL!|CALC!|ERROR!)")
_NOT_KNOWN = re.compile(r"unknown|none|null|nan|nat|n/?a|missing|-1|[?-]+", re.IGNORECASE)
_AFTER_THE_DAY_OR_NUMBER = re.compile(r"(?<=\d)([ T]\d\d?:\d\d.*|\.0)$")
logger = logging.getLogger("vitkit")


def labels_in(
    cells: Cells, columns: Columns, options: ReadOptions, where: Where, may_lack: bool = False
) -> Sequence[Labels | None]:
    if columns.are_one_hot:
        return _read_one_hot({name: cells[name] for name in columns.labels}, where)
    return labels_of_cells(cells[columns.labels[0]], columns.labels[0], options, where, may_lack)


def _read_one_hot(columns: Cells, where: Where) -> list[Labels]:
    labels: list[Labels] = [()] * len(next(iter(columns.values())))
    for column, cells in columns.items():
        if "\n" in clean_label(column):
            raise ValueError(f"{where(0)} is under a class that runs over several lines, {column!r}; write it on one")
        flags = [as_flag(cell) for cell in cells]
        blank_means_no = False not in flags
        for row, (cell, flag) in enumerate(zip(cells, flags, strict=True)):
            if flag is None and not (blank_means_no and is_blank(cell)):
                raise ValueError(f"{where(row)} has {cell!r} in the one-hot column {column!r}; write 0 or 1")
            if flag:
                labels[row] += (clean_label(column),)
    return labels


def _read_vectors(cells: Sequence[Any]) -> list[Labels] | None:
    """If every cell is a row of zeros and ones, such as [0, 1, 0]: the places of its ones."""
    labels, lengths = [], set()
    for cell in cells:
        flags = [as_flag(part) for part in re.findall(r"[^\s,;|()\[\]']+", str(cell))]
        lengths.add(len(flags))
        fewest = 2 if str(cell).startswith(("[", "(")) else 3  # "1,0" may be a number.
        if len(flags) < fewest or None in flags or len(lengths) > 1:
            return None
        labels.append(tuple(str(place) for place, flag in enumerate(flags) if flag))
    return labels or None


def labels_of_cells(
    cells: Sequence[Any], column: str, options: ReadOptions, where: Where, may_lack: bool = False
) -> Sequence[Labels | None]:
    """Each cell's labels as text. A cell is a name, a list of names, or names joined by a separator.

    With `may_lack`, a blank cell is the format's way to say that nobody has labelled the image, and gives None.
    """
    separator = "none" if options.task == "regression" else options.label_separator
    vectors = None if separator == "none" else _read_vectors(cells)
    if vectors:
        logger.warning(f"reading {column!r} as one-hot vectors, so the classes are named by their place: 0, 1, ...")
        return vectors
    if separator is None:
        separator = _guess_separator({cell for cell in cells if isinstance(cell, str)}, column, options)
    labels: list[Labels | None] = []
    known: dict[str, Labels | None] = {}
    for row, cell in enumerate(cells):
        key = repr(cell)
        if key not in known:
            names = names_in(cell, separator)
            if names is None and not (may_lack and is_blank(cell)):
                raise ValueError(f"{where(row)} has no label in the column {column!r}; fill it in or remove the row")
            if _SPREADSHEET_ERROR.fullmatch(str(cell).strip()):
                raise ValueError(f"{where(row)} has a spreadsheet's error, {cell}, for its label; correct the formula")
            if any("\n" in name or "\r" in name for name in names or ()):
                raise ValueError(f"{where(row)} has a label that runs over several lines; close its quotes")
            known[key] = names
        labels.append(known[key])
    return labels


def read_splits(cells: Sequence[Any], column: str, where: Where) -> list[str]:
    known = {text: split_named(text) for text in set(map(str, cells))}
    for row, cell in enumerate(cells):
        if known[str(cell)] is None:
            raise ValueError(
                f"{where(row)} has {cell!r} in the split column {column!r}; use train, validation or test, "
                "or pass --split-column none"
            )
    return [str(known[str(cell)]) for cell in cells]


def with_group_keys(rows: Split, cells: Cells, columns: Columns, where: Where) -> Split:
    if columns.group:
        groups = _read_groups(cells[columns.group], columns.group, where)
        return replace(rows, groups=groups, group_keys={GroupKey(columns.group): groups})
    keys = {GroupKey(name): np.array(list(map(_group_in, cells[name])), np.uint64) for name in columns.group_keys}
    return replace(rows, group_keys=keys)


def _read_groups(cells: Sequence[Any], column: str, where: Where) -> np.ndarray:
    numbers = []
    for row, cell in enumerate(cells):
        names = names_in(cell)
        if not names or _SPREADSHEET_ERROR.fullmatch(names[0]):
            raise ValueError(f"{where(row)} has nothing in the group column {column!r}; fill it in")
        numbers.append(number_of(names))
    return np.array(numbers, np.uint64)


def _group_in(cell: Any) -> int:
    """0 if the cell names none. A time stands for its day."""
    names = names_in(cell)
    if not names or _SPREADSHEET_ERROR.fullmatch(names[0]) or _NOT_KNOWN.fullmatch(names[0]):
        return 0
    return number_of(tuple(_AFTER_THE_DAY_OR_NUMBER.sub("", name) for name in names))


def names_in(cell: Any, separator: str = "none") -> Labels | None:
    """None for a blank cell."""
    if isinstance(cell, str) and separator != "none":
        if re.fullmatch(r"""\[\s*((['"].*['"]|[\d, ]+)\s*)?\]""", cell.strip()):  # A list as pandas writes it.
            try:
                cell = ast.literal_eval(re.sub(r"""(['"])\s+(['"])""", r"\1,\2", cell.strip()))
            except (ValueError, SyntaxError, RecursionError, MemoryError):
                cell = [cell]
        else:
            cell = [part for part in cell.split(separator) if part.strip()] or None
    values = cell if isinstance(cell, list | tuple) else [cell]
    if any(value is None or value != value or isinstance(value, dict | list) for value in values):  # NaN is blank too
        return None
    names = [clean_label(int(value) if isinstance(value, float) and value.is_integer() else value) for value in values]
    return tuple(dict.fromkeys(names)) if all(names) else None


def _are_numbers(cells: set[str], column: str) -> bool:
    """With a decimal comma or a unit. In a column named for labels, 1,3 may rather be two classes; 3,3 and 1,05 not."""
    if not any("," in cell or " " in cell for cell in cells):
        return False
    others = cells - numbers_among(cells).keys()
    has_lists = any(re.search(r"\d[,;|]\s*\d", cell) for cell in others)
    if has_lists or len(others) > 0.2 * len(cells):
        return False
    are_no_pairs = any(re.search(r"^(\d+),\1$|,0\d|[^\d, ]", cell) for cell in cells)
    return are_no_pairs or not is_named(column, "label|class|category|target|tag")


def _guess_separator(cells: set[str], column: str, options: ReadOptions) -> str:
    """Names hold commas and spaces too ("tench, Tinca tinca"), so those split only on good evidence."""
    plural = is_named(column, "labels|tags|classes|categories")
    cells = {cell.strip() for cell in cells if not cell.lstrip().startswith("[")}
    if not plural and _are_numbers(cells, column):
        return "none"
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
        if plural and recurring >= 0.5 and not options.exact_labels:
            raise ValueError(
                f"{joined[0]!r} in the column {column!r} could be one label or several; "
                f"pass --label-separator '{separator}' to split it, or --label-separator none"
            )
        if plural or recurring >= {",": 0.5, " ": 0.8}.get(separator, 0):
            logger.warning(f"reading {joined[0]!r} as one label; pass --label-separator '{separator}' to split it")
    return "\0"  # Splits nothing, but lists are still read.
