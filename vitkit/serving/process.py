"""A server in a process of its own, for `vitkit.serve`.

It tunes its process's allocator and threads, and must answer while a notebook's cell holds the interpreter.
"""

import html
import json
import os
import subprocess
import sys
from contextlib import suppress
from typing import Self

_RELAYED = {kind.__name__: kind for kind in (ValueError, OSError, ImportError)}


class Server:
    """It answers at `url` until `stop`, the end of its `with` block, or the end of the process that started it."""

    url: str

    def __init__(self, model: str, host: str, port: int, device: str | None) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, json.dumps([model, host, port, device])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            start_new_session=True,  # Interrupting a later cell must not stop it.
        )
        try:
            self.url = self._await_url()
        except BaseException:
            self._process.terminate()
            self.stop()
            raise

    def _await_url(self) -> str:
        assert self._process.stdout is not None
        line = self._process.stdout.readline()
        if not line:
            raise OSError("the server ended as it started; run `vitkit serve` in a terminal to see why")
        reply = json.loads(line)
        if "error" in reply:
            raise _RELAYED[reply["kind"]](reply["error"])
        return reply["url"]

    def wait(self) -> None:
        """Serve until Ctrl+C, as a script needs to."""
        with self, suppress(KeyboardInterrupt):
            self._process.wait()

    def stop(self) -> None:
        """It returns once the port is free."""
        if self._process.returncode is None:
            self._process.communicate(b"\n")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        return f"{self._state()} at {self.url}"

    def _repr_html_(self) -> str:
        url = html.escape(self.url)
        return f'{self._state()} at <a href="{url}" target="_blank">{url}</a>'

    def _state(self) -> str:
        return "Serving" if self._process.poll() is None else "No longer serving"


def _serve(model: str, host: str, port: int, device: str | None) -> None:
    """Reply with one line, and serve until a line comes back or the starter is gone."""
    replies, sys.stdout = sys.stdout, sys.stderr
    try:
        from ..support.machine import keep_freed_memory, keep_threads_to_cores
        from .server import serving

        keep_freed_memory()
        keep_threads_to_cores()
        with serving(model, host, port, device) as url:
            print(json.dumps({"url": url}), file=replies, flush=True)
            sys.stdin.readline()
    except tuple(_RELAYED.values()) as error:
        kind = next(name for name, kind in _RELAYED.items() if isinstance(error, kind))
        print(json.dumps({"error": str(error), "kind": kind}), file=replies, flush=True)


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        _serve(*json.loads(sys.argv[1]))
