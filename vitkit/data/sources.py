"""DATA as the commands that need labels read it: all at once, as references by split."""

import logging
import os
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import starmap
from pathlib import Path
from typing import Any

from ..architecture import ANOMALY, Architecture
from ..heads.tasks import classification_if_any
from ..image_reading import as_list
from ..support.options import at_home
from ..support.text import clean_label, first_few
from . import labels, measurements
from .agreement import reconcile
from .files import is_named_as_picture, is_picture, walk_images
from .group_keys import add_subfolder_keys
from .guesses import leave_out_guesses
from .in_memory import is_source, read_pairs
from .layouts import LAYOUTS, file_names
from .layouts.folders import leave_out
from .layouts.listed import unwrapped
from .layouts.survey import Survey
from .opening import NO_SUCH_DATA, Folder, Tables, matches_or_self, open_source, require_image_folder
from .options import ReadOptions
from .splits import LabelledData, Split, split_mentioned, split_named
from .tables.columns import FOUND_GROUPS
from .tables.labelled import read_tables

IN_MEMORY = "an in-memory"
logger = logging.getLogger("vitkit")


def is_several(source: Any) -> bool:
    """Whether this is a list of sources, and not of images with their labels."""
    source = as_list(source)
    return isinstance(source, list | tuple) and any(map(is_source, source))


def describe(source: Any) -> str:
    """For messages."""
    if is_several(source):
        return " + ".join(map(describe, source))
    return os.fspath(source) if isinstance(source, str | os.PathLike) else f"{IN_MEMORY} {type(source).__name__}"


def load_data(
    source: Any,
    options: ReadOptions | None = None,
    classes: Collection[str] = (),
    *,
    multi_label: bool = False,
    shows_guesses: bool = False,
) -> LabelledData:
    """From a path or Hub id, a DataFrame, a `datasets` object or (image, label) pairs; or a list of such sources.

    A model's `classes` are always classes, and as it spells them. They also tell a lone class folder from a folder
    that only wraps the data. For a `multi_label` model, a row with no label is an answer.
    Names that rest on a guessed encoding are an error, or a warning for a caller that only `shows_guesses`.
    """
    options, name, classes = options or ReadOptions(), describe(source), dict.fromkeys(map(clean_label, classes))
    require_image_folder(options)
    if options.layout not in (None, *LAYOUTS):
        raise ValueError(f"there is no layout {options.layout!r}; pass --layout with one of: {', '.join(LAYOUTS)}")
    data = _read(as_list(source), options, classes)
    if options.group_column is None:
        add_subfolder_keys(data)
    if not options.labels_checked:
        leave_out_guesses(data, name)
    data.group_column = options.group_column
    _question_guesses(data, classes, shows_guesses)
    may_measure = options.task is None and not options.exact_labels
    are_values = options.task == "regression" or (may_measure and measurements.are_measurements(data, classes))
    if not options.exact_labels:
        _settle_names(data, options, classes, are_values)
    reconcile(data)
    if not (options.exact_labels or are_values):
        _settle_rows(data, multi_label)
    labels.leave_out_unlabelled_images(data)
    if not data.splits:
        raise ValueError(f"found no images with labels in {name}; see `vitkit inspect --help` for the forms it takes")
    if options.named_group and next(iter(data.splits.values())).groups is None:
        raise ValueError(f"--group-column needs a table, and {name} has none; list the images in a manifest")
    if options.image_folder and not data.claims:
        raise ValueError(f"--image-folder needs a table of files, and {name} has none; give the manifest as the data")
    for line in _describe_reading(data):
        logger.info(line)
    if are_values:
        measurements.read_values(data)
    return data


def load_data_for(model: Architecture, source: Any, options: ReadOptions) -> LabelledData:
    """With the labels read as that model's."""
    task = classification_if_any(model)
    if options.task == ("regression" if task else "classification"):
        raise ValueError(f"the model was not made for {options.task}; drop --task")
    if task is None:
        data = load_data(source, replace(options, task="regression"))
        if model.quantity and data.unit and model.quantity.unit not in ("", data.unit):
            raise ValueError(
                f"the values of {describe(source)} are in {data.unit}, and the model's in {model.quantity.unit}; "
                "convert them"
            )
        return data
    data = load_data(source, options, model.labels, multi_label=task.is_multi_label)
    if model.normal_label and ANOMALY in model.labels:
        labels.pool_as_anomaly(data, model.labels)
    return data


def _question_guesses(data: LabelledData, classes: Collection[str], shows_guesses: bool) -> None:
    for guess, names in data.guessed_names.items():
        if not all(name in classes for name in names):
            doubt = (
                f"{guess}, which gives the labels {first_few(map(repr, names))}; to use them, pass --encoding with "
                "the file's encoding (such as cp1252, cp1250 or shift_jis), or save it as UTF-8"
            )
            if not shows_guesses:
                raise ValueError(doubt)
            logger.warning(doubt)


def _settle_names(data: LabelledData, options: ReadOptions, classes: Collection[str], are_values: bool) -> None:
    if are_values:  # Not even -1 is then a placeholder.
        classes = measurements.numbers_among(data.classes)
    else:
        labels.merge_spellings(data, classes)
    if options.layout != "class-folders":
        labels.clear_placeholders(data, classes)


def _settle_rows(data: LabelledData, multi_label: bool) -> None:
    if data.claims:
        labels.join_repeated_files(data, multi_label)
    if not multi_label:
        labels.clear_empty_rows(data)


def _describe_reading(data: LabelledData) -> list[str]:
    """The layout, and the columns that were used. Tables that are read alike get one line."""

    def use(role: str, names: list[str]) -> str:
        return f"{'groups' if role == FOUND_GROUPS else role} from {first_few(map(repr, names))}"

    uses = {"; ".join(starmap(use, roles.items())): source for source, roles in reversed(data.columns.items())}
    lines = [f"{source}: {use}" for use, source in uses.items()]
    return [f"layout: {data.layout}", *lines] if data.layout else lines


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


def _read_several(sources: Sequence[Any], options: ReadOptions, classes: Collection[str]) -> LabelledData:
    """Splits of one name are joined."""
    data = LabelledData()
    for source in sources:
        part = _read(source, options, classes)
        is_empty_shard = part.layout == "parquet" and not part.columns
        if not (part.splits or is_empty_shard):
            raise ValueError(f"found no images with labels in {describe(source)}; leave it out")
        if options.named_group and any(split.groups is None for split in part.splits.values()):
            raise ValueError(f"--group-column needs a table, and {describe(source)} has none; list its images in one")
        data.join(part)
    return data


def _read(given: Any, options: ReadOptions, classes: Collection[str]) -> LabelledData:
    if _are_photos(given):
        return _read_photos(given, options, classes)
    if is_several(given):
        return _read_several(given, options, classes)
    name = describe(given)
    if isinstance(given, str | os.PathLike):
        _refuse_out_of_reach(name)
        given = name = at_home(name) or name
        if (found := matches_or_self(name)) != [name]:
            return _read(found if len(found) > 1 else found[0], options, classes)
    elif not is_source(given):
        return read_pairs(given, name, options)
    match open_source(given, name, options, for_labels=True):
        case Folder(path, archive):
            data = _read_folder(Survey.of(Path(path)), options, classes)
            data.archives |= {Path(path): archive} if archive else {}
            return data
        case Tables(layout, tables):
            return replace(read_tables(tables, options), layout=layout, hub_id=name if layout == "hub" else None)
    if not Path(name).is_file():
        raise FileNotFoundError(NO_SUCH_DATA.format(name))
    what = "a single image" if is_picture(name) else "of a kind that vitkit does not read"
    raise ValueError(f"{name} is {what}; give a folder of class folders, a .zip or .tar, or a manifest as CSV or .xlsx")


def _refuse_out_of_reach(source: str) -> None:
    if source.startswith(IN_MEMORY):
        raise ValueError(f"that run's data was {source}, which is not saved; give the data again")
    if re.match(r"[a-z][a-z0-9]+://|www\.", source):
        hub = re.search(r"(?:huggingface\.co/|hf\.co/|hf://)datasets/([\w.-]+/[\w.-]+)", source)
        cure = f"give the dataset's id, {hub[1]}" if hub else "download it, and give the archive or the folder"
        raise ValueError(f"{source} is a URL, and vitkit fetches none; {cure}")


def _are_photos(given: Any) -> bool:
    """Files with no labels, as photos/*/* gives, and perhaps some notes among them."""
    are_paths = isinstance(given, list | tuple) and all(isinstance(each, str | os.PathLike) for each in given)
    if not are_paths or len(given) < 2:
        return False
    return any(is_named_as_picture(os.fspath(each)) for each in given) and not any(map(os.path.isdir, given))


def _read_photos(files: Sequence[Any], options: ReadOptions, classes: Collection[str]) -> LabelledData:
    """As the folder above theirs would be read, if it held no other images."""
    paths = [os.path.abspath(Path(file).expanduser()) for file in files]  # noqa: PTH100  (resolves no link)
    root = Path(os.path.commonpath([Path(path).parent.parent for path in paths]))
    others = {path: "not an image" for path in paths if Path(path).exists() and not is_picture(path)}
    survey = Survey(root, [path for path in paths if path not in others], others, is_whole=False)
    data = _read_folder(survey, options, classes)
    logger.warning(f"reading these files as the folder {root}, with the classes {first_few(data.classes)}")
    return data


def _read_folder(survey: Survey, options: ReadOptions, classes: Collection[str]) -> LabelledData:
    inner = unwrapped(survey, classes)
    if inner is not survey and options.layout != "class-folders":
        logger.info(f"looking inside {inner.root}; if that is a class, pass --layout class-folders")
        survey = inner
    name = options.layout or next(name for name, layout in LAYOUTS.items() if layout.recognises(survey))
    data = LAYOUTS[name].read(survey, options)
    data.layout = name
    if not (options.layout or classes) and len(data.classes) == 1 and file_names.names_sort_images(survey):
        logger.warning(f"{data.classes[0]} is the only class; for classes from file names, pass --layout file-names")
    if data.tables:
        _leave_out_unlisted(data, survey)
    read = set(map(str, data.tables))
    data.ignored |= {file: why for file, why in survey.ignored.items() if file not in read and name != "saved-dataset"}
    return data


def _leave_out_unlisted(data: LabelledData, survey: Survey) -> None:
    listed = set(map(os.path.normpath, [*data.files(), *data.ignored]))
    if unlisted := [image for image in survey.images if os.path.normpath(image) not in listed]:
        leave_out(data, unlisted, "some images are in no manifest")
