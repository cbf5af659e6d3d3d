"""Tell what kind of thing DATA is, and read it."""

import glob
import logging
import os
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from ..text import first_few
from .columns import ReadOptions
from .files import has_image_suffix, is_litter, walk_images
from .folders import NoClassFolders, read_folder
from .in_memory import read_object
from .manifests import MANIFEST_SUFFIXES, read_manifest
from .splits import LabelledData, Split, natural_order, split_mentioned, split_named

IN_MEMORY = "an in-memory"
logger = logging.getLogger("vitkit")


def describe(source: Any) -> str:
    """For messages and run.json."""
    return os.fspath(source) if isinstance(source, str | os.PathLike) else f"{IN_MEMORY} {type(source).__name__}"


def load_data(source: Any, options: ReadOptions | None = None) -> LabelledData:
    """From a path or Hub id, or from a DataFrame, a `datasets` object or (image, label) pairs."""
    options, name = options or ReadOptions(), describe(source)
    if not isinstance(source, str | os.PathLike):
        data = read_object(source, name, options)
    elif name.startswith(IN_MEMORY):
        raise ValueError(f"that run's data was {name}, which is not saved; give the data again")
    else:
        data = _read(name, options)
    if not data.splits:
        raise ValueError(f"found no images with labels in {name}; see `vitkit inspect --help` for the forms it takes")
    spellings = defaultdict(list)
    for name in data.classes:
        spellings[name.casefold()].append(name)
    for names in spellings.values():
        if len(names) > 1:
            logger.warning(
                f"the labels {first_few(map(repr, names))} differ only in case, and are kept as separate classes"
            )
    return data


def load_unlabelled(folder: str | Path) -> Split:
    """Every image under a folder, whatever its subfolders are called."""
    files = list(walk_images(str(folder), {})) if Path(folder).is_dir() else []
    if not files:
        raise ValueError(f"found no images in {folder}; give a folder of image files")
    return Split.unlabelled(files)


def load_unlabelled_splits(folder: Path) -> LabelledData:
    """A folder of images with no labels, or one that holds such folders named after splits."""
    data = LabelledData()
    for entry in sorted(folder.iterdir()):
        split = split_named(entry.name)
        if split and entry.is_dir() and any(walk_images(str(entry), {})):
            data.add(split, load_unlabelled(entry))
    if not data.splits:
        data.add("train", load_unlabelled(folder))
    return data


def pick_split(data: LabelledData, name: str | None, source: str | Path) -> str:
    """The named split, or else the one least likely to have been trained on."""
    if name is None:
        return list(data.splits)[-1]
    wanted = split_named(name)
    if wanted in data.splits:
        return str(wanted)
    if len(data.splits) == 1 and wanted and split_mentioned(Path(source).name) == wanted:
        return next(iter(data.splits))
    raise ValueError(f"{source} has no split {name!r}; pass --split with one of: {first_few(data.splits)}")


def _read(source: str, options: ReadOptions) -> LabelledData:
    path = Path(source).expanduser()
    if path.is_dir() and not any((path / name).exists() for name in ("dataset_dict.json", "state.json")):
        parquet = [] if _has_class_images(path) else list(path.rglob("*.parquet"))
        if not parquet:
            return _read_files(path, options)
    elif path.is_file() and path.suffix.lower() not in (".parquet", ".pq"):
        if has_image_suffix(path.name):
            raise ValueError(f"{path} is a single image; give a folder of class folders, or a manifest")
        data = LabelledData()
        read_manifest(path, options, data)
        return data
    elif path.is_file():
        parquet = [path]
    else:
        matches = glob.glob(source) if source.endswith(".parquet") else []  # noqa: PTH207
        parquet = list(map(Path, matches))
    from . import tables  # Slow to import, and not needed for files.

    if parquet:
        files = [Path(name) for name in natural_order(map(str, parquet)) if not is_litter(Path(name).name)]
        return tables.read_parquet(files, path if path.is_dir() else None, options)
    if path.is_dir():
        return tables.read_saved(path, options)
    hub_like = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?(:[\w.-]+)?", source)
    if not hub_like or path.suffix in (*MANIFEST_SUFFIXES, ".parquet"):
        raise FileNotFoundError(f"{source} does not exist; give a folder, a manifest, Parquet files or a Hub id")
    return tables.read_hub(source, options)


def _has_class_images(folder: Path) -> bool:
    """Whether images lie in subfolders; a Parquet file beside those is not the dataset."""
    return any(Path(image).parent != folder for image in walk_images(str(folder), {}))


def _read_files(folder: Path, options: ReadOptions) -> LabelledData:
    """A manifest with a usual name wins over the folders; one with any name serves if they give no labels."""
    places = [folder, *(entry for entry in sorted(folder.iterdir()) if entry.is_dir() and split_named(entry.name))]
    tables = [f for place in places for f in sorted(place.iterdir()) if f.suffix.lower() in MANIFEST_SUFFIXES]
    tables = [table for table in tables if not is_litter(table.name)]
    manifests = [t for t in tables if t.stem.lower() in ("metadata", "labels", "manifest") or split_named(t.stem)]
    if not manifests:
        try:
            data = read_folder(folder)
            if len(data.classes) > 1 or not tables:
                return data
        except NoClassFolders:
            if not tables:
                raise
        manifests = tables
    splits = [split_mentioned(str(manifest.relative_to(folder))) or "train" for manifest in manifests]
    if len(set(splits)) < len(splits):
        raise ValueError(
            f"{folder} holds several manifests ({first_few(m.name for m in manifests)}); give the one to read"
        )
    data = LabelledData()
    for manifest, split in zip(manifests, splits, strict=True):
        logger.info(f"reading labels from {manifest}")
        read_manifest(manifest, options, data, split)
    listed = {str(image) for split in data.splits.values() for image in split}
    unlisted = [image for image in walk_images(str(folder), {}) if image not in listed]
    if unlisted:
        logger.warning(
            f"{len(unlisted)} images in {folder} are in no manifest, and are left out: {first_few(unlisted, 3)}"
        )
        data.ignored |= dict.fromkeys(unlisted, "not in the manifest")
    return data
