"""The processes that share a run, and this one's device."""

import os
from typing import Any

from ..support.machine import device_name
from .settings import Options

_LAUNCHERS_SET = "WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE"


class _OneProcess:
    """Stands in for Accelerate's `PartialState`, which needs torch."""

    is_main_process = True

    def wait_for_everyone(self) -> None:
        pass


def was_launched() -> bool:
    """By torchrun, Accelerate or MPI."""
    return any(name in os.environ for name in _LAUNCHERS_SET)


def start_processes(options: Options, uses_torch: bool) -> tuple[Any, str]:
    device = device_name("cpu" if options.cluster else options.device)  # Otherwise it names the workers' device.
    if (index := device.partition(":")[2]) not in ("", "0"):  # Trainer always takes the first.
        raise ValueError(f"train cannot use --device {device}; set CUDA_VISIBLE_DEVICES={index} instead")
    if not uses_torch:
        return _OneProcess(), device
    from accelerate import PartialState

    os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = "false"  # It would leave the teacher empty in all processes but one.
    processes = PartialState(cpu=device == "cpu")
    return processes, str(processes.device) if processes.num_processes > 1 else device
