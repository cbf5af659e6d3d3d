"""Sets that mark objects in each image. They are recognised only to say so."""

import re
from itertools import islice
from pathlib import Path

from ..options import ReadOptions
from ..splits import LabelledData, split_named
from ..tables.columns import DETECTION_CURE
from .folders import is_plumbing
from .survey import Survey

_FORMATS = {  # suffix: the format, and what the start or the end of such a file holds
    ".xml": ("Pascal VOC", re.compile(rb"<bndbox>")),
    ".json": ("COCO", re.compile(rb'"(bbox|iscrowd|supercategory)"')),
    ".txt": ("YOLO", re.compile(rb"\A\d+( +[01]\.\d+){4}")),
}
_FILES_TO_TRY, _BYTES_TO_TRY = 20, 2**16


def recognises(survey: Survey) -> bool:
    return not _has_classes(survey) and _find(survey) is not None


def refuse(survey: Survey, options: ReadOptions) -> LabelledData:
    kind, file = _find(survey) or ("no known", "its files")
    raise ValueError(f"{survey.root} is a detection set, in {kind}'s form (see {file}); {DETECTION_CURE}")


def _has_classes(survey: Survey) -> bool:
    """Some sets, such as Stanford Dogs, keep boxes beside their class folders."""
    names = [name for name in survey.subfolders if not (split_named(name) or is_plumbing(name))]
    return len(names) > 1 or any(map(_has_classes, survey.subfolders.values()))


def _find(survey: Survey) -> tuple[str, Path] | None:
    for suffix, (kind, pattern) in _FORMATS.items():
        for file in islice((file for file in survey.other_files if file.suffix == suffix), _FILES_TO_TRY):
            with file.open("rb") as content:
                start = content.read(_BYTES_TO_TRY)
                content.seek(max(0, file.stat().st_size - _BYTES_TO_TRY))
                if pattern.search(start + content.read()):
                    return kind, file
    return None
