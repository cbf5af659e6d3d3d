"""Tables whose cells have no types: a manifest, with a row for each image file, and a DataFrame."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any

from PIL import Image

from ...image_reading import is_array
from ...support.text import first_few
from ..options import ReadOptions
from ..splits import Split, split_mentioned
from .addresses import holds_paths
from .reviews import settle_review
from .table import Rows, Table
from .text_tables import read_in_pieces, read_whole
from .workbooks import WORKBOOK_SUFFIXES, read_workbook

TABLE_SUFFIXES = ".csv", ".tsv", ".jsonl", ".ndjson"
OTHER_SUFFIXES = *WORKBOOK_SUFFIXES, ".txt", ".json", ".xml"  # These are more often notes.
MANIFEST_SUFFIXES = *TABLE_SUFFIXES, *OTHER_SUFFIXES


@dataclass(kw_only=True)
class Manifest(Table):
    """It can be read once. For `whole`, its content must be one piece."""

    content: Iterable[Rows]
    options: ReadOptions

    @cached_property
    def _unread(self) -> Iterator[Rows]:
        first = 0
        for rows in filter(len, self.content):
            yield settle_review(replace(rows, numbers=range(first, first + len(rows))), self.options)
            first += len(rows)
        if not first:
            raise ValueError(f"{self.name} lists no images; it needs a row for each")

    @cached_property
    def head(self) -> Rows:
        return next(self._unread)

    def image_columns(self) -> list[str]:
        return [name for name, cells in self.head.cells.items() if holds_paths(cells[:100]) or _holds_images(cells)]

    def stores(self, column: str) -> bool:
        return _holds_images(self.head.cells[column])

    def pieces(self, columns: list[str]) -> Iterator[Rows]:
        for rows in chain([self.head], self._unread):
            absent = {name: [None] * len(rows) for name in columns}  # A line of JSON may lack a key.
            yield replace(rows, cells=absent | rows.cells)

    def whole(self, image: str, others: list[str]) -> tuple[Rows, Split | None]:
        return self.head, Split.unlabelled(self.head.cells[image]) if self.stores(image) else None


def manifest_tables(path: Path, split: str | None, options: ReadOptions, for_labels: bool) -> Iterator[Table]:
    """The file, or each sheet of it. Labels are read from all the rows at once."""
    manifest = partial(Manifest, name=str(path), file=path, folder=path.parent, split=split, options=options)
    if path.suffix.lower() not in WORKBOOK_SUFFIXES:
        yield manifest(content=[read_whole(path, options)] if for_labels else read_in_pieces(path, options))
    elif len(sheets := read_workbook(path, options)) == 1:
        yield manifest(content=sheets.values())
    elif for_labels and not all(map(split_mentioned, sheets)):
        raise ValueError(
            f"{path} lists images on several sheets ({first_few(sheets)}); "
            "keep one, or name them train, validation and test"
        )
    else:
        for name, rows in sheets.items():
            yield manifest(name=f"{path} ({name})", split=split_mentioned(name), content=[rows])


def _holds_images(cells: Sequence[Any]) -> bool:
    first: Any = next((cell for cell in cells if cell is not None), None)
    encoded = isinstance(first, bytes) or (isinstance(first, dict) and "bytes" in first)
    return encoded or isinstance(first, Image.Image) or (is_array(first) and first.ndim > 1)
