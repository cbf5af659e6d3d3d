"""Share a job among the workers of a Ray cluster, with Ray Data. They are sent the model, and write nothing."""

import logging
import math
import pickle
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import __version__
from ..inference.drivers import Driver
from ..support.buckets import BucketPath, is_in_bucket
from ..support.machine import keep_freed_memory, use_cores
from .listing import Listing, RowReader, file_stamp
from .parts import Chunk
from .pool import Pool, memory_for, pool_for, uses_gpus
from .ranges import Range, pieces, total
from .ray_session import LOCAL, ray_session
from .spans import Span, span_size, spans_of
from .worker import chunks_of

_SPANS_A_ROUND = 50_000  # Ray keeps a record of each, so a longer job goes in rounds.
_TRIES, _FILES_CHECKED = 5, 20
_MENDABLE = ValueError, OSError, ImportError, FloatingPointError, MemoryError  # by the user. Ray would bury them.
Batch = dict[str, np.ndarray]
logger = logging.getLogger("vitkit")


@contextmanager
def joined_cluster(address: str, device: str | None) -> Iterator["Cluster"]:
    with ray_session(address) as ray:
        nodes = [node for node in ray.nodes() if node["Alive"]]
        has_gpus = uses_gpus([node["Resources"] for node in nodes], device)
        working = [node for node in nodes if node["Resources"].get("GPU" if has_gpus else "CPU")]
        if address == LOCAL and not working:
            raise ValueError("this machine has no GPU to work on; drop --device cuda")
        yield Cluster(ray, working, "cuda" if has_gpus else "cpu", is_local=address == LOCAL)


@dataclass(frozen=True)
class Cluster:
    ray: Any
    nodes: list[dict[str, Any]]  # those that can work
    device: str
    is_local: bool

    def all_say(self, question: Callable[..., bool], *arguments: Any) -> bool:
        """It is asked on each machine. If there is none yet, nothing is known."""
        if self.is_local:
            return question(*arguments)
        ask = self.ray.remote(num_cpus=0)(_answer)
        asked = [ask.options(**_on(node["NodeID"])).remote(__version__, question, arguments) for node in self.nodes]
        answers = []
        for node, pending in zip(self.nodes, asked, strict=True):
            try:
                answer = self.ray.get(pending)
            except self.ray.exceptions.RayError as error:
                answer = f"cannot run vitkit ({_last_line(error)}); install vitkit {__version__} there"
            if isinstance(answer, str):
                raise OSError(f"the cluster's machine {node['NodeManagerAddress']} {answer}")
            answers.append(answer)
        return bool(answers) and all(answers)

    def chunks(
        self, driver: Driver, listing: Listing, gaps: list[Range], in_order: bool = False
    ) -> Generator[Chunk, None, None]:
        from ray.data.exceptions import ExecutionTimeoutError

        is_shared = self.all_say(sees_files, _some_files(listing))
        packed = pickle.dumps(driver.portable(self.device))
        pool = pool_for([node["Resources"] for node in self.nodes], self.device, memory_for(len(packed)))
        sent, size = self.ray.put(packed), span_size(gaps, pool)
        del packed
        try:
            for ranges in pieces(gaps, size * _SPANS_A_ROUND):
                spans = self._spans(listing, ranges, size, is_shared)
                spans.context.execution_options.preserve_order = in_order
                yield from self._round(spans, math.ceil(total(ranges) / size), pool, (sent, listing.has_integer_ids))
        except ExecutionTimeoutError as error:
            minutes = self.ray.data.DataContext.get_current().execution_no_progress_timeout_s / 60
            raise OSError(
                f"the cluster gave no answer for {minutes:.3g} minutes; check in `ray status` that it has room for a "
                f"worker with {_described(pool)}, and then pass --resume"
            ) from error
        except self.ray.exceptions.RayError as error:
            raise OSError(
                f"the cluster failed ({_last_line(error)}); see Ray's logs, and then pass --resume"
            ) from error

    def _spans(self, listing: Listing, ranges: list[Range], size: int, is_shared: bool) -> Any:
        """A task on this machine makes them as they are needed. It asks for no core, since the workers hold all."""

        def make(_: Batch) -> Iterator[Batch]:
            try:
                yield from map(_as_batch, spans_of(listing, ranges, size, is_shared))
            except _MENDABLE as error:
                yield _as_batch(error)

        start = self.ray.data.from_items([0])
        context = start.context
        context.enable_progress_bars = context.print_on_execution_start = False
        context.max_consecutive_actor_init_deaths = _TRIES  # One that dies later is replaced in any case.
        context.target_max_block_size = 1  # So each span is a block of its own, and leaves at once.
        here = _on(self.ray.get_runtime_context().get_node_id())
        return start.map_batches(make, batch_size=None, num_cpus=0, **here)

    def _round(self, spans: Any, span_count: int, pool: Pool, arguments: tuple[Any, ...]) -> Iterator[Chunk]:
        workers = max(1, min(pool.workers, span_count))
        if pool.workers:
            logger.info(f"starting {workers} workers, each with {_described(pool)}")
        else:
            logger.info(f"waiting for the cluster to add a machine with {_described(pool)}")
        most = workers if self.is_local else span_count  # A cluster that can grow is asked to.
        answers = spans.map_batches(
            Worker,
            fn_constructor_args=(*arguments, max(pool.cores, 1)),
            batch_size=1,
            compute=self.ray.data.ActorPoolStrategy(min_size=workers, max_size=most, max_tasks_in_flight_per_actor=2),
            num_cpus=pool.cores,
            num_gpus=pool.gpus,
            memory=pool.memory,
        )
        for batch in answers.iter_batches(batch_size=None, prefetch_batches=0):
            for chunks in map(_raised, map(pickle.loads, batch["item"])):
                yield from chunks


class Worker:
    """Ray Data makes one for each core or GPU."""

    def __init__(self, sent: Any, has_integer_ids: bool, threads: int) -> None:
        import ray

        keep_freed_memory()
        self._driver, self._has_integer_ids, self._rows = pickle.loads(ray.get(sent)), has_integer_ids, RowReader()
        use_cores(threads)

    def __call__(self, batch: Batch) -> Batch:
        try:
            spans: Iterator[Span] = map(_raised, map(pickle.loads, batch["item"]))
            return _as_batch([chunk for span in spans for chunk in self._chunks(span)])
        except _MENDABLE as error:
            return _as_batch(error)

    def _chunks(self, span: Span) -> Iterator[Chunk]:
        return chunks_of(self._driver, self._rows.inputs(span.entries), self._has_integer_ids, span.start, span.stop)


def _as_batch(item: Any) -> Batch:
    return {"item": np.array([pickle.dumps(item)], dtype=object)}


def _raised(item: Any) -> Any:
    if isinstance(item, Exception):
        raise item
    return item


def _on(node: str) -> dict[str, Any]:
    return {"label_selector": {"ray.io/node-id": node}}


def _last_line(error: Exception) -> str:
    return str(error).strip().splitlines()[-1]


def _described(pool: Pool) -> str:
    device = "a GPU" if pool.gpus else "a core" if pool.cores == 1 else f"{pool.cores} cores"
    return f"{device} and {pool.memory / 1e9:.1f} GB"


def _answer(version: str, question: Callable[..., bool], arguments: tuple[Any, ...]) -> bool | str:
    """Or what is wrong with the machine that runs this."""
    if version != __version__:
        return f"has vitkit {__version__}; install vitkit {version} there"
    try:
        return question(*arguments)
    except OSError as error:
        return str(error.strerror or error)


def _some_files(listing: Listing) -> dict[str, str | None]:
    """Inputs from end to end of it, and their stamps here."""
    lines = map(listing.line_at, range(0, listing.count, math.ceil(listing.count / _FILES_CHECKED)))
    return {line["path"]: file_stamp(line["path"]) for line in lines if "path" in line}


def sees_files(stamps: dict[str, str | None]) -> bool:
    """Whether this machine has the same local files. A store that it cannot reach is an error."""
    for url in filter(is_in_bucket, stamps):
        BucketPath(url).exists()
    return all(file_stamp(path) == stamp for path, stamp in stamps.items())
