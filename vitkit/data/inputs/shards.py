"""Tables that store their images. A file of them is listed as a shard, and read when its rows are needed."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import pyarrow as pa

from ..options import InputOptions
from ..tables.arrow import IMAGES_AT_ONCE, ArrowFile
from ..tables.table import Rows, Table
from . import Input, Roles, Shard
from .rows import inputs_of, wanted_rows


def stored_entries(table: Table, roles: Roles, options: InputOptions) -> Iterator[Input | Shard]:
    def pieces(columns: list[str]) -> Iterator[Rows]:
        return (wanted_rows(table, rows, roles.split, options.split) for rows in table.pieces(columns))

    if not isinstance(table, ArrowFile):
        yield from (each for rows in pieces(roles.names) for each in inputs_of(table.name, rows, roles))
    elif roles.split is None or any(pieces([roles.split])):
        kind = table.schema.field(roles.id).type if roles.id else pa.string()
        yield Shard(
            table.name,
            table.path,
            table.is_arrow,
            table.count,
            roles,
            has_integer_ids=pa.types.is_integer(kind) and kind != pa.uint64(),
            split=options.split if roles.split else None,
            stamp=table.stamp,
            first_row=table.first_row,
        )


class ShardReader:
    """It goes on from where it stopped, since the only way into a row group is from its start."""

    def __init__(self, shard: Shard) -> None:
        self.shard, self._file = shard, ArrowFile(name=shard.name, path=shard.path, is_arrow=shard.is_arrow)
        self._batches: Iterator[tuple[int, pa.RecordBatch]] | None = None
        self._held: tuple[int, Any] = 0, ()  # a batch, and its first row
        self._wanted = 0

    @property
    def group_edges(self) -> Iterator[int]:
        """The row after each row group."""
        return accumulate(self._file.group_sizes)

    def inputs(self, start: int, stop: int) -> Iterator[Input]:
        shard = self.shard
        while start < stop:
            batch = self._from(start).slice(0, min(stop - start, IMAGES_AT_ONCE))
            rows = Rows.counted(batch.to_pydict(), shard.first_row + start, len(batch))
            yield from inputs_of(shard.name, wanted_rows(self._file, rows, shard.roles.split, shard.split), shard.roles)
            start += len(batch)

    def _from(self, row: int) -> pa.RecordBatch:
        """The rest of the batch that holds the row."""
        (first, batch), self._wanted = self._held, row
        if self._batches is None or row < first:
            self._batches = self._file.batches(self.shard.roles.names, IMAGES_AT_ONCE, lambda end: end <= self._wanted)
            first, batch = 0, ()
        while row >= first + len(batch):
            try:
                first, batch = self._held = next(self._batches)
            except StopIteration:
                raise self._file.damaged(f"it has no row {row + 1}") from None
        return batch.slice(row - first)
