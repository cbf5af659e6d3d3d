"""The folder for visitors' photos, which must not outlast the server."""

import shutil
import signal
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

_PREFIX, _LOCK, _PHOTOS = "vitkit-uploads-", "server.lock", "photos"
_STOPS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)]


@contextmanager
def upload_folder() -> Iterator[Path]:
    """A new and empty one. The system frees its lock however the process ends, which tells the next server to sweep."""
    _sweep()
    with _stops_as_interrupts(), tempfile.TemporaryDirectory(prefix=_PREFIX, ignore_cleanup_errors=True) as name:
        home = Path(name)
        with FileLock(home / _LOCK), _temporary_files_in(home):
            (home / _PHOTOS).mkdir()  # Only now, so that no sweep finds it unlocked.
            yield home / _PHOTOS


def _sweep() -> None:
    for home in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError):  # It is another user's, or its server is running.
            if (home / _PHOTOS).is_dir() and (home / _LOCK).is_file():
                lock = FileLock(home / _LOCK)
                lock.acquire(blocking=False)
                lock.release()  # Windows could not delete it otherwise.
                shutil.rmtree(home)


@contextmanager
def _temporary_files_in(folder: Path) -> Iterator[None]:
    """Gradio 6.20 receives an upload in a temporary file, and leaves that behind if the upload breaks off."""
    usual, tempfile.tempdir = tempfile.tempdir, str(folder)
    try:
        yield
    finally:
        tempfile.tempdir = usual


@contextmanager
def _stops_as_interrupts() -> Iterator[None]:
    """`kill` or a closed terminal would end the process on the spot. They now do what Ctrl+C does."""

    def interrupt(*_: object) -> None:
        for stop in heeded:
            signal.signal(stop, signal.SIG_IGN)  # A second one must not cut the deleting short.
        raise KeyboardInterrupt

    is_main = threading.current_thread() is threading.main_thread()  # No other may set a handler.
    heeded = [stop for stop in _STOPS if is_main and signal.getsignal(stop) != signal.SIG_IGN]  # as under nohup
    with ExitStack() as restoring:
        for stop in heeded:
            restoring.callback(signal.signal, stop, signal.signal(stop, interrupt))
        yield
