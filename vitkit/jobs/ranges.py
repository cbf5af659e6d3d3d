"""Sets of positions in a listing, as sorted ranges with no overlap."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence

Range = tuple[int, int]  # the first position, and the one after the last


def joined(ranges: Iterable[Range]) -> list[Range]:
    result: list[Range] = []
    for start, stop in sorted(ranges):
        if result and start < result[-1][1]:
            raise ValueError("two parts hold the same images; delete any that was copied in, and resume")
        result.append((result.pop()[0] if result and start == result[-1][1] else start, stop))
    return result


def gaps(ranges: Iterable[Range], count: int) -> Iterator[Range]:
    position = 0
    for start, stop in *ranges, (count, count):
        if position < start:
            yield position, start
        position = stop


def without(ranges: Iterable[Range], positions: Sequence[int]) -> list[Range]:
    """The positions are sorted."""
    result: list[Range] = []
    for start, stop in ranges:
        holes = positions[bisect_left(positions, start) : bisect_left(positions, stop)]
        result += zip([start, *(hole + 1 for hole in holes)], [*holes, stop], strict=True)
    return [(start, stop) for start, stop in result if start < stop]


def pieces(ranges: Iterable[Range], size: int) -> Iterator[list[Range]]:
    """With `size` positions in each but the last."""
    piece, room = list[Range](), size
    for start, stop in ranges:
        while stop - start >= room:
            yield [*piece, (start, start + room)]
            piece, start, room = [], start + room, size
        if start < stop:
            piece.append((start, stop))
            room -= stop - start
    if piece:
        yield piece


def overlaps(ranges: Sequence[Range], start: int, stop: int) -> bool:
    before = bisect_left(ranges, stop, key=lambda each: each[0])
    return before > 0 and ranges[before - 1][1] > start


def total(ranges: Iterable[Range]) -> int:
    return sum(stop - start for start, stop in ranges)
