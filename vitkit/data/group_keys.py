"""What tells that photos are of one patient, video or sitting: a table's columns, subfolders, and EXIF time.

Such a group key gives each image a number. The images of one group share it, and 0 says nothing.
"""

import hashlib
import io
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime
from functools import cache
from itertools import takewhile, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from ..image_reading import DECODER_ERRORS, open_image
from ..support.image_files import content_of
from ..support.text import clean_label
from .splits import GroupKey, LabelledData, Labels, split_mentioned, words_of

_GROUP_NOUNS = (
    r"patient|pat|subject|subj|participant|person|individual|donor|case|study|series|exam|visit|encounter|scan|lesion"
    r"|slide|specimen|video|vid|clip|movie|recording|sequence|seq|burst|track|session|sitting|shoot|occasion|group"
    r"|site|hospital|clinic|location|station|deployment|camera|cam|scanner|farm|field|plot|flight|trip|dive|plant|tree"
    r"|animal|batch|lot|plate|experiment"
)
_TIMES = r"(capture|acquisition|study|photo|image|visit)?(date|day|datetime|timestamp)(taken|original)?|taken(at|on)?"
_IDS = r"(instance)?(u|uu|gu)?id|identifier|no|nr|num|number|code|key|ref|idx|index"
_GROUP_COLUMN = re.compile(
    rf"(id|source|src|orig|original|anon|capture)?({_GROUP_NOUNS})s?({_IDS}|name|file|filename|path)?|pid|{_TIMES}"
)
_NUMBERED_COLUMN = re.compile(rf"({_GROUP_NOUNS})({_IDS})|patient|participant")
_OTHER_IDS = re.compile(
    r"label|class|categor|species|breed|taxon|target|type|grade|diagnos|disease|tag|split|fold|licen"
    r"|image|img|photo|file|row|annotat|rater|review|worker|user|task|project"
)
_MONTHS = r"jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_DATED_FOLDER = re.compile(
    rf"(?<![^\W_])((19|20)\d\d(\d\d|\d\d\d\d)?(?![^\W_])|\d+[-_.]\d+[-_.]\d+|({_MONTHS})[a-z]*[\W_]*\d)"
)
_NAMED_FOLDER = re.compile(
    rf"({_GROUP_NOUNS}|day|week|run|take)([\W_]*\d.*|[\W_]+[a-z])|(patient|subject|participant|session|video|site)[\W_].+"
)
_PICTURE_SIZE = re.compile(r"\d+ ?(x\d*|px)")
_GAPS = 10, 120, 1800, 6 * 3600  # seconds without a photo, which end a burst, a scene, a sitting and a day


def number_of(name: object) -> int:
    """The same in every table and folder."""
    return int.from_bytes(hashlib.sha256(ascii(name).casefold().encode()).digest()[:8])


def names_group(column: str) -> bool:
    """As `Patient ID`, `video` and `wafer_id` do, but not `patient_age` or `class_id`."""
    words = words_of(column)
    letters = "".join(words)
    is_id = len(words) > 1 and re.fullmatch("(u|uu)?id", words[-1]) and not _OTHER_IDS.search(letters)
    return bool(is_id or _GROUP_COLUMN.fullmatch(letters))


def is_never_a_label(column: str) -> bool:
    """`patient_id` is none, but `animal` or `subject` may be."""
    return bool(_NUMBERED_COLUMN.fullmatch("".join(words_of(column))))


def add_subfolder_keys(data: LabelledData) -> None:
    """A key for each depth, as in cat/2024/05/01. A folder of one name in two classes is one group."""
    folders = {name: list(map(_folder_of, split.file_names())) for name, split in data.splits.items()}
    paths = {folder: Path(folder).absolute() for folder in set().union(*folders.values()) if folder is not None}
    levels = zip(*(path.parts for path in paths.values()), strict=False)
    shared = sum(1 for _ in takewhile(lambda names: len(set(names)) == 1, levels))

    @cache
    def numbers(folder: str | None, labels: Labels | None) -> list[int]:
        return [] if folder is None else list(map(number_of, _group_folders(paths[folder], shared, labels or ())))

    for name, split in data.splits.items():
        rows = list(map(numbers, folders[name], split.labels))
        columns = enumerate(zip_longest(*rows, fillvalue=0))
        keys = {GroupKey("subfolder", depth): np.array(column, np.uint64) for depth, column in columns}
        data.splits[name] = replace(split, group_keys=split.group_keys | keys)


def _folder_of(file: str | None) -> str | None:
    return None if file is None else os.path.dirname(file)  # noqa: PTH120  (pathlib is ten times slower)


def _group_folders(folder: Path, shared: int, labels: Labels) -> Iterator[tuple[str, ...]]:
    """Dates, and names such as video_3; inside a class's folder, also p07 or 12. Kinds such as dog/poodle are none.

    Every image lies under the first `shared` parts of the path.
    """
    names, is_in_class = list[str](), False
    for depth, part in enumerate(folder.parts):
        name = part.casefold()
        if clean_label(part) in labels:
            is_in_class = depth >= shared - 1
        elif depth < shared or split_mentioned(name) or _PICTURE_SIZE.fullmatch(name):
            continue
        elif _DATED_FOLDER.search(name) or _NAMED_FOLDER.fullmatch(name) or (is_in_class and re.search(r"\d", name)):
            # Each class may count its folders from 1.
            names.append(str(Path(*folder.parts[: depth + 1])) if len(name) < 4 and name.isdecimal() else name)
            yield tuple(names)


def time_taken(image: Any) -> int:
    """In seconds by the camera's clock, or 0."""
    source = content_of(image)
    try:
        if isinstance(source, str | bytes):
            with Path(source).open("rb") if isinstance(source, str) else io.BytesIO(source) as file:
                return _exif_time(open_image(file))
        return _exif_time(source) if isinstance(source, Image.Image) else 0
    except DECODER_ERRORS:  # Damaged EXIF data, which the reader reports, or a clock that was never set
        return 0


def _exif_time(image: Image.Image) -> int:
    exif = Image.Image.getexif(image)  # PNG's own method decodes the picture.
    written = exif.get_ifd(ExifTags.IFD.Exif).get(ExifTags.Base.DateTimeOriginal)
    if written is None and ExifTags.Base.Software not in exif:  # An editor puts the time of its saving here.
        written = exif.get(ExifTags.Base.DateTime)
    fields = re.findall(r"\d+", str(written))[:6]
    if len(fields) < 6:
        return 0
    moment = datetime.strptime(" ".join(fields), "%Y %m %d %H %M %S")
    return int((moment - datetime.min).total_seconds())


def time_keys(times: np.ndarray) -> dict[GroupKey, np.ndarray]:
    """From each image's `time_taken`."""
    moments, moment_of = np.unique(times, return_inverse=True)
    if not moments.any():
        return {}
    pauses = np.diff(moments, prepend=0)
    return {GroupKey("EXIF time", gap): np.cumsum(pauses > gap, dtype=np.uint64)[moment_of] for gap in _GAPS}
