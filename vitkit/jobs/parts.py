"""The Parquet files of a job. Each notes the positions that it covers, so the parts alone say what is done."""

import json
import re
import tempfile
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, cast

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ..heads.out_of_distribution import Drift
from ..support.answers import Answer
from ..support.buckets import AnyPath
from ..support.outputs import UNFINISHED, move, writing
from .listing import Key, key_of
from .ranges import Range, joined, without

DRAFT = f".{UNFINISHED}"  # `datasets` takes any file that is not hidden for a part.
SAVE_SECONDS = 5
FIRST_PART = "part-000000.parquet"
_FEWEST_ROWS, _MOST_ROWS, _MOST_BYTES = 1000, 50_000, 2**24
_NAME, _NOTE = re.compile(r"part-(\d+)\.parquet"), "vitkit"
_KEY_COLUMNS, _ANSWER_COLUMNS = ["id", "source", "row"], ["value", "interval", "predictions", "status", "error"]


class Chunk(NamedTuple):
    """The rows of some positions."""

    ranges: list[Range]
    table: pa.Table
    drift: dict[str, Any]  # its sums

    @property
    def answered(self) -> int:
        return int(self.table["error"].null_count)


def part_files(folder: AnyPath) -> list[AnyPath]:
    return sorted(file for file in folder.iterdir() if _NAME.fullmatch(file.name))


@contextmanager
def staged(target: AnyPath) -> Iterator[Path]:
    """Yield a hidden file to write, which then becomes the target in one step."""
    if isinstance(target, Path):
        draft = target.with_name(f"{DRAFT}-part")
        with writing(target):
            yield draft
            move(draft, target)
        return
    with tempfile.TemporaryDirectory() as scratch, writing(Path(scratch)):
        yield (draft := Path(scratch, "draft"))
        target.upload(draft)


@contextmanager
def _parquet(file: AnyPath) -> Iterator[pq.ParquetFile]:
    with file.open("rb") as content:
        yield pq.ParquetFile(content)


def _read(file: AnyPath, columns: list[str] | None = None) -> pa.Table:
    with _parquet(file) as part:
        return part.read(columns, use_threads=False)


@dataclass(frozen=True)
class StoredAnswers:
    """Those of a job, without any embeddings. Each loop reads them anew, a few at a time."""

    folder: AnyPath

    def __iter__(self) -> Iterator[Answer]:
        for file in part_files(self.folder):
            with _parquet(file) as part:
                for batch in part.iter_batches(_FEWEST_ROWS, columns=[*_KEY_COLUMNS, *_ANSWER_COLUMNS]):
                    for row in batch.to_pylist():
                        cells = {name: cell for name, cell in row.items() if cell is not None}
                        yield cast(Answer, {"path": str(row["id"]), **cells})


class Tally:
    """What some parts hold."""

    def __init__(self, files: Iterable[AnyPath] = ()) -> None:
        self.ranges: list[Range] = []
        self.count, self.unreadable, self.drift = 0, 0, Drift()
        for file in files:
            try:
                with _parquet(file) as part:
                    metadata = part.metadata
                note = json.loads(metadata.metadata[_NOTE.encode()])
            except (pa.ArrowException, KeyError, TypeError):
                raise ValueError(f"{file} is damaged, or is not as vitkit wrote it; delete it, and resume") from None
            self._add(map(tuple, note["ranges"]), metadata.num_rows, note["unreadable"], note["drift"])

    def add(self, chunk: Chunk) -> None:
        self._add(chunk.ranges, len(chunk.table), len(chunk.table) - chunk.answered, chunk.drift)

    def _add(self, ranges: Iterable[Range], count: int, unreadable: int, drift: dict[str, Any]) -> None:
        self.ranges = joined([*self.ranges, *ranges])
        self.count += count
        self.unreadable += unreadable
        self.drift.add_sums(drift)

    def note(self) -> str:
        sums = self.drift.take_sums()
        self.drift.add_sums(sums)
        return json.dumps({"ranges": self.ranges, "unreadable": self.unreadable, "drift": sums})


def failed_keys(folder: AnyPath) -> set[Key]:
    """Of the rows that hold an error."""
    files = (file for file in part_files(folder) if Tally([file]).unreadable)
    tables = (_read(file, [*_KEY_COLUMNS, "error"]).filter(pc.field("error").is_valid()) for file in files)
    return {key_of(row) for table in tables for row in table.to_pylist()}


def take_out(part: AnyPath, keys: Collection[Key], positions: Sequence[int]) -> None:
    """Rewrite a part without the rows of these keys, which are at these positions."""
    tally = Tally([part])
    ranges = without(tally.ranges, positions)
    if ranges == tally.ranges:
        return
    table = _read(part)
    table = table.filter([key_of(row) not in keys for row in table.select(_KEY_COLUMNS).to_pylist()])
    tally.ranges, tally.unreadable = ranges, 0
    if len(table):
        _write(part, table, tally)
    else:
        part.unlink()


def _write(part: AnyPath, table: pa.Table, tally: Tally) -> None:
    repeating = ["label", "status", "source"]
    with staged(part) as draft, pq.ParquetWriter(draft, table.schema, use_dictionary=repeating) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata({_NOTE: tally.note()})


class PartWriter:
    """The newest part is replaced by a longer one every few seconds. So a kill loses little, and files are few.

    It is full once it has as many rows as those before it, within limits. An earlier run's parts are left alone.
    """

    def __init__(self, folder: AnyPath, rows_before: int, before_saving: Callable[[], None]) -> None:
        self._folder, self._rows_before, self._before_saving = folder, rows_before, before_saving
        self._number = max((int(file.stem.removeprefix("part-")) + 1 for file in part_files(folder)), default=0)
        self._tables: list[pa.Table] = []
        self._tally, self._bytes = Tally(), 0
        self._saved_at, self._is_saved = -float("inf"), True

    def add(self, chunk: Chunk) -> None:
        self._tables.append(chunk.table)
        self._tally.add(chunk)
        self._bytes += chunk.table.nbytes
        self._is_saved, rows = False, self._tally.count
        is_full = rows >= min(max(self._rows_before, _FEWEST_ROWS), _MOST_ROWS) or self._bytes >= _MOST_BYTES
        if is_full or time.monotonic() - self._saved_at >= SAVE_SECONDS:
            self.save()
        if is_full:
            self._number, self._rows_before = self._number + 1, self._rows_before + rows
            self._tables, self._tally, self._bytes = [], Tally(), 0

    def save(self) -> None:
        if self._is_saved or not self._tally.count:  # `datasets` refuses a file with no rows.
            return
        self._before_saving()
        table = pa.concat_tables(self._tables).combine_chunks()
        _write(self._folder / f"part-{self._number:06}.parquet", table, self._tally)
        self._tables, self._saved_at, self._is_saved = [table], time.monotonic(), True
