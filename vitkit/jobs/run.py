"""Run a job. Whoever computes the answers, this process alone writes them, and it holds the folder's lock."""

import logging
from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from ..data.inputs.sources import Inputs
from ..support.outputs import writing
from . import cluster
from .folder import FORMAT_VERSION, claimed
from .listing import Listing
from .parts import PartWriter, Progress, Range, part_files
from .ray_session import require_reachable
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
        with writing(output):
            entries = tqdm(inputs.entries(), "listing", unit="file", leave=False, delay=2)
            listing = Listing.write(entries, folder.draft("inputs"), folder.draft("images"))
        record |= {"model_name": task.model, "integer_ids": listing.has_integer_ids}
        progress = folder.progress(record, listing)
        kept, gaps = progress.count, list(progress.gaps(listing.count))
        if kept:
            logger.info(f"{kept:,} images in {output} are done already")
        if gaps:
            plan = Plan(task, listing.file, listing.held, listing.has_integer_ids)
            chunks = cluster.chunks(address, plan, listing, gaps) if address else _chunks(plan, listing, gaps)
            with closing(chunks):
                first = next(chunks)
                folder.begin(record, listing)
                _write(chain([first], chunks), folder.path, progress, listing.count)
        if any(progress.gaps(listing.count)):
            raise OSError(f"some images have no row in {output}; run the same command with --resume")
        folder.finish()
        counts = {"count": progress.count, "kept": kept, "unreadable": progress.unreadable}
        return counts | {"parts": len(part_files(output)), "drift": progress.drift.is_found, "output": str(output)}


def _chunks(plan: Plan, listing: Listing, gaps: list[Range]) -> Generator[Chunk, None, None]:
    worker = Worker(plan)
    for gap in gaps:
        yield from worker.chunks(listing.span(*gap))


def _write(chunks: Iterator[Chunk], output: Path, progress: Progress, count: int) -> None:
    writer, done = PartWriter(output, progress.count), sum(stop - start for start, stop in progress.ranges)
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
