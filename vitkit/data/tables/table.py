"""A table gives its rows a piece at a time. A manifest is one, and so are a DataFrame, a Parquet file and a dataset."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from ...support.text import first_few
from ..splits import Split

PIECE = 1000  # rows
Cells = dict[str, list[Any]]  # by column


class Verdicts(NamedTuple):
    """What a person made of some rows on the review page."""

    checked: set[int]  # the rows' numbers
    dropped: list[str]  # the addresses of those that are gone
    unlabelled: list[str]  # and of the new photos that nobody has decided on
    has_repeats: bool  # Two manifests were joined end to end.


@dataclass(frozen=True)
class Rows:
    """Some of a table's rows, or all of them."""

    cells: Cells
    lines: Sequence[int]  # where each is, for a person
    unit: str = "line"  # what `lines` counts
    numbers: Sequence[int] = ()  # each one's place in its table, from 0
    label_columns: Sequence[str] = ()  # if the format tells
    may_lack_labels: bool = False  # A blank label is the format's way to say that nobody has given one.
    guessed_encoding: str | None = None
    review: Verdicts | None = None

    @classmethod
    def counted(cls, cells: Cells, first: int, count: int) -> "Rows":
        return cls(cells, range(first + 1, first + count + 1), "row", range(first, first + count))

    def __len__(self) -> int:
        return len(self.lines)

    def select(self, indices: Sequence[int]) -> "Rows":
        def chosen(values: Sequence[Any]) -> list[Any]:
            return [values[index] for index in indices]

        cells = {name: chosen(column) for name, column in self.cells.items()}
        return replace(self, cells=cells, lines=chosen(self.lines), numbers=chosen(self.numbers))


@dataclass(kw_only=True)
class Table(ABC):
    name: str  # for people, and the `source` of an answer
    file: Path | None = None
    folder: Path = Path()  # where its paths start from
    split: str | None = None  # that its source gives to all of it, in the source's own word

    @property
    @abstractmethod
    def head(self) -> Rows:
        """The first rows, by which the columns are told apart."""

    @abstractmethod
    def image_columns(self) -> list[str]:
        """Those that hold images, or their paths."""

    @abstractmethod
    def stores(self, column: str) -> bool:
        """Whether the column holds the images themselves."""

    @abstractmethod
    def pieces(self, columns: list[str]) -> Iterator[Rows]:
        """Every row, with at least these columns."""

    @abstractmethod
    def whole(self, image: str, others: list[str]) -> tuple[Rows, Split | None]:
        """All the rows at once. If it `stores` their images, those come apart, as references."""

    @property
    def columns(self) -> list[str]:
        return list(self.head.cells)

    @property
    def is_empty(self) -> bool:
        """As a shard may be, which is no fault."""
        return False

    @property
    def marks_objects(self) -> bool:
        """As a detection set on the Hub does."""
        return False

    def class_names(self, column: str) -> list[str] | None:
        """If the table states them."""
        return None

    def named(self, column: str, cells: list[Any]) -> list[Any]:
        """Cells of a column, with names for any class ids, and None for the id -1."""
        names = self.class_names(column)
        return [_class_name(cell, names) for cell in cells] if names else cells

    def place(self, rows: Rows, index: int) -> str:
        """For a message."""
        line = f"{rows.unit} {rows.lines[index]}"
        return f"{line} of {self.name}" if rows.unit == "row" else f"{self.name} {line}"


def _class_name(cell: Any, names: list[str]) -> Any:
    if isinstance(cell, list):
        return [_class_name(each, names) for each in cell]
    if cell is not None and cell >= len(names):
        raise ValueError(f"the class id {cell} has no name among {first_few(names)}; correct the dataset's ClassLabel")
    return None if cell is None or cell < 0 else names[cell]
