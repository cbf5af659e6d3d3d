"""Run a program in a process of its own, without waiting for torch and transformers to load each time.

A server imports those libraries once, but never vitkit, and each program is forked from it. The libraries
read the Hub's address as they load, so all these programs share one address, and one link to the cache.
"""

import multiprocessing
import multiprocessing.forkserver
import os
import runpy
import sys
import tempfile
from pathlib import Path
from subprocess import CompletedProcess
from unittest.mock import patch

_LIBRARIES = [
    *("transformers.pipelines", "transformers.trainer", "torch._dynamo"),
    *("datasets", "evaluate", "matplotlib.figure", "scipy.optimize"),
]
_CONTEXT = multiprocessing.get_context("forkserver")


def start_server(env):
    _CONTEXT.set_forkserver_preload(_LIBRARIES)
    with patch.dict(os.environ, env):
        multiprocessing.forkserver.ensure_running()


def run(*arguments, cwd, env, check=True):
    """`arguments` are `-c CODE ...` or `-m MODULE ...`, as for Python."""
    with tempfile.TemporaryDirectory() as scratch:
        logs = Path(scratch, "stdout"), Path(scratch, "stderr")
        child = _CONTEXT.Process(target=_main, args=(list(map(str, arguments)), cwd, os.environ | env, logs))
        child.start()
        child.join(240)
        child.kill()
        done = CompletedProcess(arguments, child.exitcode, *(log.read_text() for log in logs))
    assert not check or done.returncode == 0, done.stderr[-4000:]
    return done


def _main(arguments, cwd, env, logs):
    assert "vitkit" not in sys.modules
    for descriptor, log in enumerate(logs, 1):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), descriptor)
    os.environ.update(env)
    os.chdir(cwd)
    flag, program, *rest = arguments
    sys.argv = [flag, *rest]
    if flag == "-m":
        runpy.run_module(program, run_name="__main__")
    else:
        exec(program, {"__name__": "__main__"})
