"""The inputs at an address on object storage: a file, all under a prefix, or what a pattern matches."""

import glob
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from ...support.buckets import BucketPath, is_in_bucket
from ...support.ownership import JOB_RECORD
from ..files import is_hidden, natural_order
from ..options import InputOptions
from ..splits import split_in_path
from ..tables.arrow import ArrowFile
from ..tables.manifests import manifest_tables
from ..tables.table import Table
from . import Input, Roles
from .rows import inputs_of, wanted_rows


def files_at(source: BucketPath) -> Iterator[tuple[BucketPath, str | None]]:
    """In natural order, each with the split that its name or folders mention."""
    parts = source.url.split("/")
    if source.is_file():
        yield source, split_in_path(Path(*parts[-2:]))
        return
    depth = next((index for index, part in enumerate(parts) if index > 2 and glob.has_magic(part)), len(parts))
    root, pattern = (source, []) if source.is_dir() else (BucketPath("/".join(parts[:depth])), parts[depth:])
    for file in _walk(root, pattern):
        yield file, split_in_path(Path(root.name + file.url.removeprefix(root.url)))


def _walk(folder: BucketPath, pattern: list[str]) -> Iterator[BucketPath]:
    entries = {entry.name: entry for entry in folder.iterdir()}
    if JOB_RECORD in entries or entries.keys() >= {"config.json", "model.safetensors"}:  # Answers, or a model
        return
    for name in natural_order(name for name in entries if not is_hidden(name)):
        entry, is_deep = entries[name], pattern[:1] == ["**"]
        if entry.is_dir() and (not pattern or fnmatchcase(name, pattern[0])):
            yield from _walk(entry, pattern if is_deep else pattern[1:])
        elif entry.is_file() and len(pattern) <= 1 + is_deep and all(fnmatchcase(name, each) for each in pattern):
            yield entry


def parquet_table(file: BucketPath) -> ArrowFile:
    return ArrowFile(name=file.url, path=file.url, stamp=file.stamp())


@contextmanager
def downloaded(file: BucketPath) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch, Path(file.name).name)
        with file.open("rb") as source, copy.open("wb") as target:
            shutil.copyfileobj(source, target)
        yield copy


def manifest_in(file: BucketPath, options: InputOptions) -> Iterator[Table]:
    with downloaded(file) as copy:
        for table in manifest_tables(copy, None, options.reading, False):
            yield replace(table, name=table.name.replace(str(copy), file.url))


def listed_in_bucket(table: Table, roles: Roles, options: InputOptions) -> Iterator[Input]:
    """A cell is a whole address, or a key from the table's own folder. Nothing is searched for."""
    folder = BucketPath(table.name).parent
    for rows in table.pieces(roles.names):
        for each in inputs_of(table.name, wanted_rows(table, rows, roles.split, options.split), roles):
            cell = str(each.image).strip().removeprefix("./")
            file = BucketPath(cell) if is_in_bucket(cell) else folder / cell
            yield each._replace(image=None) if each.error else each._replace(name=file.url, image=file)
