"""An option is declared once, as a field of a dataclass. Its keyword, its flag, its help and its check follow.

    max_images: Annotated[int, whole("to measure on", least=20)] = 1000

The command line reads these declarations, so no file that holds one may import torch or numpy as it loads.
"""

import math
import operator
import os
import re
import reprlib
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields
from functools import cache
from numbers import Real
from pathlib import Path
from typing import Annotated, Any


class OptionError(ValueError):
    """A value that its option does not take."""


@dataclass(frozen=True)
class Option:
    help: str
    wanted: str  # ends the sentence "it must be ..."
    clean: Callable[[Any], Any]  # gives the value in its one form, or None if it is not what is wanted
    flag: dict[str, Any] = field(default_factory=dict)  # keywords for argparse
    opposite: tuple[str, str] | None = None  # a flag that turns a switch off, and its help

    def checked(self, title: str, value: Any) -> Any:
        try:
            cleaned = self.clean(value)
        except (TypeError, ValueError, OverflowError):
            cleaned = None
        if cleaned is None:
            raise OptionError(f"{title} is {reprlib.repr(value)}; it must be {self.wanted}")
        return cleaned


@cache
def declared(options: type) -> dict[str, Option]:
    """The options among the fields of a dataclass."""
    return {each.name: note for each in fields(options) for note in getattr(each.type, "__metadata__", ())}


def checked(options: type, values: Mapping[str, Any], title: Callable[[str], str]) -> dict[str, Any]:
    """The values that are given, each in its one form. `title` names an option in a message."""
    given = (name for name in declared(options) if values.get(name) is not None)
    return {name: declared(options)[name].checked(title(name), values[name]) for name in given}


def part(values: Mapping[str, Any], options: type) -> dict[str, Any]:
    """Those of the values that a dataclass declares."""
    return {name: value for name, value in values.items() if name in declared(options)}


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def text(help: str = "", metavar: str = "NAME") -> Option:
    return Option(help, "text", lambda value: value if isinstance(value, str) else None, {"metavar": metavar})


def path(help: str, metavar: str, **flag: Any) -> Option:
    return Option(help, "a path", at_home, {"metavar": metavar, **flag})


def at_home(name: str | os.PathLike[str]) -> str | None:
    """A shell leaves ~ alone in quotes and after =, and on Windows everywhere."""
    return os.path.expanduser(os.fsdecode(name)) or None  # noqa: PTH111  (Path would also tidy a Hub id or a URL)


def switch(help: str = "", opposite: tuple[str, str] | None = None, **flag: Any) -> Option:
    return Option(help, "true or false", {True: True, False: False}.get, {"action": "store_true", **flag}, opposite)


def choice(choices: Collection[Any], help: str = "") -> Option:
    words = [str(each).lower() for each in choices]
    flag = {"metavar": "{" + ",".join(words) + "}", "type": _as_number}
    return Option(help, f"one of {', '.join(words)}", {each: each for each in choices}.get, flag)


def whole(help: str = "", least: int = 1, most: int | None = None, metavar: str = "N") -> Option:
    def clean(value: Any) -> int | None:
        is_fit = not isinstance(value, bool) and least <= operator.index(value) <= (most or 2**32 - 1)
        return int(value) if is_fit else None

    wanted = f"a whole number from {least} " + (f"to {most}" if most else "up")
    return Option(help, wanted, clean, {"metavar": metavar, "type": _as_number})


def number(help: str = "", metavar: str = "X", unit: str = "", **bounds: float) -> Option:
    """From 0 up, unless `bounds` say `above`, `below` or `at_most`."""
    tests = {"above": operator.gt, "below": operator.lt, "at_most": operator.le}

    def clean(value: Any) -> float | None:
        if isinstance(value, bool) or not isinstance(value, Real):
            return None
        is_within = all(tests[name](float(value), bound) for name, bound in bounds.items())
        return float(value) if is_within and 0 <= float(value) <= bounds.get("at_most", 1e308) else None

    limits = [f"{name.replace('_', ' ')} {bound}" for name, bound in bounds.items() if bound < math.inf]
    if "above" not in bounds:
        limits.insert(0, "from 0 up")
    kind = f"a number of {unit}" if unit else "a number"
    return Option(help, f"{kind} {' and '.join(limits)}", clean, {"metavar": metavar, "type": _as_number})


def _as_number(word: str) -> float | str:
    """Any other word stays as it is, so that the check names it as it would in Python."""
    for kind in int, float:
        with suppress(ValueError):
            return kind(word)
    return word


def _sides(size: Any) -> list[int] | None:
    """224, "224x320" or (224, 320), as [height, width]."""
    words = [size] if isinstance(size, str | Real) else size
    match = re.fullmatch(r"([1-9]\d*)(?:[x, ]([1-9]\d*))?", " ".join(map(str, words)).lower())
    return [int(match[1]), int(match[2] or match[1])] if match else None


# Options that several commands have
MODEL_HELP = "a model's folder or Hub id"
Model = Annotated[str | Path, path(MODEL_HELP, "MODEL")]
Overwrite = Annotated[bool, switch("replace what vitkit wrote there before")]
SkipUnreadable = Annotated[bool, switch("go on without unreadable files, and list them")]
Device = Annotated[str | None, Option("cpu, cuda or mps (default: the best here)", "a device", str)]
Seed = Annotated[int, whole("of every random choice", least=0)]
TargetAccuracy = Annotated[float, number("of the answers that --abstain calls sure", above=0, below=1)]
ImageSize = Annotated[
    int | tuple[int, int] | list[int] | None,
    Option(
        "a side, or HEIGHTxWIDTH",
        "a side such as 224, or a height and width such as 224x320",
        _sides,
        {"metavar": "SIZE", "nargs": "+"},
    ),
]
Private = Annotated[
    bool | None,
    switch(
        "push to a repository that only you can see", ("--public", "push in public, even on a private or gated base")
    ),
]
