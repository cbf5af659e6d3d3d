"""Put back what the libraries under vitkit change for the whole process, since that may be the user's notebook."""

import logging
import os
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from .machine import keep_threads_to_cores, loaded_torch


@contextmanager
def global_state_kept(uses_torch: bool = True) -> Iterator[None]:
    """The environment, the random generators and torch's threads."""
    with ExitStack() as restoring:
        restoring.callback(_restore, os.environ, dict(os.environ))  # First, since some imports change it.
        restoring.callback(random.setstate, random.getstate())
        if not (uses_torch or loaded_torch()):
            keep_threads_to_cores()
            yield
            return
        import numpy as np
        import torch

        restoring.callback(np.random.set_state, np.random.get_state())
        restoring.callback(torch.set_rng_state, torch.get_rng_state())
        if accelerator := torch.accelerator.current_accelerator():
            with suppress(RuntimeError):  # A card whose driver is too old is counted, but has no generator to keep.
                devices = range(torch.accelerator.device_count())
                restoring.enter_context(torch.random.fork_rng(devices, device_type=accelerator.type))
        restoring.callback(torch.set_num_threads, torch.get_num_threads())
        keep_threads_to_cores()
        yield


@contextmanager
def trainer_state_kept() -> Iterator[None]:
    """For work that needs transformers: its logging level and bars too, and Accelerate's settings."""
    with global_state_kept(), ExitStack() as restoring:
        from accelerate.state import AcceleratorState, GradientState, PartialState
        from transformers.utils.logging import set_tqdm_hook  # It sets its logger's level when it is first imported.

        restoring.callback(set_tqdm_hook, hide_loading_bars())
        logger = logging.getLogger("transformers")
        restoring.callback(logger.setLevel, logger.level)
        for singleton in PartialState, AcceleratorState, GradientState:
            restoring.callback(_restore, singleton._shared_state, dict(singleton._shared_state))
            singleton._shared_state.clear()  # Or an earlier Trainer's device and precision would hold for us too.
        yield


def hide_loading_bars() -> Any:
    """transformers draws them for steps that take no time. Returns its hook so far."""
    from transformers.utils.logging import set_tqdm_hook

    return set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))


@contextmanager
def logging_off() -> Iterator[None]:
    """For a look at data that is not the command's own work, and whose notes would mislead."""
    logger = logging.getLogger("vitkit")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def _restore(mapping: Any, content: dict[str, Any]) -> None:
    for name in mapping.keys() - content.keys():
        del mapping[name]
    mapping.update(content)
