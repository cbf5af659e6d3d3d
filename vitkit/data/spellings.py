"""Which labels are one class written in several ways, and which stand for no class at all."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping

from ..support.text import first_few

EXCEL_RETURN = "_x000D_"  # how a workbook stores a carriage return
_LOOKALIKES = str.maketrans("\u2010\u2013\u2014\u2212\u2018\u2019", "----''")
_LAST_MARKS = " .,;:!\u3002\u3001"
_JOINTS = re.compile(r"(?<=[^\W_])(?:[_\s]+(?:-[_\s]+)?|-)(?=[^\W_])")  # The sign in "grade -1" is none.
_SHORT_WORDS = "no", "of", "ok"
_NUMBER = re.compile(r"[+-]?(\d{1,15}([.,]\d*)?|[.,]\d+)(e[+-]?\d{1,2})?", re.IGNORECASE)
_NO_CLASS = re.compile(
    r"(un|not |non )(label+ed|annotated|tagged)( data| images)?|(no|missing) ?label|to ?label|to ?do|tbd|n/a|nan|null"
)
_MARKS_FOR_NONE = re.compile(r"\?+|-+")


def as_number(name: str) -> float | None:
    return float(name.replace(",", ".")) if _NUMBER.fullmatch(name) else None


def preferred_spellings(counts: Mapping[str, int], classes: Collection[str]) -> dict[str, str]:
    """For each name, its class: one of `classes`, or else the plainest and commonest way in which it is written."""
    known, chosen = _grouped(classes, _meaning), {}
    for meaning, names in _grouped(counts, _meaning).items():
        best = max(sorted(names), key=lambda name: (name == _plain(name), counts[name], name.islower()))
        matching = known.get(meaning) or [best.replace(EXCEL_RETURN, "").strip() or best]
        for name in names:
            if name not in classes and len(matching) > 1:
                raise ValueError(
                    f"the label {name!r} could be {first_few(map(repr, matching))}; spell it as one of them"
                )
            chosen[name] = name if name in classes else matching[0]
    for names in _grouped(dict.fromkeys(chosen.values()), _possible_meaning).values():
        if len(names) > 1 and not all(name in classes for name in names):
            raise ValueError(
                f"the labels {first_few(map(repr, names))} may be one class or several; spell them alike, "
                "or pass --exact-labels to keep them apart"
            )
    return chosen


def placeholders(names: Collection[str], trained_on: Collection[str], classes: Collection[str]) -> set[str]:
    """The names that mark an image as not labelled yet."""
    meanings = {name: _meaning(name).casefold() for name in names if name not in classes}
    found = {name for name, meaning in meanings.items() if _NO_CLASS.fullmatch(meaning.strip("_()[]<>"))}
    marks = {name for name, meaning in meanings.items() if _MARKS_FOR_NONE.fullmatch(meaning)}
    if all(len(name) > 1 and any(map(str.isalpha, name)) for name in {*names, *classes} - marks):  # Not + and -
        found |= marks
    minus_one = {name for name, meaning in meanings.items() if meaning == "-1"}
    if minus_one and (classes or not _is_minus_one_a_class(set(trained_on) - found)):
        found |= minus_one
    return found


def _is_minus_one_a_class(names: set[str]) -> bool:
    numbers = {as_number(_plain(name)) for name in names}
    if numbers == {-1, 0, 1}:
        raise ValueError(
            "beside 0 and 1, the label -1 may be a class or mean unlabelled; remove those images, "
            "or pass --exact-labels to keep it as a class"
        )
    return numbers == {-1, 1} or any(number is not None and number < 0 for number in numbers - {-1})


def _grouped(names: Iterable[str], key: Callable[[str], str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for name in names:
        groups[key(name)].append(name)
    return groups


def _plain(name: str) -> str:
    """Without what keyboards and spreadsheets add."""
    text = unicodedata.normalize("NFKC", name.replace(EXCEL_RETURN, "")).translate(_LOOKALIKES)
    text = " ".join("".join(c for c in text if unicodedata.category(c) != "Cf").split())
    text = text.rstrip(_LAST_MARKS) or text
    return re.sub(r"^(-?\d+)[.,]00?$", r"\1", text)


def _meaning(name: str) -> str:
    """The same for names that are plainly one. The case of a letter or two may be what tells classes apart."""

    def fold(word: re.Match[str]) -> str:
        return word[0].casefold() if len(word[0]) > 2 or word[0].lower() in _SHORT_WORDS else word[0]

    return re.sub(r"[^\W\d_]+", fold, _JOINTS.sub(" ", _plain(name)))


def _possible_meaning(name: str) -> str:
    """The same also for a and A, 01 and 1, and cat? and cat."""
    number = as_number(_plain(name))
    return (_meaning(name).casefold().rstrip("? ") or name) if number is None else repr(number)
