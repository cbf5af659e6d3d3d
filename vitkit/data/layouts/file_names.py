"""Images with their class in their name, such as cat.0.jpg or Maine_Coon_12.jpg."""

import logging
import re
from collections import Counter
from pathlib import Path

from ...support.text import clean_label, first_few
from ..options import ReadOptions
from ..splits import LabelledData, Split, split_named
from .folders import is_plumbing, leave_out
from .survey import Survey

_NAME_AND_NUMBER = re.compile(r"(.*?[^\W\d_])[ ._(-]*\d+\)?")
_CAMERA_NAMES = re.compile(
    r"(img|image|dsc[nf]?|pxl|p|mvimg|photo|pic|picture|frame|scan|screenshot)\b.*", re.IGNORECASE
)
logger = logging.getLogger("vitkit")


def recognises(survey: Survey) -> bool:
    """Only where no folder could be a class, and the names sort the training images into a few large ones."""
    return not _has_class_folders(survey) and names_sort_images(survey)


def names_sort_images(survey: Survey) -> bool:
    counts = Counter(map(_class_of, next(iter(_by_split(survey).values()), [])))
    are_names = not any(name is None or split_named(name) or _CAMERA_NAMES.fullmatch(name) for name in counts)
    return are_names and len(counts) > 1 and counts.total() >= 2 * len(counts)


def read(survey: Survey, options: ReadOptions) -> LabelledData:
    data = LabelledData()
    for split, images in _by_split(survey).items():
        names = [_class_of(image) for image in images]
        if split == "test" and not set(names) & set(data.classes):
            leave_out(data, images, "the test images have no class in their names")
        elif None in names:
            raise ValueError(f"{images[names.index(None)]} has no class in its file name; name it like cat.1.jpg")
        else:
            data.add(split, Split.of(images, [(str(name),) for name in names]))
    logger.warning(f"taking the classes from the file names ({first_few(data.classes)}); else use a folder per class")
    return data


def _has_class_folders(survey: Survey) -> bool:
    """A lone folder may be a class too, as good/ is before the first defect is found."""
    if survey.subfolders and not all(split_named(name) or is_plumbing(name) for name in survey.by_folder):
        return True
    return any(map(_has_class_folders, survey.subfolders.values()))


def _by_split(survey: Survey) -> dict[str, list[str]]:
    """The training images first."""
    if len(survey.by_folder) == 1 and survey.only_folders:
        return _by_split(*survey.subfolders.values())
    splits: dict[str, list[str]] = {"train": []}
    for name, images in survey.by_folder.items():
        splits.setdefault(split_named(name) or "train", []).extend(images)
    return splits


def _class_of(image: str) -> str | None:
    match = _NAME_AND_NUMBER.fullmatch(Path(image).stem)
    return clean_label(match[1]) if match else None
