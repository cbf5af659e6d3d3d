"""What a listing has to remember of each file, kept on the disk so that memory stays flat."""

import json
from collections.abc import Iterable
from typing import Any


class DiskIndex:
    """Values by key. Both are stored as JSON, since a file's name need not be valid Unicode."""

    def __init__(self, pairs: Iterable[tuple[str, Any]] = ()) -> None:
        import sqlite3  # One photo does without.

        self._database = sqlite3.connect("", check_same_thread=False)  # With no name, it is a temporary file.
        self._database.executescript("CREATE TABLE pairs (key, value); CREATE INDEX keys ON pairs (key)")
        self._add(pairs)

    def values(self, key: str, limit: int = 1) -> list[Any]:
        found = self._database.execute("SELECT value FROM pairs WHERE key = ? LIMIT ?", (json.dumps(key), limit))
        return [json.loads(value) for (value,) in found]

    def setdefault(self, key: str, value: Any) -> Any:
        if earlier := self.values(key):
            return earlier[0]
        self._add([(key, value)])
        return value

    def _add(self, pairs: Iterable[tuple[str, Any]]) -> None:
        self._database.executemany("INSERT INTO pairs VALUES (?, ?)", ([*map(json.dumps, pair)] for pair in pairs))

    def __del__(self) -> None:
        self._database.close()
