"""Threads that each compute alone on one core.

Cores that share every operation wait for each other after each. Cores that have images of their own never do.
"""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

from ...support.machine import computing_cores, loaded_torch

IMAGES_PER_WORKER = 8  # in a batch that is shared out an image at a time. With fewer, cores wait at its end.
_forked = threading.Event()


@cache
def prepare_for_forks() -> None:
    """A forked process inherits OpenMP's and OpenVINO's pools without their threads, and would wait for those for ever.

    So it computes on one thread of torch, as a DataLoader's worker does.
    """
    if hasattr(os, "register_at_fork"):  # Windows has no fork.
        os.register_at_fork(after_in_child=_forked.set)
        os.register_at_fork(after_in_child=lambda: (torch := loaded_torch()) and torch.set_num_threads(1))


def has_lost_threads() -> bool:
    """Whether this process was forked from one that had an engine."""
    return _forked.is_set()


def workers() -> ThreadPoolExecutor:
    return _started(computing_cores(), os.getpid(), loaded_torch())  # A forked process does not inherit threads.


@cache
def _started(count: int, process: int, torch: Any) -> ThreadPoolExecutor:
    pool = ThreadPoolExecutor(count)
    if torch is None:
        return pool
    threads, all_started = torch.get_num_threads(), threading.Barrier(count)

    def start(_: int) -> None:
        torch.get_num_threads()  # A thread's first call adopts the process's setting, which would undo ours.
        torch.set_num_threads(1)
        torch.set_flush_denormal(True)  # Attention makes many such numbers, and they are slow.
        all_started.wait()

    list(pool.map(start, range(count)))
    torch.set_num_threads(threads)  # The workers have also changed what later threads would start with.
    return pool
