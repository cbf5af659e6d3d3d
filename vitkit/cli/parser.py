"""The commands and their flags, made from the declarations in `api`."""

import argparse
import textwrap
from dataclasses import MISSING, dataclass, fields
from typing import Any, NoReturn

from .. import __version__, api
from ..api.arguments import COMMANDS, Arguments
from ..support.options import declared


@dataclass(frozen=True)
class _Introduction:
    """What starts the help of a command with many flags."""

    usage: str | None = None  # in place of a list of them all
    example: str = ""
    main_options: tuple[str, ...] = ()


_INTRODUCTIONS = {
    "train": _Introduction(
        "vitkit train DATA --output DIR [options]",
        "For example, if photos/ has a subfolder for each class:\n\n  vitkit train photos/ --output my-model",
        ("output", "model", "time_limit", "epochs", "push_to_hub"),
    )
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"vitkit: error: {message}; see `{self.prog} --help`\n")


class _Help(argparse.RawDescriptionHelpFormatter):
    def _split_lines(self, text: str, width: int) -> list[str]:
        """Flags and Hub ids stay whole, so that they can be copied."""
        return textwrap.wrap(text, width, break_on_hyphens=False, break_long_words=False)


class _StoreOnce(argparse.Action):
    """argparse's own action would drop all but the last value."""

    def __call__(self, parser: argparse.ArgumentParser, given: Any, values: Any, flag: str | None = None) -> None:
        if getattr(given, self.dest) is not None:
            cure = "give it once, with all its values" if self.nargs else "it takes one value, so give it once"
            parser.error(f"{flag} is given twice; {cure}")
        setattr(given, self.dest, values)


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="vitkit", description="Train, run and share Vision Transformers. Start with `vitkit demo`.")
    parser.add_argument("--version", action="version", version=f"vitkit {__version__}")
    choices = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for function in *api.EVERYDAY_COMMANDS, *api.OTHER_COMMANDS:
        name, sentence = function.__name__, str(function.__doc__).partition("\n")[0]
        introduction = _INTRODUCTIONS.get(name, _Introduction())
        command = choices.add_parser(
            name,
            help=sentence[:1].lower() + sentence[1:-1],
            description=f"{sentence}\n{introduction.example}",
            usage=introduction.usage,
            formatter_class=_Help,
            add_help=False,
            allow_abbrev=False,
        )
        _add_options(command, COMMANDS[name], introduction.main_options)
        general = command.add_argument_group("every command")
        general.add_argument("--json", action="store_true", help="print JSON on standard output")
        general.add_argument("-h", "--help", action="help", help="show this help")
    return parser


def _add_options(parser: argparse.ArgumentParser, arguments: type[Arguments], main: tuple[str, ...]) -> None:
    """A flag that is left out is None, so that the command can tell it from one that was given."""
    groups: dict[str | None, Any] = {None: parser}
    options = declared(arguments)
    required = {each.name for each in fields(arguments) if each.default is MISSING}
    for name in dict.fromkeys([*main, *options]):
        option, title = options[name], arguments.title(name)
        flag: dict[str, Any] = option.flag | {"help": arguments.help(name)}
        if not title.startswith("--"):
            parser.add_argument(name, **flag)
            continue
        flag.setdefault("action", _StoreOnce)
        flag.setdefault("required", name in required)
        heading = None if flag["required"] or name in main else _heading(arguments, name)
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
