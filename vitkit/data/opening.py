"""Tell what kind of thing a source is. `train` and `predict` both start here, so they take the same data.

pyarrow and `datasets` are slow to import, and wait until a source needs them.
"""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ..support.ownership import JOB_RECORD
from .archives import ARCHIVE_SUFFIXES, unpacked
from .files import is_named_as_picture, is_picture, matches
from .in_memory import frame_pieces, is_instance
from .options import ReadOptions
from .splits import split_in_path
from .tables.manifests import MANIFEST_SUFFIXES, Manifest, manifest_tables
from .tables.table import Table
from .tables.text_tables import is_text

if TYPE_CHECKING:
    from .tables.arrow import ArrowFile

PARQUET_SUFFIXES = ".parquet", ".pq"
DATA_SUFFIXES = *MANIFEST_SUFFIXES, *ARCHIVE_SUFFIXES, *PARQUET_SUFFIXES
NO_SUCH_DATA = "{} does not exist; give a folder, a manifest, Parquet files or a Hub id"


class Folder(NamedTuple):
    path: str
    archive: Path | None = None  # that was unpacked into it


class Tables(NamedTuple):
    layout: str
    tables: Iterable[Table]


def open_source(source: Any, name: str, options: ReadOptions, for_labels: bool) -> Folder | Tables | None:
    """Of a path, a Hub id, a DataFrame or a `datasets` object. None for a file that can only be an image, or no file.

    Unless it is `for_labels`, a table of any length comes in pieces, and a dataset as the files that hold it.
    """
    if is_instance(source, "pandas", "DataFrame"):
        return Tables("", [Manifest(name=name, content=frame_pieces(source, for_labels), options=options)])
    if not isinstance(source, str):
        from .tables.hub_datasets import dataset_tables

        return Tables("", dataset_tables(source, name))
    path, is_file = Path(source), os.path.isfile(source)  # noqa: PTH113  (never raises)
    if os.path.isdir(source):  # noqa: PTH112
        return Folder(source)
    if is_file and source.lower().endswith(ARCHIVE_SUFFIXES):
        return Folder(str(unpacked(path, options.encoding)), path)
    if source.lower().endswith(PARQUET_SUFFIXES):
        files = [path] if is_file else parquet_matches(source)
        return Tables("parquet", parquet_tables(files, None, options)) if files else None
    if is_file:
        is_manifest = source.lower().endswith(MANIFEST_SUFFIXES) or (not is_picture(source) and is_text(path))
        return Tables("manifests", manifest_tables(path, None, options, for_labels)) if is_manifest else None
    if _has_hub_form(source) if for_labels else names_hub_dataset(source):
        from .tables.hub_datasets import hub_files, hub_tables

        return Tables("hub", hub_tables(source, options.stream) if for_labels else hub_files(source))
    return None


def parquet_tables(files: Iterable[Path], root: Path | None, options: ReadOptions) -> Iterator["ArrowFile"]:
    """Under a `root` folder, file and folder names tell the splits."""
    for file in files:
        from .tables.arrow import ArrowFile

        name, split = str(file), None if root is None else split_in_path(file.relative_to(root))
        yield ArrowFile(name=name, path=name, file=file, folder=file.parent, split=split, is_streamed=options.stream)


def parquet_matches(pattern: str) -> list[Path]:
    return without_answers(map(Path, matches(pattern))) if pattern.endswith(PARQUET_SUFFIXES) else []


def without_answers(files: Iterable[Path]) -> list[Path]:
    """A job's output may lie among the data."""
    return [file for file in files if not file.with_name(JOB_RECORD).exists()]


def matches_or_self(source: Any) -> list[Any]:
    """What a pattern matches. One of Parquet files stays whole, since those are the shards of one dataset."""
    may_be_pattern = isinstance(source, str) and not source.endswith(PARQUET_SUFFIXES)
    return (matches(source) if may_be_pattern else []) or [source]


def names_hub_dataset(source: str) -> bool:
    """Among images, a mistyped path is not looked up there."""
    owner, slash, _ = source.partition("/")
    return bool(slash) and _has_hub_form(source) and not os.path.lexists(owner)


def _has_hub_form(source: str) -> bool:
    is_file_name = is_named_as_picture(source) or source.endswith(DATA_SUFFIXES)
    return bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?(:[\w.-]+)?", source)) and not is_file_name


def require_image_folder(options: ReadOptions) -> None:
    if options.image_folder and not Path(options.image_folder).expanduser().is_dir():
        raise FileNotFoundError(f"--image-folder {options.image_folder} is not a folder; give the one with the images")
