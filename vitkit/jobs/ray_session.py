"""Start or join Ray, without the calls to the outside that it makes by default.

Left alone, Ray finds its address by routing towards 8.8.8.8, and listens on every interface. Even with no dashboard and
no usage statistics it starts a process that asks the metadata addresses of three clouds which one it is in.
"""

import importlib.util
import logging
import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import DEFAULT, patch

from ..support.machine import cores

LOCAL, _AUTO = "local", "auto"
_CONNECT_SECONDS = 5
_VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DATA_USAGE_DISABLED": "1",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this makes a new node's address 127.0.0.1.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Under `uv run`, Ray would upload the working folder.
    "RAY_BACKEND_LOG_LEVEL": "fatal",  # Its C++ core writes the rest to the terminal.
}


def require_reachable(address: str) -> None:
    """Before any work, since Ray itself would try for minutes."""
    if importlib.util.find_spec("ray") is None:
        raise ImportError("--cluster needs Ray; install it with: pip install 'vitkit[ray]'")
    if address in (LOCAL, _AUTO):
        return
    host, _, port = address.rpartition(":")
    if "://" in address or not (host and port.isdecimal() and int(port) < 2**16):
        raise ValueError(
            f"--cluster is {address!r}; it must be local, auto or the HOST:PORT that `ray start --head` printed, "
            "with vitkit running on one of that cluster's machines"
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except OSError as error:
        raise OSError(f"no Ray cluster answers at {address} ({error}); check it, or pass --cluster local") from None


@contextmanager
def ray_session(address: str, object_store_bytes: int | None = 2**28) -> Iterator[Any]:
    """Yield the `ray` module, connected. With "auto", a connection that this program has made itself is used."""
    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, _VARIABLES))
        import ray
        import ray.data

        for logger in map(logging.getLogger, ("ray", "ray.data")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        if not ray.is_initialized():
            if threading.current_thread() is threading.main_thread():
                stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
            stack.enter_context(patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))  # if imported before
            stack.callback(ray.shutdown)
            # It reports a worker's death on standard output, whatever `log_to_driver` says.
            stack.enter_context(patch("ray._private.worker.print_to_stdstream", lambda *_, **__: None))
            with _standard_error_closed():
                if address == LOCAL:
                    _start(ray, object_store_bytes)
                else:
                    _join(ray, address)
        elif address != _AUTO:
            raise ValueError("this program is connected to Ray already; pass --cluster auto to use that cluster")
        yield ray


@contextmanager
def _standard_error_closed() -> Iterator[None]:
    """Ray's core writes there before it reads its level of logging. Its failures also come as exceptions."""
    with os.fdopen(os.dup(2), "wb") as kept, Path(os.devnull).open("wb") as nowhere:
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(kept.fileno(), 2)


def _start(ray: Any, object_store_bytes: int | None) -> None:
    import torch

    # No setting keeps Ray from starting the process that asks for its cloud. A TPU would make it ask too.
    # The monitors have nothing to do here, and take seconds to start.
    unwanted = dict.fromkeys(("start_api_server", "start_monitor", "start_log_monitor"), DEFAULT)
    with patch.multiple("ray._private.node.Node", **unwanted):
        ray.init(
            LOCAL,
            num_cpus=cores(),
            num_gpus=torch.cuda.device_count(),
            resources={"TPU": 0},
            object_store_memory=object_store_bytes,
            include_dashboard=False,
            configure_logging=False,
            log_to_driver=False,
        )


def _join(ray: Any, address: str) -> None:
    try:
        with patch(
            "ray._private.ray_constants.NUM_REDIS_GET_RETRIES", 1
        ):  # 20 take minutes, at another kind of server.
            ray.init(address, configure_logging=False, log_to_driver=False)
    except (ConnectionError, RuntimeError, ray.exceptions.RayError) as error:
        said = str(error.__cause__ or error).strip().partition("\n")[0].partition(". ")[0]
        raise OSError(
            f"cannot join the Ray cluster at {address} ({said}); check the port, and run vitkit on one of its "
            "machines, with the same versions of Ray and Python"
        ) from error
