"""Answer spans of a listing. The single process and each worker of a cluster run this same code."""

import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from ..data.inputs import Input, with_results
from ..heads.out_of_distribution import Drift
from ..image_reading import ImageError, UnreachableImage
from ..support.text import valid_unicode
from .listing import ListingReader, Span
from .tasks import Task

_CHUNK_SECONDS, _CHUNK_ROWS = 1, 1000


class Chunk(NamedTuple):
    """The rows of some positions."""

    start: int
    stop: int
    table: pa.Table
    drift: dict[str, Any]

    @property
    def answered(self) -> int:
        return int(self.table["error"].null_count)


@dataclass(frozen=True)
class Plan:
    task: Task
    listing: Path
    held: Path
    has_integer_ids: bool

    @property
    def schema(self) -> pa.Schema:
        key = pa.int64() if self.has_integer_ids else pa.string()
        origin = {"source": pa.string(), "row": pa.int64()}
        return pa.schema({"id": key, **self.task.columns, "error": pa.string(), **origin})


class Worker:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._drift = plan, Drift()
        self._stream = plan.task.open(self._drift)
        self._listing = ListingReader(plan.listing, plan.held)

    def chunks(self, span: Span) -> Iterator[Chunk]:
        """They come about once a second. They cover the span, but for listed files that are out of reach by now."""
        positions: deque[int] = deque()

        def inputs() -> Iterator[Input]:
            for position, each in self._listing.inputs(span):
                positions.append(position)
                yield each

        start, rows, since = span.start, list[dict[str, Any]](), time.monotonic()
        for each, result in with_results(inputs(), self._stream):
            position = positions.popleft()
            if isinstance(result, UnreachableImage) and isinstance(each.image, str) and each.stamp:
                if start < position:
                    yield self._chunk(start, position, rows)
                start, rows = position + 1, []
                continue
            rows.append(self._row(each, result))
            stop = position + 1
            if len(rows) == _CHUNK_ROWS or time.monotonic() - since > _CHUNK_SECONDS:
                yield self._chunk(start, stop, rows)
                start, rows, since = stop, [], time.monotonic()
        if start < span.stop:
            yield self._chunk(start, span.stop, rows)

    def _row(self, each: Input, result: dict[str, Any] | ImageError) -> dict[str, Any]:
        key = each.id if self._plan.has_integer_ids else valid_unicode(each.id)
        cells = {"error": valid_unicode(result)} if isinstance(result, ImageError) else result
        return {"id": key, "source": valid_unicode(each.source), "row": each.row, **cells}

    def _chunk(self, start: int, stop: int, rows: list[dict[str, Any]]) -> Chunk:
        return Chunk(start, stop, pa.Table.from_pylist(rows, self._plan.schema), self._drift.take_sums())
