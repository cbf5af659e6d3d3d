"""A command's arguments are a dataclass of options, from which come both its Python signature and its flags."""

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from functools import wraps
from typing import Any, ParamSpec, TypeVar, get_args

from ..support.global_state import global_state_kept
from ..support.options import OptionError, checked, declared, flag_of

P = ParamSpec("P")
A = TypeVar("A", bound="Arguments")
R = TypeVar("R")
COMMANDS: dict[str, type["Arguments"]] = {}


@dataclass(frozen=True)
class Arguments:
    given: dict[str, Any] = field(default_factory=dict, init=False)  # those that were not left to their defaults

    @classmethod
    def of(cls: type[A], values: Mapping[str, Any]) -> A:
        """Checked, each in its one form. None stands for the default."""
        given = checked(cls, values, cls.title)
        for name, parameter in inspect.signature(cls).parameters.items():
            if parameter.default is parameter.empty and name not in given:
                raise OptionError(f"{cls.title(name)} is None; it must be {declared(cls)[name].wanted}")
        arguments = cls(**given)
        arguments.given.update(given)
        return arguments

    @classmethod
    def title(cls, name: str) -> str:
        """As it is written on the command line: a flag, or a word such as DATA."""
        flag, is_keyword = declared(cls)[name].flag, {each.name: each.kw_only for each in fields(cls)}[name]
        return flag_of(name) if is_keyword or flag.get("required") else flag["metavar"]

    @classmethod
    def help(cls, name: str) -> str:
        option, default = declared(cls)[name], getattr(cls, name, None)
        if default is None or default is False or default == () or option.flag.get("required"):
            return option.help
        return f"{option.help} (default: {default})" if option.help else f"default: {default}"


def command(arguments: Callable[P, A], uses_torch: bool = True) -> Callable[[Callable[[A], R]], Callable[P, R]]:
    """Turn a function of one `Arguments` into a function of its fields, for Python, editors and mypy alike."""
    declaration: Any = arguments
    parameters = inspect.signature(arguments).parameters
    plain = [each.replace(annotation=get_args(each.annotation)[0]) for each in parameters.values()]

    def decorate(function: Callable[[A], R]) -> Callable[P, R]:
        signature = inspect.signature(function).replace(parameters=plain)

        @wraps(function, assigned=("__module__", "__name__", "__qualname__"))
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            values = signature.bind(*args, **kwargs).arguments
            try:
                given = declaration.of(values)
                with global_state_kept(uses_torch):
                    return function(given)
            except (ValueError, OSError) as error:
                _note_keywords(error, declaration)
                raise

        described = [
            f"    {name}: {declaration.help(name) or declared(declaration)[name].wanted}" for name in parameters
        ]
        call.__doc__ = "\n".join([inspect.getdoc(function) or "", "", "Arguments:", *described])
        call.__annotations__ = {each.name: each.annotation for each in plain} | {"return": signature.return_annotation}
        vars(call)["__signature__"] = signature
        COMMANDS[function.__name__] = declaration
        return call

    return decorate


def _note_keywords(error: Exception, arguments: type[Arguments]) -> None:
    """Messages name their cure by its flag. A note, which the command does not print, gives the keyword."""
    keywords = {flag_of(name): f"{name}=" for name in declared(arguments)}
    keywords |= {option.opposite[0]: f"{name}=False" for name, option in declared(arguments).items() if option.opposite}
    for flag in dict.fromkeys(re.findall(r"--[a-z][a-z-]+", str(error))):
        if flag in keywords:
            error.add_note(f"In Python, {flag} is the keyword {keywords[flag]}")
