"""Find the files of a table that comes in pieces. What has to be remembered is kept on the disk."""

import json
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from ..files import walk_images
from ..options import InputOptions
from ..splits import Claim
from ..tables.addresses import FileFinder, require_one_claim
from . import Input


class _DiskIndex(Mapping[str, list[str]]):
    """SQLite keeps a database with no name in a temporary file, and a little of it in memory."""

    def __init__(self, pairs: Iterable[tuple[str, str]] = ()) -> None:
        self._database = sqlite3.connect("", check_same_thread=False)
        self._database.executescript("CREATE TABLE pairs (key, value); CREATE INDEX keys ON pairs (key)")
        for key, value in pairs:
            self.add(key, value)

    def add(self, key: str, value: str) -> None:
        """As JSON, since a file's name need not be valid Unicode."""
        self._database.execute("INSERT INTO pairs VALUES (?, ?)", (json.dumps(key), json.dumps(value)))

    def __getitem__(self, key: str) -> list[str]:
        rows = self._database.execute("SELECT value FROM pairs WHERE key = ?", (json.dumps(key),)).fetchall()
        if not rows:
            raise KeyError(key)
        return [json.loads(value) for (value,) in rows]

    def __iter__(self) -> Iterator[str]:
        return (json.loads(key) for (key,) in self._database.execute("SELECT DISTINCT key FROM pairs"))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __del__(self) -> None:
        self._database.close()


class TableFinder(FileFinder):
    """A file that is not found is its row's error. If none of the first piece is, the table is at fault."""

    def __init__(self, source: str, folder: Path, options: InputOptions) -> None:
        super().__init__(Path(options.image_folder or folder), {}, is_sole_place=bool(options.image_folder))
        self._source, self._claimed, self._has_found = source, _DiskIndex(), False

    def located(self, inputs: list[Input], splits: list[str]) -> Iterator[Input]:
        addresses = ["" if each.image is None else str(each.image).strip() for each in inputs]
        found = self._matches(addresses, splits)
        if not (self._has_found or any(paths for paths, _ in found)):
            self._move_next_door(inputs[0], addresses, splits)
            found = self._matches(addresses, splits)
        self._has_found = True
        for each, address, (paths, claim) in zip(inputs, addresses, found, strict=True):
            if len(paths) == 1:
                self._claim(each, paths[0], claim)
                yield each._replace(name=paths[0], image=paths[0])
            else:
                yield each._replace(image=None, error=str(self._fault(self._place(each), [address], paths)))

    def _move_next_door(self, first: Input, addresses: list[str], splits: list[str]) -> None:
        neighbour = None if self.is_sole_place or self._index else self._next_door(addresses, splits)
        if neighbour is None:
            raise self._fault(self._place(first), addresses, [])
        self.folder = neighbour.folder
        for cached in "_index", "_folder_names", "_uploaded_names":
            vars(self).pop(cached, None)

    def _claim(self, each: Input, file: str, claim: Claim) -> None:
        if earlier := self._claimed.get(file):
            require_one_claim(self._place(each), file, claim, Claim(*json.loads(earlier[0])))
        else:
            self._claimed.add(file, json.dumps(claim))

    def _place(self, each: Input) -> str:
        return f"row {(each.row or 0) + 1} of {self._source}"

    @property
    def _files(self) -> Iterable[str]:
        return walk_images(str(self.folder), {})

    def _indexed(self, pairs: Iterable[tuple[str, str]]) -> Mapping[str, list[str]]:
        return _DiskIndex(pairs)
