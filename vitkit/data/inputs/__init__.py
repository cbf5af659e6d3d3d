"""DATA as `predict` and `embed` read it: one image after another, each with its id, and in flat memory."""

from pathlib import Path
from typing import Any, NamedTuple

from ...support.buckets import AnyPath


class Input(NamedTuple):
    id: str | int | None
    name: str  # for people: the file's path, or else the id
    image: Any  # whatever `read_image` takes
    source: str | None = None  # the table that lists it,
    row: int | None = None  # and its row there, from 0
    error: str | None = None  # why a listed file was not found
    stamp: str | None = None  # changes with the content, where the file's time does not tell

    @classmethod
    def of_file(cls, path: str) -> "Input":
        return cls(path, path, path)


class Roles(NamedTuple):
    """The columns of a table that are read."""

    image: str
    id: str | None
    split: str | None

    @property
    def names(self) -> list[str]:
        return [name for name in dict.fromkeys(self) if name is not None]


class Shard(NamedTuple):
    """A Parquet or Arrow file that holds its images. It stands for its rows until they are needed."""

    name: str
    path: str  # or an address on the Hub, or in a bucket
    is_arrow: bool
    rows: int
    roles: Roles
    has_integer_ids: bool
    split: str | None  # that the rows must state, to be read
    stamp: str | None = None
    first_row: int = 0  # in the split of a dataset, which may have several files


def as_archived(entry: Input | Shard, content: Path, archive: AnyPath) -> Input | Shard:
    """What was unpacked into `content` is named as if the archive were a folder."""

    def shown(name: Any) -> Any:
        return name.replace(str(content), str(archive), 1) if isinstance(name, str) else name

    entry = entry._replace(name=shown(entry.name), stamp=content.name)  # That holds the archive's digest.
    return entry._replace(id=shown(entry.id), source=shown(entry.source)) if isinstance(entry, Input) else entry
