"""Run a job. Whoever computes the answers, this process alone writes them, and it holds the folder's lock."""

import logging
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from tqdm.auto import tqdm

from ..data.inputs.sources import Inputs
from ..heads.out_of_distribution import Drift
from ..inference.runners import Runner
from ..support.outputs import writing
from . import cluster
from .folder import FORMAT_VERSION, claimed
from .listing import Listing
from .parts import Chunk, PartWriter, Progress, part_files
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
    output: Path


def run_job(
    runner: Runner, inputs: Inputs, output: Path, resume: bool, overwrite: bool, address: str | None
) -> tuple[JobCounts, Drift]:
    if address:
        require_reachable(address)
    with claimed(output, [runner.model, *inputs.paths], resume, overwrite) as folder:
        settings, model = runner.settings(), model_identity(runner.model)
        record = {"format_version": FORMAT_VERSION, "settings": settings, "model": model}
        earlier = EarlierRun.of(folder.path, record) if resume else EarlierRun(folder.path)
        listing = Listing(folder.draft("inputs"), folder.draft("images"))
        with writing(output):
            listing.write(tqdm(inputs.entries(), "listing", unit="file", leave=False, delay=2), earlier.arranged)
        earlier.compare(listing)
        record |= {"model_name": runner.model, "integer_ids": listing.has_integer_ids}
        with closing(_chunks(runner, listing, _missing(earlier.answered, listing), address)) as chunks:
            if overwrite and part_files(folder.path):
                first, waiting = _first_answers(chunks, output)
                folder.replace(record, listing, first)
                progress, kept = Progress(part_files(folder.path)), 0
            else:
                waiting = list(islice(chunks, 1))  # The model opens, so a mistake in the command changes nothing.
                folder.reopen()
                earlier.forget_errors()  # While the old listing still tells their positions.
                folder.note(record, listing)
                progress = Progress(part_files(folder.path))
                progress.ranges = earlier.answered  # A part of errors alone is gone, and with it other splits' rows.
                kept = progress.count
            if kept:
                logger.info(f"{kept:,} images in {output} are done already")
            _write(chain(waiting, chunks), folder.path, progress, listing.count)
        if missing := _missing(progress.ranges, listing):
            first_missing = listing.line_at(missing[0][0])["name"]
            raise OSError(
                f"{total(missing):,} images, such as {first_missing}, were out of reach, so {output} "
                "is not complete; check their drive, and run the command with --resume"
            )
        folder.finish()
    inputs.report_passed_over()
    if progress.unreadable:
        logger.warning(f"{progress.unreadable:,} of {progress.count:,} images could not be read")
    return JobCounts(progress.count, kept, progress.unreadable, len(part_files(output)), output), progress.drift


def _missing(done: list[Range], listing: Listing) -> list[Range]:
    return list(gaps(joined([*done, *listing.vacant]), listing.count))


def _chunks(
    runner: Runner, listing: Listing, missing: list[Range], address: str | None
) -> Generator[Chunk, None, None]:
    if address and missing:
        yield from cluster.chunks(address, runner, listing, missing)
        return
    for gap in missing:
        yield from chunks_of(runner, listing, *gap)


def _first_answers(chunks: Iterator[Chunk], output: Path) -> tuple[Chunk, list[Chunk]]:
    """The first chunk that holds more than errors, and those before it."""
    failed: list[Chunk] = []
    for chunk in chunks:
        if chunk.answered:
            return chunk, failed
        failed.append(chunk)
    raise ValueError(f"no image could be read, so {output} was left as it was; check the data")


def _write(chunks: Iterator[Chunk], output: Path, progress: Progress, count: int) -> None:
    writer, done = PartWriter(output, progress.count), total(progress.ranges)
    with tqdm(desc="answering", total=count, initial=done, unit="img", leave=False, delay=2) as bar:
        for chunk in _saving_on_failure(chunks, writer):
            progress.add(chunk)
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
