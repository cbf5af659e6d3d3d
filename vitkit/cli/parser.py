"""The commands and their flags, made from the declarations in `api`."""

import argparse
from dataclasses import MISSING, fields
from typing import Any, NoReturn

from .. import __version__, api
from ..api.arguments import COMMANDS, Arguments
from ..support.options import declared


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"vitkit: error: {message}; see `{self.prog} --help`\n")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="vitkit", description="Train, run and share Vision Transformers. Start with `vitkit demo`.")
    parser.add_argument("--version", action="version", version=f"vitkit {__version__}")
    choices = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for function in *api.EVERYDAY_COMMANDS, *api.OTHER_COMMANDS:
        name, sentence = function.__name__, str(function.__doc__).partition("\n")[0]
        summary = sentence[:1].lower() + sentence[1:-1]
        command = choices.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.add_argument("--json", action="store_true", help="print JSON on standard output")
        _add_options(command, COMMANDS[name])
    return parser


def _add_options(parser: argparse.ArgumentParser, arguments: type[Arguments]) -> None:
    """A flag that is left out is None, so that the command can tell it from one that was given."""
    groups: dict[str | None, Any] = {None: parser}
    required = {each.name for each in fields(arguments) if each.default is MISSING}
    for name, option in declared(arguments).items():
        title = arguments.title(name)
        flag: dict[str, Any] = option.flag | {"help": arguments.help(name)}
        if not title.startswith("--"):
            parser.add_argument(name, **flag)
            continue
        flag.setdefault("required", name in required)
        heading = None if flag["required"] else _heading(arguments, name)
        if heading not in groups:
            groups[heading] = parser.add_argument_group(heading)
        group = groups[heading].add_mutually_exclusive_group() if option.opposite else groups[heading]
        group.add_argument(title, default=None, **flag)
        if option.opposite:
            group.add_argument(option.opposite[0], dest=name, action="store_false", help=option.opposite[1])


def _heading(arguments: type, name: str) -> str | None:
    """That of the class which declares the option."""
    owner = next(each for each in arguments.__mro__ if name in each.__annotations__)
    return vars(owner).get("heading")
