"""The command line: parsing and printing only. Anything that needs torch is imported by the command that uses it."""

import atexit
import gc
import json
import logging
import os
import sys
from argparse import Namespace
from collections.abc import Sequence

from ..api.arguments import COMMANDS
from ..api.learning import TrainArgs
from ..support.buckets import path_of
from ..support.global_state import hide_loading_bars
from ..support.machine import keep_freed_memory
from ..support.options import OptionError
from ..support.text import printable
from . import printing
from .parser import build_parser

_USER_ERRORS = ValueError, OSError, ImportError, FloatingPointError, MemoryError
_WITHOUT_TRANSFORMERS = "predict", "train", "inspect", "tokens", "cache"  # or not always. It is slow to import.


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return ("warning: " if record.levelno >= logging.WARNING else "") + printable(record.getMessage())


def main(argv: Sequence[str] | None = None) -> int:
    typed = list(sys.argv[1:] if argv is None else argv)
    args = build_parser().parse_args(typed)
    logger, handler = logging.getLogger("vitkit"), logging.StreamHandler()
    handler.setFormatter(_Formatter())
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    if hasattr(sys.stdout, "reconfigure"):  # A name that the terminal cannot show must not end the command.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        for record, text in _run(args, typed):
            print(json.dumps(record) if args.json else "\n".join(map(printable, text)), flush=True)
    except KeyboardInterrupt:
        resume = "; run the same command with --resume to continue" if _can_resume(args) else ""
        print(f"\nvitkit: interrupted{resume}", file=sys.stderr)
        return 130
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except _USER_ERRORS as error:
        if os.environ.get("VITKIT_DEBUG"):
            raise
        said = " ".join(line.strip() for line in str(error).split("\n")) or type(error).__name__
        print(f"vitkit: error: {printable(said)}", file=sys.stderr)
        return 2 if isinstance(error, OptionError) else 1
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
    return 0


def _can_resume(args: Namespace) -> bool:
    is_job = args.command in ("predict", "embed") and args.output and path_of(args.output).is_dir()
    return args.command == "train" or bool(is_job)


def _run(parsed: Namespace, typed: list[str]) -> printing.Output:
    name = parsed.command
    args = COMMANDS[name].of({option: value for option, value in vars(parsed).items() if value != []})
    keep_freed_memory()  # This process is ours, so we may tune its allocator.
    atexit.register(gc.freeze)  # Python's last collections would spend most of a second on torch's objects.
    if name not in _WITHOUT_TRANSFORMERS:
        hide_loading_bars()
    return printing.train(args, typed) if isinstance(args, TrainArgs) else getattr(printing, name)(args)
