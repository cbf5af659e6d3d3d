"""What the commands share."""

from argparse import Namespace
from collections.abc import Iterator
from dataclasses import fields
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ...data.options import ReadOptions

Output = Iterator[tuple[dict[str, Any], list[str]]]


def given(args: Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}


def keywords(args: Namespace) -> dict[str, Any]:
    """Every flag of the command, by its name."""
    return {name: value for name, value in vars(args).items() if name not in ("command", "run", "json", "typed")}


def read_options(args: Namespace) -> "ReadOptions":
    from ...data.options import ReadOptions

    return ReadOptions(**{field.name: getattr(args, field.name) for field in fields(ReadOptions)})


def speed_options(args: Namespace) -> dict[str, Any]:
    return given(args, "device", "batch_size", "precision", "compile", "gpu_decode")


def start_libraries() -> None:
    """Also hide transformers' bars for instant steps."""
    from transformers.utils import logging as transformers_logging

    start_torch()
    transformers_logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))


def start_torch() -> None:
    """This process is ours, so we may tune its allocator and its threads."""
    from ...support.machine import keep_freed_memory, keep_threads_to_cores

    keep_freed_memory()
    keep_threads_to_cores()
