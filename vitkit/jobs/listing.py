"""A job's inputs, written down before it starts, a line for each file or shard. That gives every image a position."""

import hashlib
import json
import os
import pickle
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple

from ..data.inputs import Input, Roles, Shard
from ..data.inputs.shards import ShardReader
from ..support.buckets import AnyPath, BucketPath, is_in_bucket
from ..support.text import valid_unicode
from .ranges import Range

_LINES_A_MARK = 1024
Line = dict[str, Any]
Lines = Iterator[Line]
Key = tuple[str | None, Any]  # a table and a row, or None and a file's id


class ShardRows(NamedTuple):
    shard: Shard
    start: int
    stop: int


class RowReader:
    """It keeps the last shard open, since the next rows tend to go on in it."""

    _reader: ShardReader | None = None

    def reader(self, shard: Shard) -> ShardReader:
        if self._reader is None or self._reader.shard != shard:
            self._reader = ShardReader(shard)
        return self._reader

    def inputs(self, entries: Iterable[tuple[int, Input | ShardRows]]) -> Iterator[tuple[int, Input]]:
        """Each with its position."""
        for position, entry in entries:
            if isinstance(entry, Input):
                yield position, entry
                continue
            for each in self.reader(entry.shard).inputs(entry.start, entry.stop):
                yield position + (each.row or 0) - entry.shard.first_row - entry.start, each


@dataclass
class Listing:
    file: Path
    held: Path  # the images that were given in memory
    count: int = 0  # of positions. A row of another split has one too.
    has_integer_ids: bool = True
    vacant: list[Range] = field(default_factory=list)  # positions that no input has
    _marks: list[tuple[int, int]] = field(default_factory=list)  # a line's position and offset
    rows: RowReader = field(default_factory=RowReader)

    def write(self, entries: Iterable[Input | Shard], arranged: Callable[[Lines], Lines]) -> None:
        with self.file.open("wb") as file, self.held.open("wb") as images:
            lines = (_shard_line(each) if isinstance(each, Shard) else _input_line(each, images) for each in entries)
            for number, line in enumerate(arranged(lines)):
                if number % _LINES_A_MARK == 0:
                    self._marks.append((self.count, file.tell()))
                file.write(json.dumps(line).encode() + b"\n")
                if line["name"] is None:
                    self.vacant.append((self.count, self.count + size_of(line)))
                else:
                    self.has_integer_ids &= line.get("has_integer_ids", _fits_int64(line.get("id")))
                self.count += size_of(line)

    def entries(self, start: int, stop: int) -> Iterator[tuple[int, Input | ShardRows]]:
        """Each with its first position."""
        for position, line in self._lines(start, stop):
            if "rows" in line:
                shard, skipped = Shard(**line)._replace(roles=Roles(*line["roles"])), max(start - position, 0)
                yield position + skipped, ShardRows(shard, skipped, min(stop - position, shard.rows))
            else:
                yield position, self._input(line)

    def line_at(self, position: int) -> Line:
        return next(self._lines(position, position + 1))[1]

    def _lines(self, start: int, stop: int) -> Iterator[tuple[int, Line]]:
        mark = self._marks[bisect_right(self._marks, start, key=lambda mark: mark[0]) - 1]
        for position, line in read_lines(self.file, *mark):
            if position >= stop:
                return
            if position + size_of(line) > start:
                yield position, line

    def _input(self, line: Line) -> Input:
        if "held" not in line:
            path = line.pop("path", None)
            return Input(image=BucketPath(path) if is_in_bucket(path) else path, **line)
        with self.held.open("rb") as images:  # This run wrote it.
            images.seek(line.pop("held"))
            return Input(image=pickle.load(images), **line)


def read_lines(file: AnyPath, position: int = 0, offset: int = 0) -> Iterator[tuple[int, Line]]:
    """Each with its first position."""
    with file.open("rb") as lines:
        lines.seek(offset)
        for line in map(json.loads, lines):
            yield position, line
            position += size_of(line)


def size_of(line: Line) -> int:
    return int(line.get("rows", 1))


def vacancy(size: int) -> Line:
    """It keeps the positions of inputs that have gone, so that those after them keep theirs."""
    return {"name": None, "rows": size}


def key_of(cells: Mapping[str, Any]) -> Key:
    """Alike for an input's line and its row in a part."""
    source = valid_unicode(cells["source"])
    return source, cells["row"] if source else valid_unicode(cells["id"])


def _fits_int64(key: Any) -> bool:
    return type(key) is int and -(2**63) <= key < 2**63


def _shard_line(shard: Shard) -> Line:
    return shard._asdict() | {"roles": list(shard.roles)} | _file_cells(shard.path, shard.stamp)


def _input_line(each: Input, images: IO[bytes]) -> Line:
    line = each._asdict()
    image = line.pop("image")
    if image is None:
        return line
    if isinstance(image, str | BucketPath):
        return line | _file_cells(str(image), each.stamp)
    content, offset = pickle.dumps(image.read() if hasattr(image, "read") else image), images.tell()
    images.write(content)
    return line | {"held": offset, "stamp": hashlib.sha256(content).hexdigest()}


def _file_cells(path: str, stamp: str | None) -> dict[str, Any]:
    """A worker has another working folder."""
    if path.startswith("hf://") or is_in_bucket(path):
        return {"path": path, "stamp": stamp}
    found = file_stamp(path)
    return {"path": os.path.join(os.getcwd(), path), "stamp": found and (stamp or found)}  # noqa: PTH109, PTH118


def file_stamp(path: str) -> str | None:
    """None if this machine has no such file."""
    try:
        status = os.stat(path)  # noqa: PTH116  (pathlib is slow, on every file)
    except OSError:
        return None
    return f"{status.st_size} {status.st_mtime_ns}"
