"""Run a program in a process of its own, without waiting for torch and transformers to load each time.

A server imports those libraries once, but never vitkit, and each program is forked from it. The libraries
read the Hub's address as they load, so all these programs share one address, and one link to the cache.
"""

import gc
import multiprocessing
import multiprocessing.forkserver
import os
import runpy
import signal
import sys
import tempfile
from pathlib import Path
from subprocess import CompletedProcess
from unittest.mock import patch

_LIBRARIES = [
    *("transformers.pipelines", "transformers.trainer", "torch._dynamo"),
    *("datasets", "evaluate", "matplotlib.figure", "scipy.optimize", "peft", "timm"),
]
_CONTEXT = multiprocessing.get_context("forkserver")


def start_server(env):
    _CONTEXT.set_forkserver_preload(_LIBRARIES)
    with patch.dict(os.environ, env):
        multiprocessing.forkserver.ensure_running()


class Program:
    """`arguments` are `-c CODE ...` or `-m MODULE ...`, as for Python."""

    def __init__(self, arguments, cwd, env):
        self._scratch = tempfile.TemporaryDirectory()
        self._logs = Path(self._scratch.name, "stdout"), Path(self._scratch.name, "stderr")
        self.process = _CONTEXT.Process(
            target=_main, args=(list(map(str, arguments)), cwd, os.environ | env, self._logs)
        )
        self.process.start()

    def printed(self):
        """So far."""
        return self._logs[0].read_text() if self._logs[0].exists() else ""

    def finish(self, check=True):
        self.process.join(240)
        self.process.kill()
        with self._scratch:
            done = CompletedProcess([], self.process.exitcode, *(log.read_text() for log in self._logs))
        assert not check or done.returncode == 0, done.stderr[-4000:]
        return done


def _main(arguments, cwd, env, logs):
    assert "vitkit" not in sys.modules
    gc.freeze()  # A collection would copy every page of the libraries' objects.
    for descriptor, log in enumerate(logs, 1):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), descriptor)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
    os.environ.update(env)
    os.chdir(cwd)
    # The search path is the test process's, where transformers may have added its own cache of models' code.
    sys.path = [folder for folder in sys.path if not Path(folder, "transformers_modules").exists()]
    flag, program, *rest = arguments
    sys.argv = [flag, *rest]
    if flag == "-m":
        runpy.run_module(program, run_name="__main__")
    else:
        exec(program, {"__name__": "__main__"})
