"""What this machine offers: a device, cores, memory, and threads that work ahead."""

import ctypes
import importlib.util
import logging
import math
import os
import platform
import re
import runpy
import shutil
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import psutil

if TYPE_CHECKING:
    import torch

T = TypeVar("T")
R = TypeVar("R")
CACHE_LIMIT_VARIABLE, _DEFAULT_CACHE_GIB = "VITKIT_CACHE_GIB", 2.0
_CGROUP, _OWN_GROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_QUOTA_FILES = ("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")  # of versions 2 and 1
_MEMORY_FILES = {  # by controller, in versions 2 and 1: the limit, the use, and the prefix in memory.stat
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
logger = logging.getLogger("vitkit")


def cores() -> int:
    """Those that this process may use. A container sees all of its host's, whatever its quota."""
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in _QUOTA_FILES:
        with suppress(OSError, ValueError):  # No such file, or "max".
            quota, period = map(int, " ".join((_CGROUP / name).read_text() for name in files).split())
            if quota > 0:
                return min(visible, math.ceil(quota / period))
    return visible


def available_memory() -> int:
    """The bytes that this process may still take. A container sees all of its host's, whatever its limit."""
    rooms = [psutil.virtual_memory().available]
    for controller, (limit_file, use_file, prefix) in _MEMORY_FILES.items():
        for group in _control_groups(controller):
            with suppress(OSError, ValueError):  # No such file, or "max".
                limit, used = (int((group / name).read_text()) for name in (limit_file, use_file))
                rooms.append(limit - used + _file_cache_bytes(group, prefix))
    return max(0, min(rooms))


def _control_groups(controller: str) -> list[Path]:
    """This process's own and those above it, each of which may set a limit. A container's own is often the top."""
    own = Path()
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            own = Path(path.lstrip("/"))
    return [_CGROUP / controller / group for group in (own, *own.parents)]


def _file_cache_bytes(group: Path, prefix: str) -> int:
    """It counts as used, but the kernel gives it up when memory is needed."""
    statistics = group / "memory.stat"
    text = statistics.read_text() if statistics.exists() else ""
    return sum(map(int, re.findall(rf"^{prefix}(?:in)?active_file (\d+)", text, re.MULTILINE)))


def loaded_torch() -> Any:
    """None if nothing has imported it."""
    return sys.modules.get("torch")


def computing_cores() -> int:
    """As many as torch uses, or would: one thread for each real core, unless the user has said otherwise."""
    if torch := loaded_torch():
        return min(torch.get_num_threads(), cores())
    stated = os.environ.get("OMP_NUM_THREADS", "")
    return min((stated.isdecimal() and int(stated)) or psutil.cpu_count(logical=False) or cores(), cores())


def keep_threads_to_cores() -> None:
    use_cores(computing_cores())


def use_cores(count: int) -> None:
    if (torch := loaded_torch()) is None:
        os.environ["OMP_NUM_THREADS"] = str(count)  # numpy and torch read it as they load.
    elif torch.get_num_threads() != count:
        torch.set_num_threads(count)


def cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "vitkit")
    return Path(os.environ.get("VITKIT_CACHE") or usual)


def cache_limit() -> int:
    """In bytes. At 0 the cache's folder is left alone."""
    stated = os.environ.get(CACHE_LIMIT_VARIABLE, _DEFAULT_CACHE_GIB)
    try:
        return max(0, int(float(stated) * 2**30))
    except (ValueError, OverflowError):
        raise ValueError(
            f"{CACHE_LIMIT_VARIABLE} is {stated!r}; set it to a number of GiB, or 0 for no cache"
        ) from None


@cache
def _processor() -> str:
    info = Path("/proc/cpuinfo")
    return info.read_text() if info.exists() else platform.processor()


def fast_half_precision(device: "str | torch.device") -> bool:
    """Whether the device has instructions for bf16. Emulated, it is slower than fp32."""
    if str(device).startswith("cuda"):
        import torch

        return torch.cuda.is_bf16_supported(including_emulation=False)
    return str(device) == "cpu" and "avx512_bf16" in _processor()


def has_amx() -> bool:
    """With these matrix units, bf16 leaves little for int8 to gain."""
    return "amx_bf16" in _processor()


def device_name(name: "str | torch.device | None" = None) -> str:
    """Of `pick_device`'s choice. Where that can only be the CPU, torch is not imported to ask."""
    if name == "cpu" or (name is None and not _may_have_accelerator()):
        return "cpu"
    device = pick_device(name)
    return "cpu" if device.type == "cpu" else str(device)


def _may_have_accelerator() -> bool:
    package = importlib.util.find_spec("torch")
    if package is None or package.origin is None:
        return False
    if loaded_torch() or sys.platform == "darwin":
        return True
    build = runpy.run_path(str(Path(package.origin).with_name("version.py")))
    if build["cuda"] and sys.platform == "linux":  # PyPI's usual build, whether or not there is a card
        with suppress(OSError):
            return bool(ctypes.CDLL("libcuda.so.1"))
        return False
    return any(map(build.get, ("cuda", "hip", "xpu")))


def pick_device(name: "str | torch.device | None" = None) -> "torch.device":
    """The named device, or else the best one here."""
    import torch  # Reading data needs the rest of this file, but not torch.

    best = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        device = best if name is None else torch.device(name)
    except RuntimeError:
        raise ValueError(f"device {name!r} is unknown; use cpu, cuda, cuda:N or mps") from None
    if device.type not in ("cpu", best.type):
        raise ValueError(f"device {name!r} is not available here; use {best.type}")
    if device.type == "cuda" and _is_too_old(device):
        fault = f"{torch.cuda.get_device_name(device)} is too old for this build of torch"
        if name is not None:
            raise ValueError(f"{fault}; install one that supports it, or use --device cpu")
        logger.warning(f"{fault}, so the CPU does the work")
        return torch.device("cpu")
    return device


def _is_too_old(gpu: "torch.device") -> bool:
    """torch calls such a card available, and then fails on its first kernel. ROCm names its builds otherwise."""
    import torch

    built_for = [int(number) for number in re.findall(r"(?:sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))]
    major, minor = torch.cuda.get_device_capability(gpu)
    return 10 * major + minor < min(built_for, default=0)


def send(tensor: "torch.Tensor", device: "torch.device") -> "torch.Tensor":
    """Only CUDA copies in the background. MPS might read the source after we have reused it."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def can_compile(device: "torch.device") -> bool:
    """Whether `torch.compile` has its tools. If not, a warning names what is missing."""
    if not any(map(shutil.which, (os.environ.get("CXX", "g++"), "clang++", "cl"))):
        missing = "a C++ compiler"
    elif device.type == "cuda" and importlib.util.find_spec("triton") is None:
        missing = "Triton"
    else:
        return True
    logger.warning(f"--compile needs {missing}, which is not installed; going on without compiling")
    return False


def keep_freed_memory() -> None:
    """Stop glibc from handing each large tensor's pages back to the kernel, only to fault them in for the next."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold, libc = -1, -3, ctypes.CDLL(None)
        libc.mallopt(mmap_threshold, 32 * 2**20)
        libc.mallopt(trim_threshold, 512 * 2**20)


def release_freed_memory() -> None:
    """Hand back the gaps left by replaced weights, which are just too small for the next replacement."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while batch := list(islice(iterator, size)):
        yield batch


def map_ahead(work: Callable[[T], R], items: Iterable[T], threads: int | None = None) -> Iterator[R]:
    """`map` in order on threads, only a few items ahead of the reader, so that memory stays bounded."""
    threads = threads or min(cores(), 16)
    pool = ThreadPoolExecutor(threads)
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
