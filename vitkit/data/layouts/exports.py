"""Teachable Machine's projects and samples, and WebDataset's shards."""

import re
from pathlib import Path

from ...support.text import clean_label
from ..archives import unpacked
from ..options import ReadOptions
from ..splits import LabelledData, Split, split_in_path, split_named
from .survey import Survey

_SAMPLE = re.compile(r"(.+)-!-\d+")
_SAMPLES_OF_A_CLASS = "-samples.zip"
_SHARDS = ".tar", ".tar.gz", ".tgz"


def is_teachable_machine(survey: Survey) -> bool:
    """A project's images are named CLASS-!-N.jpg. "Download samples" gives a CLASS-samples.zip for each class."""
    if survey.images:
        return all(_SAMPLE.fullmatch(Path(image).stem) for image in survey.images) and len(survey.by_folder) == 1
    return bool(_archives(survey, _SAMPLES_OF_A_CLASS))


def read_teachable_machine(survey: Survey, options: ReadOptions) -> LabelledData:
    data = LabelledData(tables=_archives(survey, _SAMPLES_OF_A_CLASS))
    names = {image: Path(image).stem.rpartition("-!-")[0] for image in survey.images}
    for archive in data.tables:
        names |= dict.fromkeys(_inside(archive, options).images, archive.name[: -len(_SAMPLES_OF_A_CLASS)])
    for image, name in names.items():
        if not name:
            raise ValueError(f"{image} has no class in its file name; name it like cat-!-1.jpg")
    data.add("train", Split.of(list(names), [(clean_label(name),) for name in names.values()]))
    return data


def is_webdataset(survey: Survey) -> bool:
    """Each image's class is in a .cls file of its name. A folder of shards holds no images itself."""
    if not survey.images:
        return bool(_archives(survey, *_SHARDS))
    labelled = {file.with_suffix("") for file in survey.other_files if file.suffix == ".cls"}
    return bool(labelled) and any(Path(image).with_suffix("") in labelled for image in survey.images)


def read_webdataset(survey: Survey, options: ReadOptions) -> LabelledData:
    data = LabelledData()
    if survey.images:
        _add_shard(data, survey, survey.root, "train")
        return data
    for shard in _archives(survey, *_SHARDS):
        data.tables.append(shard)
        _add_shard(data, _inside(shard, options), shard, split_in_path(shard.relative_to(survey.root)) or "train")
    return data


def _add_shard(data: LabelledData, shard: Survey, source: Path, split: str) -> None:
    labels, splits = [], []
    for image in map(Path, shard.images):
        file, inner = image.with_suffix(".cls"), image.relative_to(shard.root)
        name = _class_in(file) if file.is_file() else ""
        if not name:
            raise ValueError(
                f"{source} has no class for {inner}; write it, as one line of UTF-8, in {file.name} as WebDataset "
                "does, or unpack the images into one folder per class"
            )
        data.tables.append(file)
        labels.append((name,))
        splits.append(split_named(inner.parent.as_posix().partition("/")[0]) or split)
    data.add_rows(Split.of(shard.images, labels), splits)


def _class_in(file: Path) -> str:
    """Empty unless the file holds one short line of text."""
    name = clean_label(file.read_text("utf-8-sig", "replace")) if file.stat().st_size < 1024 else ""
    return "" if "\n" in name or "\ufffd" in name else name


def packed_images(survey: Survey) -> list[Path]:
    """The shards, or the archives of each class's samples."""
    return _archives(survey, *_SHARDS, _SAMPLES_OF_A_CLASS)


def _archives(survey: Survey, *endings: str) -> list[Path]:
    return [file for file in survey.other_files if file.name.lower().endswith(endings)]


def _inside(archive: Path, options: ReadOptions) -> Survey:
    return Survey.of(unpacked(archive, options.encoding))
