"""A job's inputs, written down before it starts, a line for each file or shard. That gives every image a position."""

import hashlib
import json
import os
import pickle
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple

from ..data.inputs import Input, Roles, Shard
from ..data.inputs.shards import ShardReader

_LINES_A_MARK, _MOST_SAMPLES = 256, 20


class Span(NamedTuple):
    """Positions, and a place in the listing from which to reach them."""

    start: int
    stop: int
    position: int
    offset: int


@dataclass
class Listing:
    file: Path
    held: Path  # the images that were given in memory
    count: int = 0  # of positions. A row of another split has one too.
    has_integer_ids: bool = True
    samples: list[str] = field(default_factory=list)  # some of the files, from end to end
    _marks: list[tuple[int, int]] = field(default_factory=list)  # a line's position and offset

    @classmethod
    def write(cls, entries: Iterable[Input | Shard], file: Path, held: Path) -> "Listing":
        listing, spacing = cls(file.absolute(), held.absolute()), 1
        with file.open("wb") as lines, held.open("wb") as images:
            for number, entry in enumerate(entries):
                if number % _LINES_A_MARK == 0:
                    listing._marks.append((listing.count, lines.tell()))
                line = _shard_line(entry) if isinstance(entry, Shard) else _input_line(entry, images)
                lines.write(json.dumps(line).encode() + b"\n")
                listing.count += line.get("rows", 1)
                listing.has_integer_ids &= line.get("has_integer_ids", _fits_int64(line.get("id")))
                if number % spacing == 0 and os.path.isfile(line.get("path", "")):  # noqa: PTH113
                    listing.samples.append(line["path"])
                if len(listing.samples) == 2 * _MOST_SAMPLES:
                    listing.samples, spacing = listing.samples[::2], 2 * spacing
        return listing

    def span(self, start: int, stop: int) -> Span:
        return Span(start, stop, *self._marks[bisect_right(self._marks, start, key=lambda mark: mark[0]) - 1])

    def first_change(self, earlier: Path, stop: int) -> str | None:
        """How the inputs before that position differ from those of an earlier listing."""
        position = 0
        with earlier.open("rb") as old_lines, self.file.open("rb") as new_lines:
            while position < stop:
                old, new = json.loads(old_lines.readline()), json.loads(new_lines.readline() or "{}")
                if old["name"] != new.get("name"):
                    return f"{new['name']} now comes where {old['name']} did" if new else f"{old['name']} is gone"
                if old["stamp"] != new["stamp"]:
                    return f"{old['name']} has been modified"
                if any(old[key] != new.get(key) for key in old.keys() - {"path", "held", "error"}):
                    return f"{old['name']} has another id, row or column"
                position += old.get("rows", 1)
        return None


def _fits_int64(key: Any) -> bool:
    return type(key) is int and -(2**63) <= key < 2**63


def _shard_line(shard: Shard) -> dict[str, Any]:
    return shard._asdict() | _file_cells(shard.path, shard.stamp)


def _input_line(each: Input, images: IO[bytes]) -> dict[str, Any]:
    line = each._asdict()
    image = line.pop("image")
    if image is None:
        return line
    if isinstance(image, str):
        return line | _file_cells(image, each.stamp)
    content, offset = pickle.dumps(image.read() if hasattr(image, "read") else image), images.tell()
    images.write(content)
    return line | {"held": offset, "stamp": hashlib.sha256(content).hexdigest()}


def _file_cells(path: str, stamp: str | None) -> dict[str, Any]:
    """A worker has another working folder."""
    if path.startswith("hf://"):
        return {"path": path, "stamp": stamp}
    try:
        status = os.stat(path)  # noqa: PTH116  (pathlib is slow, on every file)
        stamp = stamp or f"{status.st_size} {status.st_mtime_ns}"
    except OSError:
        stamp = None
    return {"path": os.path.join(os.getcwd(), path), "stamp": stamp}  # noqa: PTH109, PTH118


class ListingReader:
    def __init__(self, file: Path, held: Path) -> None:
        self._file, self._held = file, held
        self._shard: ShardReader | None = None

    def inputs(self, span: Span) -> Iterator[tuple[int, Input]]:
        """Each with its position."""
        position = span.position
        with self._file.open("rb") as lines:
            lines.seek(span.offset)
            while position < span.stop:
                line = json.loads(lines.readline())
                end = position + line.get("rows", 1)
                if end > span.start and "rows" in line:
                    rows = self._rows(line, max(span.start - position, 0), min(span.stop, end) - position)
                    yield from ((position + row, each) for row, each in rows)
                elif end > span.start:
                    yield position, self._input(line)
                position = end

    def _rows(self, line: dict[str, Any], start: int, stop: int) -> Iterator[tuple[int, Input]]:
        shard = Shard(**line)._replace(roles=Roles(*line["roles"]))
        if self._shard is None or self._shard.shard != shard:
            self._shard = ShardReader(shard)
        return (((each.row or 0) - shard.first_row, each) for each in self._shard.inputs(start, stop))

    def _input(self, line: dict[str, Any]) -> Input:
        if "held" not in line:
            return Input(image=line.pop("path", None), **line)
        with self._held.open("rb") as images:  # This run wrote it.
            images.seek(line.pop("held"))
            return Input(image=pickle.load(images), **line)
