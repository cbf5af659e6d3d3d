"""Tables whose columns have types, and the Parquet and Arrow files among them.

Files are read a few rows at a time. `datasets` would hold a whole row group, however large, and is slow to import.
"""

import io
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ...support.buckets import BucketPath, is_in_bucket
from ...support.image_files import begins_as_image
from ..splits import Split
from .addresses import holds_paths
from .table import PIECE, Cells, Rows, Table

IMAGES_AT_ONCE, _BUFFER = 32, 2**22


class TypedTable(Table):
    first_row = 0  # in the split of a dataset, which may have several files

    @property
    @abstractmethod
    def schema(self) -> pa.Schema: ...

    @abstractmethod
    def raw_cells(self, columns: list[str], size: int) -> Iterator[Cells]:
        """`size` rows at a time."""

    @abstractmethod
    def _with_references(self, image: str, others: list[str]) -> tuple[Rows, Split]: ...

    @property
    def columns(self) -> list[str]:
        return list(self.schema.names)

    @cached_property
    def head(self) -> Rows:
        """Columns of lists and images are left empty, since they may be large. So are those of class ids."""
        plain = [name for name in self.columns if not (self.stores(name) or self.class_names(name))]
        cells = next(self.raw_cells(plain, PIECE), {}) if plain else {}
        return Rows({name: cells.get(name, []) for name in self.columns}, ())

    @property
    def marks_objects(self) -> bool:
        return "objects" in self.columns and "bbox" in str(self.schema.field("objects").type)

    def image_columns(self) -> list[str]:
        encoded = [field.name for field in self.schema if _is_encoded(field.type)]
        return encoded or [name for name, cells in self.head.cells.items() if holds_paths(cells[:100])]

    def stores(self, column: str) -> bool:
        kind = self.schema.field(column).type
        return _is_encoded(kind) or pa.types.is_nested(kind) or isinstance(kind, pa.BaseExtensionType)

    def pieces(self, columns: list[str]) -> Iterator[Rows]:
        first = self.first_row
        for cells in self.raw_cells(columns, IMAGES_AT_ONCE if any(map(self.stores, columns)) else PIECE):
            yield Rows.counted(cells, first, len(cells[columns[0]]))
            first += len(cells[columns[0]])

    def whole(self, image: str, others: list[str]) -> tuple[Rows, Split | None]:
        return self._with_references(image, others) if self.stores(image) else (self._read([image, *others]), None)

    def class_names(self, column: str) -> list[str] | None:
        """Of a ClassLabel column of `datasets`, or one of lists of them."""
        kind = self._features[column] if b"huggingface" in (self.schema.metadata or {}) else None
        return getattr(getattr(kind, "feature", kind), "names", None)

    @cached_property
    def _features(self) -> Any:
        from datasets import Features

        return Features.from_arrow_schema(self.schema)

    def _read(self, columns: list[str]) -> Rows:
        """Small columns in full."""
        cells: Cells = {name: [] for name in columns}
        for piece in self.raw_cells(list(cells), 10 * PIECE) if columns else ():
            for name in cells:
                cells[name] += piece[name]
        return Rows.counted(cells, 0, max(map(len, cells.values()), default=0))


@dataclass(kw_only=True)
class ArrowFile(TypedTable):
    path: str  # or an address on the Hub, or in a bucket
    is_arrow: bool = False  # or else Parquet
    is_streamed: bool = False
    first_row: int = 0
    stamp: str | None = None  # changes with the content, where the file's time does not tell

    @cached_property
    def _outline(self) -> tuple[pa.Schema, list[int]]:
        """With the length of each row group or batch."""
        with self._opened() as file:
            if self.is_arrow:
                stream = pa.ipc.open_stream(file)
                return stream.schema, list(map(len, stream))
            parquet = pq.ParquetFile(file)
            groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
            return parquet.schema_arrow, [group.num_rows for group in groups]

    @property
    def schema(self) -> pa.Schema:
        return self._outline[0]

    @property
    def group_sizes(self) -> list[int]:
        return self._outline[1]

    @property
    def count(self) -> int:
        return sum(self.group_sizes)

    @property
    def is_empty(self) -> bool:
        return not self.count

    def raw_cells(self, columns: list[str], size: int) -> Iterator[Cells]:
        return (batch.to_pydict() for _, batch in self.batches(columns, size) if len(batch))

    def batches(
        self, columns: list[str], size: int, skips: Callable[[int], bool] = lambda end: False
    ) -> Iterator[tuple[int, pa.RecordBatch]]:
        """Each with its first row. `skips` says if the rows before `end` are of no use. Arrow keeps its own size."""
        first = 0
        with self._opened() as file:
            if self.is_arrow:
                for batch in pa.ipc.open_stream(file):
                    yield first, batch.select(columns)
                    first += len(batch)
                return
            parquet = pq.ParquetFile(file, buffer_size=_BUFFER, pre_buffer=False)
            for group in range(parquet.num_row_groups):
                end = first + parquet.metadata.row_group(group).num_rows
                batches = parquet.iter_batches(size, [group], columns, use_threads=False)
                while not skips(end) and (batch := next(batches, None)) is not None:
                    yield first, batch
                    first += len(batch)
                first = end

    def holds_images(self) -> bool | None:
        """None if the file is damaged. Bytes may also be a hash or a shape."""
        try:
            columns = [field.name for field in self.schema if _is_encoded(field.type)]
            first = next(self.raw_cells(columns, IMAGES_AT_ONCE), {}) if columns else {}
        except ValueError:
            return None
        contents = (cell["bytes"] if isinstance(cell, dict) else cell for cells in first.values() for cell in cells)
        return any(isinstance(content, bytes) and begins_as_image(io.BytesIO(content)) for content in contents)

    def _with_references(self, image: str, others: list[str]) -> tuple[Rows, Split]:
        """Parquet cannot give one row by itself, so it is streamed by row groups, or copied to Arrow."""
        if not self.is_streamed:
            from .hub_datasets import copied_images

            return self._read(others), copied_images(Path(self.path), image, self.name)
        counts = self.group_sizes
        groups = [_RowGroup(self, image, self.name, first) for first in accumulate(counts[:-1], initial=0)]
        return self._read(others), Split.of_streams(groups, counts)

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        """Not mapped into memory, where it would count as ours."""
        try:
            if self.path.startswith("hf://"):
                from huggingface_hub import HfFileSystem

                file = HfFileSystem().open(self.path, "rb", cache_type="none")
            elif is_in_bucket(self.path):
                file = BucketPath(self.path).open_raw()
            else:
                file = pa.OSFile(self.path)
            with file:
                yield file
        except pa.ArrowException as error:
            raise self.damaged(error) from error

    def damaged(self, cause: object) -> ValueError:
        return ValueError(f"{self.name} is not a whole Parquet or Arrow file ({cause}); restore it")


@dataclass
class _RowGroup:
    """A file's images from the start of a row group on."""

    table: ArrowFile
    column: str
    name: str
    first_row: int

    def __iter__(self) -> Iterator[Any]:
        batches = self.table.batches([self.column], IMAGES_AT_ONCE, skips=lambda end: end <= self.first_row)
        return (image for _, batch in batches for image in batch[0].to_pylist())


def _is_encoded(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return kind in (pa.binary(), pa.large_binary(), pa.binary_view())
