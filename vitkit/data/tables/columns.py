"""Find the columns of a table that hold the images, labels, splits and groups."""

import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from ...support.text import first_few
from ..group_keys import is_never_a_label, names_group
from ..options import ReadOptions
from ..spellings import as_number
from ..splits import split_named
from .table import Cells, Table

# Usual names, as patterns over a column's lower-case letters. The second of each pair counts only without the first.
IMAGE_NAMES = (
    r"(image|img|photo|picture)s?(file)?(name|path)?|(file|rel|relative|full)?path|(file|f)names?|files?|jpg|png|webp",
    r"(image|img|file)?id|name|url|src",
)
IMAGE_FOLDERS = r"(jpeg)?images?|imgs?|photos|data"
_FINDINGS = r"diagnosis|disease"
_LABEL_NAMES = (
    r"(fine|coarse)?label(s|name|text)?|class(es|name|label)?|categor(y|ies|yname)|target|tags?|species|breed|choices?",
    rf"(label|class|category)(id|idx|index)|cls|groundtruth|{_FINDINGS}",
)
_WEAK_LABEL_NAMES = r"y|type|annotation"  # These as often name something else.
_SPLIT_NAMES = r"(data)?(split|set)|subset|partition|usage|mluse", r"phase|stage"
_ID_NAMES = "id", r"(image|img|photo|picture|file|sample|row)id", r"uu?id|key"
_ANNOTATORS = r"(annotator|label+er|rater|reviewer|grader|reader|worker|user)(id|name)?|(completed|label+ed)by"
_NO_LABELS = r"|id|index|unnamed\d*|annotator|" + IMAGE_NAMES[0]
_BOOKKEEPING = (
    rf"{_ANNOTATORS}|notes?|comments?|remarks?|\w*(date|time|timestamp|url)|(created|updated|modified)(at|on|by)?"
    r"|(image|img|photo|file|row|patient|sample|annotation|uu)id|source|licen[cs]e|author|photographer|confidence"
    r"|fold|md5|sha\d*|hash|filesize|lat(itude)?|lon(gitude)?"
)
_COORDINATES = r"c?[xy](\d|min|max|center|pos)?|(image|img|box)?(width|height|w|h)(px)?|left|top"
_BOX_CORNERS = r"bbox\w*|[xy](min|max)"
_FLAG = re.compile(r"(?:(1)|0)(?:\.0*)?(?:e[+-]0+)?|(true)|false", re.IGNORECASE)
DETECTION_CURE = "vitkit gives a whole image its labels, so cut the objects out into one folder per class"
FOUND_GROUPS = "occasion"  # the role of `Columns.group_keys` in the JSON of `inspect`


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
    labels: list[str]
    split: str | None
    group: str | None  # that the user named
    group_keys: list[str]  # without one, those that look like it

    @property
    def others(self) -> list[str]:
        return [*self.labels, *self.group_keys, *filter(None, [self.split, self.group])]

    @property
    def are_one_hot(self) -> bool:
        return len(self.labels) > 1

    def by_role(self) -> dict[str, list[str]]:
        optional = {"split": self.split, "group": self.group}
        given = {role: [name] for role, name in optional.items() if name is not None}
        if self.group_keys:
            given[FOUND_GROUPS] = self.group_keys
        return {"image": [self.image], "label": self.labels} | given


def as_flag(cell: Any) -> bool | None:
    """None unless the cell says 0 or 1."""
    match = _FLAG.fullmatch(str(cell))
    return None if match is None else any(match.groups())


def find_columns(table: Table, options: ReadOptions) -> Columns:
    source, cells, told = table.name, table.head.cells, list(table.head.label_columns)
    if table.marks_objects and not options.label_column:
        raise ValueError(f"{source} is a detection set; {DETECTION_CURE}")
    label = options.label_column or (_only(source, "label", None, told, told) if told else None)
    image = find_image_column(table, options)
    group = None if options.named_group is None else _only(source, "group", options.named_group, [], table.columns)
    split = find_split_column(table, options.split_column, taken=(image, group, label))
    taken = image, group, label, split, options.split_column, *table.image_columns()
    rest = [column for column in table.columns if column not in taken]
    labels = _label_columns(source, cells, rest, label)
    keys = [name for name in rest if name not in labels and names_group(name) and not options.group_column]
    return Columns(image, labels, split, group, keys)


def names_annotators(names: list[str], columns: Columns) -> bool:
    return any(is_named(name, _ANNOTATORS) for name in names if name not in columns.labels)


def _label_columns(source: str, cells: Cells, free: list[str], given: str | None) -> list[str]:
    columns = list(cells)
    if given in columns:
        return [given]
    unexplained = [column for column in free if not is_named(column, _NO_LABELS)]
    unexplained = [column for column in unexplained if not is_never_a_label(column)] or unexplained
    flags = [column for column in unexplained if _holds_flags(cells[column])]
    if given == "one-hot" and len(flags) > 1:
        return flags
    if given is not None:
        return [_only(source, "label", name, [], columns) for name in given.split(",")]

    if any(is_named(column, _BOX_CORNERS) for column in free):
        raise ValueError(
            f"{source} lists boxes, as a detection set does; {DETECTION_CURE}, "
            "or pass --label-column to use it as it is"
        )
    coordinates = _coordinates(cells, unexplained, flags)
    unexplained = [column for column in unexplained if column not in coordinates]
    flags = [column for column in flags if column not in coordinates]
    named = _usually_named(unexplained, _LABEL_NAMES)
    weak = [column for column in unexplained if is_named(column, _WEAK_LABEL_NAMES)]
    if len(flags) > 1 and set(named) <= set(flags):
        is_exclusive = all(
            sum(map(bool, map(as_flag, row))) == 1 for row in zip(*(cells[name] for name in flags), strict=True)
        )
        if is_exclusive and len(unexplained) == len(flags):
            return flags
        if not any(is_named(column, "label|target|class") for column in named):
            others = named or weak or [name for name in unexplained if name not in flags or _is_sparse(cells[name])]
            if others:
                raise ValueError(
                    f"{source} could have its label in {first_few(others)}, or in the one-hot columns "
                    f"{first_few(flags)}; pass --label-column {others[0]}, or --label-column one-hot"
                )
            return flags
    if any(is_named(column, "species|breed|category") for column in named):  # of something that may be ill
        named += [column for column in unexplained if is_named(column, _FINDINGS)]
    if weak and not named:
        named = [column for column in unexplained if not is_named(column, _BOOKKEEPING)]
    return [_only(source, "label", None, named or unexplained, columns)]


def _coordinates(cells: Cells, columns: list[str], flags: list[str]) -> list[str]:
    """The columns that give a place or a size."""
    numeric = [name for name in columns if all(is_blank(cell) or _is_number(cell) for cell in cells[name])]
    if len(columns) == 5 and all(map(str.isdecimal, columns)) and numeric == columns[1:]:
        return numeric  # A list with no header: the class, and then a box.
    found = [name for name in numeric if is_named(name, _COORDINATES)]
    if len(found) < 2 or set(found) <= set(flags):  # Classes may be called x and y, or left and top.
        return []
    is_y_the_label = found == columns and not any(is_named(name, "x") for name in found)
    return [name for name in found if not (is_y_the_label and is_named(name, "y"))]


def _is_number(cell: Any) -> bool:
    return as_number(str(cell)) is not None


def is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell)


def _is_sparse(cells: Sequence[Any]) -> bool:
    return 2 * sum(map(is_blank, cells)) >= len(cells)


def _holds_flags(cells: Sequence[Any]) -> bool:
    """Mostly, so that a stray cell is then named, and does not drop its class."""
    filled = [cell for cell in cells if not is_blank(cell)]
    others = [cell for cell in filled if as_flag(cell) is None]
    counts_higher = any(re.fullmatch(r"\d+(\.0)?", str(cell)) for cell in others)
    return 2 * len(others) < len(filled) and not counts_higher


def find_image_column(table: Table, options: ReadOptions) -> str:
    free = [
        name for name in table.columns if name not in (options.label_column, options.split_column, options.named_group)
    ]
    holding = table.image_columns()
    candidates = _usually_named(holding or free, IMAGE_NAMES) or holding
    return _only(table.name, "image", options.image_column, candidates, table.columns)


def find_label_column(table: Table, image: str) -> str:
    """By its name alone."""
    free = [name for name in table.columns if name not in (image, *table.image_columns())]
    return _label_columns(table.name, {name: [] for name in table.columns}, free, None)[0]


def find_id_column(table: Table, given: str | None) -> str | None:
    """Any of several will do, since `source` and `row` tell the rows apart."""
    return _if_any(table, "id", given, _usually_named(table.columns, _ID_NAMES)[:1])


def find_split_column(table: Table, given: str | None, taken: Collection[str | None]) -> str | None:
    """By its name, or with no header by its cells."""
    free = [name for name in table.columns if name not in taken]

    def names_splits(name: str) -> bool:
        cells = table.head.cells[name]
        return bool(cells) and all(split_named(str(cell)) for cell in cells)

    headless = [name for name in free if name.isdecimal() and len(free) > 1 and names_splits(name)]
    likely = _usually_named(free, _SPLIT_NAMES) or headless
    likely = [name for name in likely if not _holds_flags(table.head.cells[name])]  # A class may be called "set".
    return _if_any(table, "split", given, likely)


def _if_any(table: Table, role: str, given: str | None, candidates: list[str]) -> str | None:
    if given == "none" or (given is None and not candidates):
        return None
    return _only(table.name, role, given, candidates, table.columns)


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
