"""Read Parquet and Arrow files a few rows at a time. `datasets` would hold a whole row group, however large."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ...support.image_files import begins_as_image
from ..options import InputOptions
from ..tables.addresses import holds_paths
from . import Input, Shard
from .rows import PIECE, find_roles, input_of, is_wanted, table_inputs

_IMAGES_AT_ONCE, _BUFFER = 32, 2**22


def shard_entries(
    name: str, path: str, split: str | None, options: InputOptions, is_arrow: bool = False
) -> Iterator[Input | Shard]:
    """The file itself if it holds its images, or else the files that it lists."""
    with _reading(name):
        schema, rows = _described(path, is_arrow)
        if not rows:
            return
        holding = _holding_images(schema)
        roles = find_roles(name, schema.names, holding or _holding_paths(path, is_arrow, schema), options)
        if roles.image not in holding:
            pieces = (batch.to_pydict() for _, batch in _batches(path, is_arrow, roles.names, PIECE))
            yield from table_inputs(name, pieces, Path() if _is_remote(path) else Path(path).parent, split, options)
            return
        splits = [split] if roles.split is None else _distinct(path, is_arrow, roles.split)
        if any(is_wanted(each, options.split) for each in splits):
            kind = schema.field(roles.id).type if roles.id else pa.string()
            is_integer = pa.types.is_integer(kind) and kind != pa.uint64()
            yield Shard(name, path, is_arrow, rows, roles, is_integer, options.split if roles.split else None)


def with_images(files: list[Path]) -> list[Path]:
    """Those that hold images. A damaged one beside them is kept, so that reading it says so."""
    holding = {file: _holds_images(str(file)) for file in files}
    return [file for file, holds in holding.items() if holds is not False] if any(holding.values()) else []


def _holds_images(path: str) -> bool | None:
    """None if the file is damaged. Bytes may also be a hash or a shape."""
    try:
        columns = _holding_images(_described(path, False)[0])
        batches = islice(_batches(path, False, columns, _IMAGES_AT_ONCE), 1) if columns else ()
        cells = [cell for _, batch in batches for name in columns for cell in batch[name].to_pylist()]
    except pa.ArrowException:
        return None
    contents = (cell["bytes"] if isinstance(cell, dict) else cell for cell in cells)
    return any(isinstance(content, bytes) and begins_as_image(io.BytesIO(content)) for content in contents)


def row_count(path: str, is_arrow: bool) -> int:
    return _described(path, is_arrow)[1]


class ShardReader:
    """It goes on from where it stopped, since the only way into a row group is from its start."""

    def __init__(self, shard: Shard) -> None:
        self.shard = shard
        self._batches: Iterator[tuple[int, pa.RecordBatch]] | None = None
        self._held: tuple[int, Any] = 0, ()  # a batch, and its first row
        self._wanted = 0

    def inputs(self, start: int, stop: int) -> Iterator[Input]:
        shard = self.shard
        with _reading(shard.name):
            while start < stop:
                cells = self._from(start).slice(0, min(stop - start, _IMAGES_AT_ONCE)).to_pylist()
                for row, each in enumerate(cells, shard.first_row + start):
                    if shard.roles.split is None or is_wanted(str(each[shard.roles.split]), shard.split):
                        yield input_of(shard.name, row, each, shard.roles)
                start += len(cells)

    def _from(self, row: int) -> pa.RecordBatch:
        """The rest of the batch that holds the row."""
        shard, (first, batch), self._wanted = self.shard, self._held, row
        if self._batches is None or row < first:
            self._batches = _batches(shard.path, shard.is_arrow, shard.roles.names, _IMAGES_AT_ONCE, self)
            first, batch = 0, ()
        while row >= first + len(batch):
            first, batch = self._held = next(self._batches)
        return batch.slice(row - first)

    def skips(self, end: int) -> bool:
        """Whether the rows before `end` are of no use to it now."""
        return end <= self._wanted


def _batches(
    path: str, is_arrow: bool, columns: list[str], size: int, reader: ShardReader | None = None
) -> Iterator[tuple[int, pa.RecordBatch]]:
    """Each with the number of its first row. An Arrow file's batches are as they were written."""
    first = 0
    with _opened(path) as file:
        if is_arrow:
            for batch in pa.ipc.open_stream(file):
                yield first, batch.select(columns)
                first += len(batch)
            return
        parquet = pq.ParquetFile(file, buffer_size=_BUFFER, pre_buffer=False)
        for group in range(parquet.num_row_groups):
            end = first + parquet.metadata.row_group(group).num_rows
            if reader is None or not reader.skips(end):
                for batch in parquet.iter_batches(size, [group], columns, use_threads=False):
                    yield first, batch
                    first += len(batch)
                    if reader and reader.skips(end):
                        break
            first = end


def _described(path: str, is_arrow: bool) -> tuple[pa.Schema, int]:
    with _opened(path) as file:
        if is_arrow:
            stream = pa.ipc.open_stream(file)
            return stream.schema, sum(map(len, stream))
        parquet = pq.ParquetFile(file)
        return parquet.schema_arrow, parquet.metadata.num_rows


def _holding_images(schema: pa.Schema) -> list[str]:
    def is_image(kind: pa.DataType) -> bool:
        if pa.types.is_struct(kind):
            return kind.get_field_index("bytes") >= 0
        return kind in (pa.binary(), pa.large_binary(), pa.binary_view())

    return [field.name for field in schema if is_image(field.type)]


def _holding_paths(path: str, is_arrow: bool, schema: pa.Schema) -> list[str]:
    _, batch = next(_batches(path, is_arrow, schema.names, 100))
    return [name for name, cells in batch.slice(0, 100).to_pydict().items() if holds_paths(cells)]


def _distinct(path: str, is_arrow: bool, column: str) -> Any:
    return (str(cell) for _, batch in _batches(path, is_arrow, [column], PIECE) for cell in set(batch[0].to_pylist()))


def _is_remote(path: str) -> bool:
    return path.startswith("hf://")


def _opened(path: str) -> Any:
    """Not mapped into memory, where it would count as ours."""
    if not _is_remote(path):
        return pa.OSFile(path)
    from huggingface_hub import HfFileSystem

    return HfFileSystem().open(path, "rb", cache_type="none")


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, StopIteration) as error:
        raise ValueError(f"{name} is not a whole Parquet or Arrow file ({error}); restore it") from error
