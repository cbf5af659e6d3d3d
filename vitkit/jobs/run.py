"""Run a job. Whoever computes the answers, this process alone writes them, and it holds the folder's lock."""

import logging
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, islice

from tqdm.auto import tqdm

from ..data.inputs.sources import Inputs
from ..heads.out_of_distribution import Drift
from ..inference.drivers import Driver
from ..support.buckets import AnyPath
from ..support.outputs import writing
from .cluster import joined_cluster
from .folder import FORMAT_VERSION, JobFolder, claimed
from .listing import Listing
from .parts import Chunk, PartWriter, Tally, part_files
from .ranges import Range, gaps, joined, total
from .ray_session import require_reachable
from .resuming import EarlierRun, model_identity
from .worker import chunks_of

logger = logging.getLogger("vitkit")


@dataclass(frozen=True)
class JobCounts:
    count: int  # of rows, with those that hold an error
    kept: int  # from an earlier run
    unreadable: int
    parts: int
    output: AnyPath


def run_job(
    driver: Driver, inputs: Inputs, output: AnyPath, resume: bool, overwrite: bool, address: str | None
) -> tuple[JobCounts, Drift]:
    if address:
        require_reachable(address)
    with claimed(output, [driver.model, *inputs.paths], resume, overwrite) as folder:
        settings, model = driver.settings(), model_identity(driver.model)
        record = {"format_version": FORMAT_VERSION, "settings": settings, "model": model}
        earlier = EarlierRun.of(folder.path, record) if resume else EarlierRun(folder.path)
        listing = Listing(folder.draft("inputs"), folder.draft("images"))
        with writing(folder.scratch):
            listing.write(tqdm(inputs.entries(), "listing", unit="file", leave=False, delay=2), earlier.arranged)
        earlier.compare(listing)
        record |= {"model_name": driver.model, "integer_ids": listing.has_integer_ids}
        with closing(_chunks(driver, listing, _missing(earlier.answered, listing), address)) as chunks:
            if overwrite and part_files(folder.path):
                first, waiting = _first_answers(chunks, output)
                folder.replace(record, listing, first)
                tally, kept = Tally(part_files(folder.path)), 0
            else:
                waiting = list(islice(chunks, 1))  # The model opens, so a mistake in the command changes nothing.
                folder.reopen()
                earlier.forget_errors()  # While the old listing still tells their positions.
                folder.note(record, listing)
                tally = Tally(part_files(folder.path))
                tally.ranges = earlier.answered  # A part of errors alone is gone, and with it other splits' rows.
                kept = tally.count
            if kept:
                logger.info(f"{kept:,} images in {output} are done already")
            _write(chain(waiting, chunks), folder, tally, listing.count)
        if missing := _missing(tally.ranges, listing):
            first_missing = listing.line_at(missing[0][0])["name"]
            raise OSError(
                f"{total(missing):,} images, such as {first_missing}, were out of reach, so {output} "
                "is not complete; check their drive or store, and run the command with --resume"
            )
        folder.finish()
    inputs.report_passed_over()
    if tally.unreadable:
        logger.warning(f"{tally.unreadable:,} of {tally.count:,} images could not be read")
    return JobCounts(tally.count, kept, tally.unreadable, len(part_files(output)), output), tally.drift


def _missing(done: list[Range], listing: Listing) -> list[Range]:
    return list(gaps(joined([*done, *listing.vacant]), listing.count))


def _chunks(
    driver: Driver, listing: Listing, missing: list[Range], address: str | None
) -> Generator[Chunk, None, None]:
    if address and missing:
        device = driver.speed.get("device") or ("cpu" if driver.settings()["--precision"] == "int8" else None)
        with joined_cluster(address, device) as cluster:
            yield from cluster.chunks(driver, listing, missing)
        return
    for gap in missing:
        yield from chunks_of(driver, listing.rows.inputs(listing.entries(*gap)), listing.has_integer_ids, *gap)


def _first_answers(chunks: Iterator[Chunk], output: AnyPath) -> tuple[Chunk, list[Chunk]]:
    """The first chunk that holds more than errors, and those before it."""
    failed: list[Chunk] = []
    for chunk in chunks:
        if chunk.answered:
            return chunk, failed
        failed.append(chunk)
    raise ValueError(f"no image could be read, so {output} was left as it was; check the data")


def _write(chunks: Iterator[Chunk], folder: JobFolder, tally: Tally, count: int) -> None:
    writer, done = PartWriter(folder.path, tally.count, folder.require_ours), total(tally.ranges)
    with tqdm(desc="answering", total=count, initial=done, unit="img", leave=False, delay=2) as bar:
        for chunk in _saving_on_failure(chunks, writer):
            tally.add(chunk)
            writer.add(chunk)
            bar.update(total(chunk.ranges))
    writer.save()


def _saving_on_failure(chunks: Iterator[Chunk], writer: PartWriter) -> Iterator[Chunk]:
    """Only while it waits for answers, when the writer is not halfway through a step."""
    try:
        yield from chunks
    except (Exception, KeyboardInterrupt):
        writer.save()
        raise
