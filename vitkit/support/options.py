"""An option is declared once, as a field of a dataclass. Its keyword, its flag, its help and its check follow.

    max_images: Annotated[int, whole("to measure on", least=20)] = 1000

The command line reads these declarations, so no file that holds one may import torch or numpy as it loads.
"""

import math
import operator
import os
import reprlib
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields
from numbers import Real
from typing import Any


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


def declared(options: type) -> dict[str, Option]:
    """The options among the fields of a dataclass."""
    return {each.name: note for each in fields(options) for note in getattr(each.type, "__metadata__", ())}


def checked(options: type, values: Mapping[str, Any], title: Callable[[str], str]) -> dict[str, Any]:
    """The values that are given, each in its one form. `title` names an option in a message."""
    given = ((name, option) for name, option in declared(options).items() if values.get(name) is not None)
    return {name: option.checked(title(name), values[name]) for name, option in given}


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
