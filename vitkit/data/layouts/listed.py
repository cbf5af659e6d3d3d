"""Folders whose labels are in manifests, for all of their splits or for some."""

import re
from collections.abc import Collection
from pathlib import Path

from ...support.text import clean_label, first_few
from ..files import IMAGE_SUFFIXES
from ..options import ReadOptions
from ..splits import LabelledData, split_mentioned, split_named
from ..tables.columns import is_named
from ..tables.labelled import read_tables
from ..tables.manifests import OTHER_SUFFIXES, TABLE_SUFFIXES, manifest_tables
from ..tables.table import Table
from ..tables.workbooks import WORKBOOK_SUFFIXES
from .folders import class_level, has_classes, is_plumbing, read_classes
from .survey import Survey

_AN_IMAGE = re.compile("|".join(map(re.escape, IMAGE_SUFFIXES)).encode(), re.IGNORECASE)
_BYTES_TO_TRY = 2**16


def has_usual_manifest(survey: Survey) -> bool:
    """One of these wins over any class folders."""
    return any(map(_is_usual, _tables(survey)))


def needs_manifest(survey: Survey) -> bool:
    """Whether the folders leave unlabelled what some table may label."""
    return bool(manifests_of(survey))


def unwrapped(survey: Survey, classes: Collection[str]) -> Survey:
    """Inside any folders that only wrap the data, as archive/pets/ does."""
    if len(survey.subfolders) != 1 or survey.loose or needs_manifest(survey):
        return survey
    ((name, inner),) = survey.subfolders.items()
    if split_named(name) or clean_label(name) in classes or not (inner.only_folders or needs_manifest(inner)):
        return survey
    return unwrapped(inner, classes)


def read(survey: Survey, options: ReadOptions) -> LabelledData:
    manifests = manifests_of(survey) or _tables(survey)
    splits = [split_of(manifest, survey) for manifest in manifests]
    if len(set(splits)) < len(splits):
        names = first_few(manifest.name for manifest in manifests)
        raise ValueError(f"{survey.root} holds several manifests ({names}); give the one to read")
    data = read_tables(tables_of(manifests, survey, options, for_labels=True), options)
    listed, covered = {str(image) for split in data.splits.values() for image in split}, set(data.splits)
    for name, folder in _split_folders(survey).items():
        split = str(split_mentioned(name))
        if split not in covered and has_classes(folder) and listed.isdisjoint(folder.images):
            data.add(split, read_classes(folder, data, options))
    return data


def tables_of(manifests: list[Path], survey: Survey, options: ReadOptions, for_labels: bool) -> list[Table]:
    return [table for file in manifests for table in manifest_tables(file, split_of(file, survey), options, for_labels)]


def manifests_of(survey: Survey) -> list[Path]:
    """Those with usual names, and others for the splits that neither those nor class folders label."""
    tables, folders = _tables(survey), _split_folders(survey)
    usual = list(filter(_is_usual, tables))
    labelled = {split_of(table, survey) for table in usual}
    labelled |= {str(split_mentioned(name)) for name, folder in folders.items() if has_classes(folder)}
    names = [name for name in survey.subfolders if name not in folders and not is_plumbing(name)]
    if not labelled and len(names) > 1 and not survey.loose:
        return []
    return usual + [table for table in tables if split_of(table, survey) not in labelled]


def _split_folders(survey: Survey) -> dict[str, Survey]:
    return {name: class_level(folder) for name, folder in survey.subfolders.items() if split_named(name)}


def _tables(survey: Survey) -> list[Path]:
    places = [survey, *(folder for name, folder in survey.subfolders.items() if split_named(name))]
    tables = [file for place in places for file in place.files_here(TABLE_SUFFIXES)]
    others = [file for place in places for file in place.files_here(OTHER_SUFFIXES) if _lists_images(file)]
    covered = {split_of(table, survey) for table in tables}
    tables += [file for file in others if split_of(file, survey) not in covered]
    return [table for table in tables if "submission" not in table.name.lower()]


def _lists_images(file: Path) -> bool:
    if file.suffix.lower() in WORKBOOK_SUFFIXES:
        return not file.name.startswith("~$")  # Excel's lock
    with file.open("rb") as content:
        start = content.read(_BYTES_TO_TRY).replace(b"\0", b"")
    if file.suffix.lower() == ".xml":
        return b"<annotations>" in start  # CVAT's
    is_fiftyone = file.name == "labels.json" and b'"labels"' in start
    return is_fiftyone or (bool(_AN_IMAGE.search(start)) and not is_named(file.stem, "readme.*"))


def _is_usual(table: Path) -> bool:
    is_usual = table.stem.lower() in ("metadata", "labels", "manifest", "_classes") or split_named(table.stem)
    return bool(is_usual) and table.suffix.lower() in TABLE_SUFFIXES


def split_of(table: Path, survey: Survey) -> str:
    return split_mentioned(str(table.relative_to(survey.root))) or "train"
