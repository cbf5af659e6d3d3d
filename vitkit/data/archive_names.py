"""The encoding of the names in a zip, which Windows and macOS both leave unstated."""

import codecs
import logging
import re
import zipfile
from itertools import pairwise
from pathlib import Path

import chardet

from ..support.text import first_few

_STATES_UTF8, _MADE_ON_WINDOWS = 0x800, 0
_WESTERN = "cp850"  # It has every accented letter of cp437, at the same place.
_DOUBLE_BYTE = "cp932", "gbk", "cp949", "cp950"
_RIVALS = "cp852", "cp857", "cp1252"
_CLEAR_LEAD = 0.01  # in the detector's confidence, which for a word or two is a few hundredths
# One Windows saves its tables in the first of a pair and the names in its zips in the second.
_FOR_NAMES = {
    "iso8859-1": "cp850",
    "cp1250": "cp852",
    "cp1251": "cp866",
    "cp1252": "cp850",
    "cp1253": "cp737",
    "cp1254": "cp857",
    "cp1257": "cp775",
}
_WORD = re.compile(r"[A-Za-z\x80-\U0010ffff]+")
_WESTERN_WORD = re.compile(r"(?=.*[a-z])[a-zà-öø-ýß]+|[àéè]", re.IGNORECASE)
_NUMBER_SIGN = re.compile(r"(\d|\bn)[°ºª]", re.IGNORECASE)
logger = logging.getLogger("vitkit")


def names_encoding(archive: Path, given: str | None) -> str:
    """`given` may be meant for a table inside, so names that are plainly in another encoding are read in that."""
    with zipfile.ZipFile(archive) as zipped:  # It reads unstated names as cp437, which loses no byte.
        unstated = [info for info in zipped.infolist() if not info.flag_bits & _STATES_UTF8]
    parts = (part for info in unstated for part in info.orig_filename.split("/") if not part.isascii())
    names = "/".join(dict.fromkeys(parts)).encode("cp437")
    is_from_windows = any(info.create_system == _MADE_ON_WINDOWS for info in unstated)
    if _decodes(names, "utf-8") and not (is_from_windows and _may_be_utf8_by_chance(names.decode())):
        return "utf-8"
    if given:
        fitting = [each for each in (given, _FOR_NAMES.get(codecs.lookup(given).name, given)) if _decodes(names, each)]
        if fitting:
            return min(fitting, key=lambda encoding: _oddities(names.decode(encoding)))
    shown = first_few(names.decode(_WESTERN).split("/"), 3)
    if not _is_western(names):
        raise ValueError(
            f"{archive} does not state the encoding of its names, which as Western European read {shown}; "
            "pass --encoding with cp850 (Western), cp852 (Central European), cp857 (Turkish), cp866 (Cyrillic), "
            "cp932 (Japanese), gbk (Chinese), cp949 (Korean) or whichever it is"
        )
    logger.info(f"reading the names in {archive} as Western European: {shown}")
    return _WESTERN


def _decodes(names: bytes, encoding: str) -> bool:
    try:
        names.decode(encoding)
    except UnicodeError:
        return False
    return True


def _may_be_utf8_by_chance(names: str) -> bool:
    """One Chinese character in GBK often is: that for a cat reads as è."""
    return bool(names) and all(re.fullmatch(r"[\x80-\u07ff]{1,2}", word) for word in _foreign_words(names))


def _is_western(names: bytes) -> bool:
    """A detector alone cannot tell from a few words, so they must also have the shape of Western ones."""
    reading = _NUMBER_SIGN.sub(" ", names.decode(_WESTERN))
    if reading.isascii():
        return True
    if _oddities(reading) or not all(map(_WESTERN_WORD.fullmatch, _foreign_words(reading))):
        return False
    for encoding in _DOUBLE_BYTE:  # Their second bytes may be letters: "ön" is a horse in Japanese.
        if _decodes(names, encoding) and not re.search("[A-Za-z]", "".join(_foreign_words(names.decode(encoding)))):
            return False
    return not _reads_better_otherwise(" ".join(_foreign_words(reading)))


def _reads_better_otherwise(words: str) -> bool:
    """The Polish "biały" has the shape of a Western word too, as "biaêy"."""
    raw = words.encode(_WESTERN)
    western, other = 0.0, 0.0
    for found in chardet.detect_all(raw, ignore_threshold=True, include_encodings=(_WESTERN, *_RIVALS)):
        if raw.decode(found["encoding"] or _WESTERN, "replace") == words:
            western = max(western, found["confidence"])
        else:
            other = max(other, found["confidence"])
    return other > western + _CLEAR_LEAD


def _foreign_words(names: str) -> list[str]:
    return list(dict.fromkeys(word for word in _WORD.findall(names) if not word.isascii()))


def _oddities(names: str) -> int:
    """What a wrong encoding makes of letters: symbols, and capitals in the middle of a word."""
    return sum(
        not letter.isalpha() or (letter.isupper() and before.islower())
        for before, letter in pairwise(f" {names}")
        if not letter.isascii()
    )
