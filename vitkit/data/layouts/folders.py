"""One subfolder per class, with the splits above them, below them, or nowhere."""

import logging
import re
from collections import Counter
from collections.abc import Iterable

from ...support.outputs import UNFINISHED
from ...support.text import clean_label, first_few
from ..files import SAVED_MODEL, is_litter
from ..options import ReadOptions
from ..splits import LabelledData, Split, split_mentioned, split_named, subject_of
from ..tables.columns import IMAGE_FOLDERS, is_named
from .survey import Survey

UNDECIDED = "_unsure", "_unknown"  # as `predict --sort-into` leaves them
_MASKS = r"(seg)?masks?|labels|annotations?|segmentations?(class|object)?|groundtruth|trimaps"
_HELD_OUT = r"(test(ing)?|val(idation)?)(set|data|images)?"
_MARKED = re.compile(r"[#@$~][^\W\d]")  # as file servers mark their own folders
_TO_PREDICT = re.compile(r"pred(?!at)|unlabel|submi", re.IGNORECASE)
logger = logging.getLogger("vitkit")


class NoLabels(ValueError):
    """The folder's structure gives no image a label."""


def is_plumbing(name: str) -> bool:
    """Whether a folder's name tells what kind of file is in it, not what the pictures show."""
    return is_named(name, rf"({IMAGE_FOLDERS}|{_MASKS})\d*")


def leave_out(data: LabelledData, images: list[str], why: str) -> None:
    logger.warning(f"{why}, so {len(images)} are left out: {first_few(images, 2)}")
    data.ignored |= dict.fromkeys(images, why)


def has_split_folders(survey: Survey) -> bool:
    """A class may be called "train" or "test tube", so the name of a folder does not settle it."""
    named = {name: folder for name, folder in survey.subfolders.items() if split_mentioned(name)}
    others = [name for name in survey.subfolders if name not in named and not _TO_PREDICT.search(name)]
    with_classes = [name for name, folder in named.items() if folder.only_folders]
    several_splits = len({split_mentioned(name) for name in named}) > 1
    subjects = set(map(subject_of, named))  # pets_train and pets_test have one; "train car" and "test tube" have two.
    if len(subjects - {""}) > 1 or (len(subjects) > 1 and not _share_classes(named.values())):
        if _share_classes(named.values()) or any(
            len(named[name].subfolders) > 1 for name in filter(split_named, named)
        ):
            raise ValueError(
                f"in {survey.root}, {first_few(named)} could be splits or classes; "
                "pass --layout split-folders or --layout class-folders"
            )
        return False
    if not others:
        return bool(named) and (all(map(split_named, named)) or (several_splits and bool(with_classes)))
    if any(len(named[name].subfolders) > 1 and (split_named(name) or several_splits) for name in with_classes):
        raise ValueError(
            f"in {survey.root}, {first_few(named)} could be splits but {first_few(others)} cannot; pass "
            f"--layout split-folders to leave {first_few(others)} out, or --layout class-folders if all are classes"
        )
    return False


def _share_classes(folders: Iterable[Survey]) -> bool:
    """Whether two subfolders' names recur, as those of the classes do in each split."""
    counts = Counter(name for folder in folders for name in class_level(folder).subfolders)
    return sum(count > 1 for count in counts.values()) > 1


def read_split_folders(survey: Survey, options: ReadOptions) -> LabelledData:
    data = LabelledData()
    _require_no_loose(survey)
    for name, folder in survey.subfolders.items():
        split = split_mentioned(name)
        folder = class_level(folder)
        if split is None:
            leave_out(data, folder.images, f"{name} is not a split")
        elif split == "test" and not has_classes(folder):
            leave_out(data, folder.images, f"the images in {name} have no class folders")
        elif not has_classes(folder):
            any_labels = any(has_classes(class_level(each)) for each in survey.subfolders.values())
            raise (ValueError if any_labels else NoLabels)(
                f"no label for {first_few(folder.images, 3)}; move each image into a class folder, or list them in a "
                f"manifest; if {name} is itself a class, pass --layout class-folders"
            )
        else:
            data.add(split, read_classes(folder, data, options))
    return data


def class_level(split: Survey) -> Survey:
    """Inside seg_train/seg_train/ or train/images/."""
    if len(split.subfolders) == 1 and not split.loose:
        ((name, inner),) = split.subfolders.items()
        repeats_split = split_mentioned(name) and (
            len(inner.subfolders) > 1 or subject_of(name) in ("", subject_of(split.root.name))
        )
        if inner.only_folders and (is_plumbing(name) or repeats_split):
            return class_level(inner)
    return split


def has_classes(folder: Survey) -> bool:
    """A lone train/images/ or test/test/ is not a class."""
    names = list(folder.subfolders)
    return bool(names) and not (len(names) == 1 and (is_plumbing(names[0]) or names[0] == folder.root.name))


def has_splits_in_classes(survey: Survey) -> bool:
    inner = [split_named(name) for folder in survey.subfolders.values() for name in folder.by_folder]
    return survey.only_folders and None not in inner and "train" in inner and len(set(inner)) > 1


def read_splits_in_classes(survey: Survey, options: ReadOptions) -> LabelledData:
    data = LabelledData()
    _require_no_loose(survey)
    _report_lost_classes(survey, data)
    for name, folder in survey.subfolders.items():
        for split, images in folder.by_folder.items():
            data.add(split_named(split) or "train", Split.of(images, [(clean_label(name),)] * len(images)))
    return data


def read_class_folders(survey: Survey, options: ReadOptions) -> LabelledData:
    data = LabelledData()
    if not survey.images:
        raise ValueError(
            f"found no images in {survey.root}; put them in one subfolder per class, such as cat/ and dog/, "
            "and unpack any archives inside it"
        )
    if not (options.layout or options.exact_labels):
        _require_no_stray_split(survey)
    data.add("train", read_classes(survey, data, options))
    return data


def _require_no_stray_split(survey: Survey) -> None:
    """cat/, dog/ and test/ are not three classes, though control/ and test/ are two."""
    held_out = [name for name in survey.subfolders if is_named(name, _HELD_OUT)]
    if held_out and len(survey.subfolders) - len(held_out) > 1 and "train" not in survey.subfolders:
        raise ValueError(
            f"in {survey.root}, {first_few(held_out)} lies among the classes but is named as a split; "
            "move it away, or pass --layout class-folders if it is a class"
        )


def read_classes(folder: Survey, data: LabelledData, options: ReadOptions) -> Split:
    """What is left out is noted in `data`. With `--layout class-folders`, every folder is taken at its word."""
    _require_no_loose(folder)
    is_literal = options.layout == "class-folders"
    if not is_literal:
        _question_names(folder)
    images, labels = [], []
    for name, inside in folder.subfolders.items():
        if name in UNDECIDED and not is_literal:
            leave_out(data, inside.images, f"the images in {name} have no label yet")
        masks = [] if is_literal else _masks_in(inside)
        if masks:
            leave_out(data, masks, "masks are not photos (--layout class-folders keeps them)")
        photos = [image for image in inside.images if image not in data.ignored]
        images += photos
        labels += [(clean_label(name),)] * len(photos)
    _report_lost_classes(folder, data)
    return Split.of(images, labels)


def _report_lost_classes(folder: Survey, data: LabelledData) -> None:
    """What lies among the classes and gave no image: it may hold only videos, or lead to a drive that is away."""
    lost = []
    for entry in sorted(folder.root.iterdir()) if folder.is_whole else ():
        if entry.name in folder.subfolders or is_litter(entry.name) or entry.is_file():
            continue
        data.ignored[str(entry)] = "a folder with no images"
        is_output = folder.ignored.get(str(entry)) == SAVED_MODEL or any(entry.glob(f"*{UNFINISHED}*"))
        if not (is_output or is_plumbing(entry.name) or entry.name in UNDECIDED):
            lost.append(entry)
    if lost:
        logger.warning(f"found no images in {first_few(lost)}, so no class comes from there; add some, or move it away")


def _masks_in(folder: Survey) -> list[str]:
    masks = [image for name, images in folder.by_folder.items() if is_named(name, _MASKS) for image in images]
    return masks if len(masks) < len(folder.images) else []


def _question_names(folder: Survey) -> None:
    names = list(folder.subfolders)
    if any(is_named(name, IMAGE_FOLDERS) for name in names) and any(is_named(name, _MASKS) for name in names):
        raise ValueError(
            f"{folder.root} holds {first_few(names)}, as a segmentation set with masks does; sort the images into "
            "one folder per class, or pass --layout class-folders if these are the classes"
        )
    doubtful = [name for name in names if split_named(name) or is_named(name, f"{IMAGE_FOLDERS}|masks")]
    doubtful += filter(_MARKED.match, names)
    if doubtful:
        logger.warning(f"taking {first_few(doubtful)} in {folder.root} for a class; if it is none, move it away")


def _require_no_loose(folder: Survey) -> None:
    if folder.loose:
        raise (ValueError if folder.subfolders else NoLabels)(
            f"no label for {first_few(folder.loose, 3)}; move each image into a class folder, "
            "or list them in a manifest"
        )
