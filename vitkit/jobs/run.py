"""Run a job. Whoever computes the answers, this process alone writes them, and it holds the folder's lock."""

import logging
from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from ..data.inputs.sources import Inputs
from ..support.outputs import writing
from . import cluster
from .folder import FORMAT_VERSION, claimed
from .listing import Listing
from .parts import PartWriter, Progress, part_files
from .ranges import Range, gaps, joined, total
from .ray_session import require_reachable
from .resuming import EarlierRun
from .tasks import Task, model_identity
from .worker import Chunk, Plan, Worker

logger = logging.getLogger("vitkit")


def run_job(
    task: Task, inputs: Inputs, output: Path, resume: bool, overwrite: bool, address: str | None
) -> dict[str, Any]:
    if address:
        require_reachable(address)
    with claimed(output, [task.model, *inputs.paths], resume, overwrite) as folder:
        task = task.settled()
        record = {"format_version": FORMAT_VERSION, "settings": task.settings(), "model": model_identity(task.model)}
        earlier = EarlierRun.of(folder.path, record) if resume else EarlierRun(folder.path)
        listing = Listing(folder.draft("inputs"), folder.draft("images"))
        with writing(output):
            listing.write(tqdm(inputs.entries(), "listing", unit="file", leave=False, delay=2), earlier.arranged)
        earlier.compare(listing)
        record |= {"model_name": task.model, "integer_ids": listing.has_integer_ids}
        with closing(_chunks(task, listing, _missing(earlier.answered, listing), address)) as chunks:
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
            raise OSError(
                f"{total(missing):,} images, such as {listing.name_at(missing[0][0])}, were out of reach, so {output} "
                "is not complete; check their drive, and run the command with --resume"
            )
        folder.finish()
        counts = {"count": progress.count, "kept": kept, "unreadable": progress.unreadable}
        return counts | {"parts": len(part_files(output)), "drift": progress.drift.is_found, "output": str(output)}


def _missing(done: list[Range], listing: Listing) -> list[Range]:
    return list(gaps(joined([*done, *listing.vacant]), listing.count))


def _chunks(task: Task, listing: Listing, missing: list[Range], address: str | None) -> Generator[Chunk, None, None]:
    if not missing:
        return
    plan = Plan(task, listing.file, listing.held, listing.has_integer_ids)
    if address:
        yield from cluster.chunks(address, plan, listing, missing)
        return
    worker = Worker(plan)
    for gap in missing:
        yield from worker.chunks(listing.span(*gap))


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
            bar.update(chunk.stop - chunk.start)
    writer.save()


def _saving_on_failure(chunks: Iterator[Chunk], writer: PartWriter) -> Iterator[Chunk]:
    """Only while it waits for answers, when the writer is not halfway through a step."""
    try:
        yield from chunks
    except (Exception, KeyboardInterrupt):
        writer.save()
        raise
