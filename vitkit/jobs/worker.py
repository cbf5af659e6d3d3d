"""Answer a range of a listing. The single process and each worker of a cluster run this same code."""

from collections import deque
from collections.abc import Iterable, Iterator

from ..data.inputs import Input
from ..heads.out_of_distribution import Drift
from ..image_reading import UnreachableImage
from ..inference.answer_files import arrow_table, job_schema
from ..inference.drivers import Answered, Driver
from ..support.buckets import BucketPath
from .parts import Chunk
from .ranges import without


def chunks_of(
    driver: Driver, placed_inputs: Iterable[tuple[int, Input]], has_integer_ids: bool, start: int, stop: int
) -> Iterator[Chunk]:
    """One for each batch. They cover the range, but for listed files that are out of reach by now."""
    schema, drift, positions = job_schema(driver.keys, has_integer_ids), Drift(), deque[int]()

    def inputs() -> Iterator[Input]:
        for position, each in placed_inputs:
            positions.append(position)
            yield each

    done = start
    for batch in driver.run(inputs(), drift):
        placed = {positions.popleft(): each for each in batch}
        covered, done = (done, max(placed) + 1), max(placed) + 1
        away = [position for position, each in placed.items() if _is_out_of_reach(each)]
        rows = [each for each in batch if not _is_out_of_reach(each)]
        yield Chunk(without([covered], away), arrow_table(rows, schema), drift.take_sums())
    if done < stop:  # The last rows are of another split.
        yield Chunk([(done, stop)], schema.empty_table(), drift.take_sums())


def _is_out_of_reach(answered: Answered) -> bool:
    was_there = isinstance(answered.input.image, str | BucketPath) and answered.input.stamp is not None
    return was_there and isinstance(answered.outcome, UnreachableImage)
