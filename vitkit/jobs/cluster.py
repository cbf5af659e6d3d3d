"""Share a job's spans among the workers of a Ray cluster, with Ray Data. They read the inputs, and write nothing."""

import logging
import math
import os
import pickle
from collections.abc import Generator, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from .. import __version__
from ..inference.drivers import Driver
from ..support.machine import batched, keep_freed_memory
from .listing import Listing
from .parts import Chunk
from .ranges import Range, total
from .ray_session import LOCAL, ray_session
from .resuming import model_identity
from .worker import chunks_of

_FEWEST_IMAGES, _MOST_ON_A_CORE, _MOST_ON_A_GPU = 8, 64, 2048  # in a span
_SPANS_A_WORKER = 40  # At least, so that all finish at about the same time.
_SPANS_A_ROUND = 50_000  # Ray keeps a record of each, so a longer job goes in rounds.
_MOST_CORES_A_GPU, _TRIES, _FILES_CHECKED = 16, 5, 20
logger = logging.getLogger("vitkit")


class Pool(NamedTuple):
    workers: int
    cores: int  # of each
    gpus: int


def pool_for(nodes: list[dict[str, float]], device: str | None) -> Pool:
    """From each machine's resources: a worker for each GPU, with its share of the cores, or else for each core."""
    if device not in (None, "cpu", "cuda"):
        raise ValueError(f"on a cluster, Ray gives each worker its device; pass --device cpu or cuda, not {device}")
    with_gpus = [node for node in nodes if node.get("GPU", 0) >= 1]
    if with_gpus and device != "cpu":
        share = min(int(node.get("CPU", 0) // node["GPU"]) for node in with_gpus)
        return Pool(sum(int(node["GPU"]) for node in with_gpus), min(share, _MOST_CORES_A_GPU), 1)
    workers = sum(int(node.get("CPU", 0)) for node in nodes)
    if device == "cuda" or not workers:
        raise ValueError(
            f"the cluster has no {'GPU' if device == 'cuda' else 'CPU'} to work on; add a machine with one"
        )
    return Pool(workers, 1, 0)


def chunks(address: str, driver: Driver, listing: Listing, gaps: list[Range]) -> Generator[Chunk, None, None]:
    model = str(Path(driver.model).absolute()) if Path(driver.model).exists() else driver.model
    device = driver.speed.get("device") or ("cpu" if driver.settings()["--precision"] == "int8" else None)
    with ray_session(address) as ray:
        nodes = [node for node in ray.nodes() if node["Alive"]]
        pool = pool_for([node["Resources"] for node in nodes], device)
        if address != LOCAL:
            working = [node for node in nodes if node["Resources"].get("GPU" if pool.gpus else "CPU")]
            _require_shared(ray, working, model, _some_files(listing))
        driver = replace(driver, model=model, speed=driver.speed | {"device": "cuda" if pool.gpus else "cpu"})
        for spans in batched(_spans(gaps, pool), _SPANS_A_ROUND):
            try:
                yield from _round(ray, driver, listing, spans, pool)
            except ray.exceptions.RayError as error:
                said = str(error).strip().splitlines()[-1]
                raise OSError(f"the cluster failed ({said}); see Ray's logs, and then pass --resume") from error


def _spans(gaps: list[Range], pool: Pool) -> Iterator[Range]:
    share = total(gaps) // (pool.workers * _SPANS_A_WORKER)
    size = min(max(share, _FEWEST_IMAGES), _MOST_ON_A_GPU if pool.gpus else _MOST_ON_A_CORE)
    for start, stop in gaps:
        yield from ((first, min(first + size, stop)) for first in range(start, stop, size))


def _round(ray: Any, driver: Driver, listing: Listing, spans: list[Range], pool: Pool) -> Iterator[Chunk]:
    """The spans are blocks from the start. Tasks that made them would need a core, and the workers hold every one."""
    dataset = ray.data.from_items(
        [{"start": start, "stop": stop} for start, stop in spans], override_num_blocks=len(spans)
    )
    dataset.context.enable_progress_bars = dataset.context.print_on_execution_start = False
    dataset.context.max_consecutive_actor_init_deaths = _TRIES  # One that dies later is replaced in any case.
    workers = min(pool.workers, len(spans))
    logger.info(f"starting {workers} workers, each with a {'GPU' if pool.gpus else 'core'}")
    answers = dataset.map_batches(
        Worker,
        fn_constructor_args=(driver, listing, max(pool.cores, 1)),
        batch_size=None,
        compute=ray.data.ActorPoolStrategy(size=workers, max_tasks_in_flight_per_actor=2),
        num_cpus=pool.cores,
        num_gpus=pool.gpus,
    )
    for batch in answers.iter_batches(batch_size=None, prefetch_batches=0):
        for outcome in map(pickle.loads, batch["outcome"]):
            if isinstance(outcome, Exception):
                raise outcome
            yield from outcome


class Worker:
    """Ray Data makes one for each core or GPU. It hands back an error that a user can mend, which Ray would bury."""

    def __init__(self, driver: Driver, listing: Listing, threads: int) -> None:
        torch.set_num_threads(threads)
        keep_freed_memory()
        self._chunks_of = partial(chunks_of, driver, listing)

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        spans = zip(batch["start"].tolist(), batch["stop"].tolist(), strict=True)
        try:
            outcome: Any = [chunk for span in spans for chunk in self._chunks_of(*span)]
        except (ValueError, OSError, ImportError, FloatingPointError, MemoryError) as error:
            outcome = error
        return {"outcome": np.array([pickle.dumps(outcome)], dtype=object)}


def _some_files(listing: Listing) -> list[str]:
    """The listing, and inputs from end to end of it."""
    lines = map(listing.line_at, range(0, listing.count, math.ceil(listing.count / _FILES_CHECKED)))
    return [str(listing.file), *(line["path"] for line in lines if os.path.isfile(line.get("path", "")))]  # noqa: PTH113


def _require_shared(ray: Any, nodes: list[dict[str, Any]], model: str, files: list[str]) -> None:
    """Otherwise a machine would report each of its images as unreadable."""
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    check, identity = ray.remote(num_cpus=0)(what_is_missing), model_identity(model)
    places = (NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes)
    asked = [check.options(scheduling_strategy=place).remote(__version__, model, identity, files) for place in places]
    for node, answer in zip(nodes, asked, strict=True):
        try:
            fault = ray.get(answer)
        except ray.exceptions.RayError as error:
            fault = f"cannot run vitkit ({str(error).strip().splitlines()[-1]}); install vitkit {__version__} there"
        if fault:
            raise OSError(f"the cluster's machine {node['NodeManagerAddress']} {fault}")


def what_is_missing(version: str, model: str, identity: dict[str, str], files: list[str]) -> str | None:
    """On the machine that runs this."""
    cure = "put the model, the data and the output on storage that every machine has at the same path"
    if version != __version__:
        return f"has vitkit {__version__}; install vitkit {version} there"
    for path in [model, *files] if Path(model).is_absolute() else files:
        if not Path(path).exists():
            return f"cannot see {path}; {cure} (for an archive, the folder that VITKIT_CACHE names)"
    return None if model_identity(model) == identity else f"has another model at {model}; {cure}"
