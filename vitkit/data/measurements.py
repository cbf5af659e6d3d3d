"""Labels that are numbers: tell them from classes, and read them as people write them."""

import logging
import math
import re
import unicodedata
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..support.text import first_few
from .labels import label_counts
from .splits import LabelledData, words_of

_STAND_IN_NAME = "value"  # where the labels are in no column
_MOST_GRADES, _FEWEST_WHOLE = 20, 10
_LONGEST = 64  # characters
_LARGEST = 1e30  # A model answers in float32.
_WRITTEN = re.compile(
    r"(?P<sign>[+-]?)(?P<currency>[$€£¥]?) ?(?P<digits>[.,]?\d(?:[\d.,]|[ '](?=\d{3}))*)(?P<power>e[+-]?\d{1,3})?"
    r" ?(?P<unit>[%‰°$€£¥]\w?|[^\W\d_]{1,8}[23]?(?:/[^\W\d_]{1,4}[23]?)?)?",
    re.IGNORECASE,
)
_PLAIN = {mark: re.compile(rf"\d*[{mark}]?\d*") for mark in ".,"}
_GROUPED = {
    mark: re.compile(rf"[1-9]\d{{0,2}}([ '{other}])\d{{3}}(\1\d{{3}})*([{mark}]\d*)?") for mark, other in (".,", ",.")
}
_NAMES_A_CLASS = re.compile(r"label(s|name)?|class(es|name)?|category|target|species|serial|code|sku|no|id")
logger = logging.getLogger("vitkit")


class Written(NamedTuple):
    readings: dict[str, float]  # by decimal mark: what it means if that is the mark
    unit: str

    @property
    def has_fraction(self) -> bool:
        return any(value % 1 for value in self.readings.values())


def as_written(text: str) -> Written | None:
    """None unless it is a number, perhaps with a unit."""
    if len(text) > _LONGEST:
        return None
    found = _WRITTEN.fullmatch(unicodedata.normalize("NFKC", text).replace("\u2212", "-").strip())
    if found is None or (found["currency"] and found["unit"]):
        return None
    digits, readings = found["digits"], {}
    for mark in ".,":
        if _PLAIN[mark].fullmatch(digits) or _GROUPED[mark].fullmatch(digits):
            plain = re.sub(rf"[^\d{mark}]", "", digits).replace(mark, ".")
            readings[mark] = float(found["sign"] + plain + (found["power"] or ""))
    return Written(readings, found["currency"] or found["unit"] or "") if readings else None


def numbers_among(names: Iterable[str]) -> dict[str, Written]:
    return {name: written for name in names if (written := as_written(name))}


def are_measurements(data: LabelledData, classes: Collection[str]) -> bool:
    """Weights and prices would each become a class of an image or two. A model's `classes` are never measurements."""
    counts = label_counts(data.learned_splits)
    numbers = numbers_among(name for name in counts if name not in classes)
    source, column = _label_column(data)
    if (data.layout and not source) or len(numbers) < 0.8 * len(counts):
        return False
    is_sparse = 2 * len(counts) > counts.total()
    fractions = [name for name, written in numbers.items() if written.has_fraction]
    is_continuous = len(fractions) > 1 and (len(numbers) > _MOST_GRADES or (is_sparse and len(numbers) > 2))
    is_one_kind = len({written.unit for written in numbers.values()}) == 1
    if not (is_continuous or (source and is_sparse and is_one_kind and len(numbers) >= _FEWEST_WHOLE)):
        return False
    may_be_ids = not is_continuous and any(map(_NAMES_A_CLASS.fullmatch, words_of(column)))
    if classes or may_be_ids:
        cure = "give labels that are the model's classes" if classes else "pass --task regression to predict them"
        raise ValueError(
            f"the column {column!r} of {source or 'the data'} holds numbers that hardly repeat ({len(counts)} "
            f"different ones in {counts.total()} rows, such as {first_few(fractions or numbers, 2)}); {cure}, "
            "--label-column for another column, or --task classification to make a class of each"
        )
    return True


def read_values(data: LabelledData) -> None:
    """Each label becomes its image's value, and the column's name the one class."""
    places: dict[str, str] = {}  # of each text, the first image that has it
    for split in data.splits.values():
        for index, names in enumerate(split.labels):
            if (text := ";".join(names or ())) not in places:
                places[text] = split.describe(index)
    numbers = numbers_among(places)
    if others := [text for text in places if text not in numbers]:
        raise ValueError(f"{places[others[0]]} has the value {others[0]!r}, which is not one number; correct it")
    data.unit, values = _unit(numbers, places), _values(numbers, places)
    name = _label_column(data)[1]
    for key, split in data.splits.items():
        own = np.array([values[";".join(names or ())] for names in split.labels])
        data.splits[key] = replace(split, labels=[(name,)] * len(split), values=own)
    span = f"{min(values.values()):g} to {max(values.values()):g} {data.unit}".strip()
    logger.info(f"reading {name!r} as numbers, from {span}")


def describe_values(data: LabelledData) -> dict[str, float] | None:
    values = [split.values for split in data.splits.values() if split.values is not None]
    if not values:
        return None
    least, median, most = np.quantile(np.concatenate(values), [0, 0.5, 1]).tolist()
    return {"least": least, "median": median, "most": most}


def suggest_regression(classes: Collection[str]) -> None:
    numbers = numbers_among(classes)
    if 2 < len(numbers) == len(classes) and len({written.unit for written in numbers.values()}) == 1:
        logger.info("the classes are numbers; if they are grades or amounts, --task regression uses their order")


def _label_column(data: LabelledData) -> tuple[str, str]:
    """The first table, if there is one with a single label column, and that column's name."""
    source, roles = next(iter(data.columns.items()), ("", {"label": []}))
    if len(roles["label"]) != 1:
        return "", _STAND_IN_NAME
    return source, _STAND_IN_NAME if roles["label"][0].isdecimal() else roles["label"][0]  # A table may have no header.


def _unit(numbers: dict[str, Written], places: dict[str, str]) -> str:
    """A zero needs none. Any other bare number may be in another: 0.4 beside 40% is 40% or 0.4%."""
    examples = {written.unit: text for text, written in numbers.items() if any(written.readings.values())}
    if len(examples) > 1:
        first, second = list(examples.values())[:2]
        raise ValueError(
            f"{places[first]} has the value {first!r}, and {places[second]} has {second!r}; write all in one unit"
        )
    return next(iter(examples), "")


def _values(numbers: dict[str, Written], places: dict[str, str]) -> dict[str, float]:
    """1,234 may be either of two numbers. The values that have only one reading tell which mark is the decimal one."""
    marks = {mark for written in numbers.values() if len(written.readings) == 1 for mark in written.readings}
    values = {}
    for text, (readings, _) in numbers.items():
        possible = {value for mark, value in readings.items() if len(readings) == 1 or mark in (marks or readings)}
        if not marks and "," not in text:  # as every program writes a fraction
            possible = {readings["."]}
        if len(possible) > 1:
            raise ValueError(
                f"{places[text]} has the value {text!r}, which may be {min(possible):g} or {max(possible):g}; "
                "write the values with a decimal point, and no mark between thousands"
            )
        values[text] = possible.pop()
        if not math.fabs(values[text]) < _LARGEST:
            raise ValueError(
                f"{places[text]} has the value {text!r}, past the limit of {_LARGEST:g}; use a larger unit"
            )
    return values
