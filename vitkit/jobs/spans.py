"""Cut a job into spans for the workers of a cluster. A span has all that its worker needs besides the store."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from ..data.inputs import Input
from .listing import Listing, ShardRows
from .pool import Pool
from .ranges import Range, total

_FEWEST_IMAGES, _MOST_ON_A_CORE, _MOST_ON_A_GPU = 8, 64, 2048
_SPANS_A_WORKER = 40  # At least, so that all finish at about the same time.
_SPANS_A_ROW_GROUP = 4  # A longer one would keep its worker busy while the others wait.


class Span(NamedTuple):
    start: int
    stop: int
    entries: list[tuple[int, Input | ShardRows]]  # each with its position


def span_size(gaps: list[Range], pool: Pool) -> int:
    share = total(gaps) // (max(pool.workers, 1) * _SPANS_A_WORKER)
    return min(max(share, _FEWEST_IMAGES), _MOST_ON_A_GPU if pool.gpus else _MOST_ON_A_CORE)


def spans_of(listing: Listing, gaps: Iterable[Range], size: int, is_shared: bool) -> Iterator[Span]:
    """This runs on the command's own machine. `is_shared` says whether the workers see that one's files.

    The only way into a row group is from its start. So one worker gets the whole of it, or else it is read here.
    """
    for start, stop in gaps:
        entries: list[tuple[int, Input | ShardRows]] = []
        for position, entry in _portable(listing, start, stop, size, is_shared):
            if entries and position - start >= size:
                yield Span(start, position, entries)
                start, entries = position, []
            entries.append((position, entry))
        yield Span(start, stop, entries)


def _portable(
    listing: Listing, start: int, stop: int, size: int, is_shared: bool
) -> Iterator[tuple[int, Input | ShardRows]]:
    for position, entry in listing.entries(start, stop):
        if isinstance(entry, Input):
            yield position, entry if is_shared else _with_content(entry)
            continue
        reader = listing.rows.reader(entry.shard)
        may_read_there = not entry.shard.is_arrow and (is_shared or "://" in entry.shard.path)
        edges = [entry.start, *(edge for edge in reader.group_edges if entry.start < edge < entry.stop), entry.stop]
        for first, last in pairwise(edges):
            group = position + first - entry.start, entry._replace(start=first, stop=last)
            if may_read_there and last - first <= _SPANS_A_ROW_GROUP * size:
                yield group
            else:
                yield from listing.rows.inputs([group])


def _with_content(each: Input) -> Input:
    with suppress(OSError):  # The worker then finds it out of reach too, and says so.
        if isinstance(each.image, str):
            return each._replace(image={"bytes": Path(each.image).read_bytes(), "path": each.image})
    return each
