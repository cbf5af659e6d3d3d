"""Read a folder with one subfolder per class, optionally under train, validation and test folders."""

import logging
import os
from collections import defaultdict
from pathlib import Path

from ..text import clean_label, first_few
from .files import is_litter, walk_images
from .splits import LabelledData, Split, split_named

logger = logging.getLogger("vitkit")


class NoClassFolders(ValueError):
    """The folder's own structure gives some image no label."""


class NoLabels(NoClassFolders):
    """It gives none to any image."""


def read_folder(root: Path) -> LabelledData:
    data, start = LabelledData(), len(str(root).rstrip(os.sep)) + 1
    tops: dict[str, list[str]] = defaultdict(list)  # top folder ("" for none) -> images under it
    for path in walk_images(str(root), data.ignored):
        tops[_folder(path[start:], 0)].append(path)
    if not tops:
        raise ValueError(f"found no images in {root}; put them in one subfolder per class, such as cat/ and dog/")
    for entry in root.iterdir():
        if entry.is_dir() and entry.name not in tops and not is_litter(entry.name):
            data.ignored[str(entry)] = "a folder with no images"
    inner = {top: {_folder(path[start:], 1) for path in paths} for top, paths in tops.items()}
    has_splits = _are_splits(root, inner)
    any_class_folder = any(name for names in inner.values() for name in names) if has_splits else any(tops)

    for top, paths in tops.items():
        split = (split_named(top) if has_splits else None) or "train"
        if has_splits and split == "test" and inner[top] == {""}:
            logger.warning(f"{root / top} has no class folders, so its {len(paths)} images are left out")
            data.ignored |= dict.fromkeys(paths, "a test image with no label")
            continue
        names = [_folder(path[start:], int(has_splits)) for path in paths]
        loose = [path for path, name in zip(paths, names, strict=True) if not name]
        if loose:
            fault = NoClassFolders if any_class_folder else NoLabels
            raise fault(
                f"no label for {first_few(loose, 3)}; move each image into a class folder, or list them in a manifest"
            )
        labels = {name: (clean_label(name),) for name in set(names)}
        data.add(split, Split.of(paths, [labels[name] for name in names]))
    return data


def _folder(relative: str, depth: int) -> str:
    folders = relative.split(os.sep)[:-1]  # noqa: PTH206  (pathlib is ten times slower, on every file)
    return folders[depth] if depth < len(folders) else ""


def _are_splits(root: Path, inner: dict[str, set[str]]) -> bool:
    """Whether the top folders are splits or classes, given what each holds. A class may be called "train"."""
    named = [top for top in inner if split_named(top)]
    others = [top for top in inner if top and top not in named]
    if not others:
        return bool(named)
    if any(len(inner[top] - {""}) > 1 and "" not in inner[top] for top in named):
        raise ValueError(
            f"in {root}, {first_few(named)} could be splits but {first_few(others)} cannot; "
            f"rename or move {first_few(others)}, or list the images in a manifest"
        )
    return False
