"""Each source's images: files, the rows of tables, and all that folders and archives hold."""

import logging
import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ...image_reading import as_list, each_image, is_array
from ...support.buckets import AnyPath, BucketPath, is_in_bucket
from ...support.options import at_home
from .. import opening
from ..archives import ARCHIVE_SUFFIXES, unpacked
from ..disk_index import DiskIndex
from ..files import has_photo_beside, is_named_as_picture, is_picture
from ..in_memory import image_and_label, is_source
from ..layouts import exports, folders, listed, stored
from ..opening import PARQUET_SUFFIXES, Folder, Tables
from ..options import InputOptions
from ..sources import describe
from ..splits import split_in_path, split_mentioned
from ..tables.manifests import MANIFEST_SUFFIXES, TABLE_SUFFIXES
from ..tables.table import Table
from ..tables.workbooks import WORKBOOK_SUFFIXES
from . import Input, Shard, as_archived
from .rows import find_roles, is_wanted, listed_inputs
from .walk import OtherFiles, Walk

_NEVER_NOTES = *PARQUET_SUFFIXES, *ARCHIVE_SUFFIXES, *TABLE_SUFFIXES, *WORKBOOK_SUFFIXES
logger = logging.getLogger("vitkit")
Entries = Iterator[Input | Shard]


class Inputs:
    """Iterating gives each image. Sources that are no image are errors in their place, unless it `is_strict`."""

    def __init__(self, data: Any, options: InputOptions, is_strict: bool = False) -> None:
        opening.require_image_folder(options.reading)
        self.sources, self.options, self.is_strict = _each_source(data), options, is_strict
        self._passed_over = OtherFiles()

    def __iter__(self) -> Iterator[Input]:
        for entry in self.entries():
            if isinstance(entry, Shard):
                from .shards import ShardReader

                yield from ShardReader(entry).inputs(0, entry.rows)
            else:
                yield entry

    def with_ids(self) -> tuple[Iterator[Input], bool]:
        """The images, and whether some come from a table. The first source is opened, so its faults show now."""
        images = iter(self)
        first = list(islice(images, 1))
        names_table = any(path.lower().endswith((*PARQUET_SUFFIXES, *MANIFEST_SUFFIXES)) for path in self.paths)
        return chain(first, images), names_table or any(each.source for each in first)

    @property
    def paths(self) -> list[str]:
        """The sources that are files or folders, or were meant to be. Those of an iterator are not known yet."""
        given = self.sources if isinstance(self.sources, list) else []
        names = [each for each in given if isinstance(each, str) and not opening.names_hub_dataset(each)]
        return [path for name in names for path in [*map(str, opening.parquet_matches(name))] or [name]]

    def files(self) -> Iterator[str]:
        """Every file that may be read, so that no output replaces one."""
        yield from self.paths
        for entry in Inputs([path for path in self.paths if not is_in_bucket(path)], self.options)._entries():
            files = [entry.path] if isinstance(entry, Shard) else [entry.image, entry.source]
            yield from (file for file in files if isinstance(file, str))

    def entries(self) -> Entries:
        is_empty = True
        for entry in self._entries():
            is_empty = False
            yield entry
        if is_empty and self.options.split:
            raise ValueError(f"the data has no split {self.options.split!r}; check the name, or drop --split")
        if is_empty and (self.is_strict or self._passed_over):
            raise ValueError("the data holds no images; give some")

    def report_passed_over(self) -> None:
        if self._passed_over:
            logger.info(f"passed over what is not an image: {self._passed_over.first_few()}")

    @property
    def _is_one_source(self) -> bool:
        return isinstance(self.sources, list) and len(self.sources) == 1

    def _entries(self) -> Entries:
        entries = chain.from_iterable(self._of(source, number) for number, source in enumerate(self.sources, 1))
        return entries if self._is_one_source or self.options.chooses_rows else _each_photo_once(entries, self.paths)

    def _of(self, source: Any, number: int) -> Entries:
        if isinstance(source, str) and not self._is_one_source and _is_sidecar(source):
            self._passed_over[source] = "about the photo beside it"
        elif is_in_bucket(source):
            yield from self._in_bucket(BucketPath(source.rstrip("/")))
        elif isinstance(source, str) or is_source(source):
            yield from self._opened(source)
        else:
            is_pair = isinstance(source, tuple) or (isinstance(source, Mapping) and "image" in source)
            image = image_and_label(source)[0] if is_pair else source
            name = image if isinstance(image, str) else f"image {number}"
            yield Input(name, name, image)

    def _opened(self, source: Any) -> Entries:
        match opening.open_source(source, describe(source), self.options.reading, for_labels=False):
            case Folder(path, None):
                yield from self._folder(path, path, split_mentioned(Path(path).name))
            case Folder(path, Path() as archive):
                yield from self._archive(Path(path), archive, split_mentioned(archive.name))
            case Tables("manifests", tables):
                yield from self._manifest(tables, source)
            case Tables(_, tables):
                for table in tables:
                    yield from self._table(table, _split_by_name(table.file, source) if table.file else None)
            case _ if self.is_strict and not os.path.isfile(source):  # noqa: PTH113  (never raises)
                raise FileNotFoundError(opening.NO_SUCH_DATA.format(source))
            case _:
                yield Input.of_file(source)

    def _in_bucket(self, source: BucketPath) -> Entries:
        """Under a prefix, a table counts only if it stores its images."""
        from . import in_bucket

        is_empty = True
        for file, split in in_bucket.files_at(source):
            is_empty, name, is_named = False, file.name.lower(), file == source
            if name.endswith(PARQUET_SUFFIXES):
                table = in_bucket.parquet_table(file)
                if is_named or any(map(table.stores, table.image_columns())):
                    yield from self._table(table, split)
                    continue
            if is_named and name.endswith(MANIFEST_SUFFIXES):
                for manifest in in_bucket.manifest_in(file, self.options):
                    yield from self._table(manifest, split)
            elif name.endswith(ARCHIVE_SUFFIXES):
                with in_bucket.downloaded(file) as copy:
                    content = unpacked(copy, self.options.encoding)
                yield from self._archive(content, file, split)
            elif not (is_named or is_named_as_picture(name)):
                self._passed_over[file.url] = "not named as an image"
            elif is_wanted(split, self.options.split):
                yield Input(file.url, file.url, file, stamp=file.stamp())
        if is_empty:
            raise FileNotFoundError(f"found no files at {source}; check the bucket's name and the prefix")

    def _manifest(self, tables: Iterable[Table], source: str) -> Entries:
        """Among other files, as after photos/*, a text file may be mere notes, which must not stop the rest."""
        try:
            for table in tables:
                yield from self._table(table, split_mentioned(Path(source).name))
        except (ValueError, FileNotFoundError) as error:
            if source.lower().endswith(MANIFEST_SUFFIXES) and (self.is_strict or self._is_one_source):
                raise
            yield Input(source, source, None, error=f"not an image, nor a list of images ({error})")

    def _table(self, table: Table, split: str | None) -> Entries:
        """`split` is for a table that states none."""
        if table.is_empty:
            return
        roles = find_roles(table, self.options)
        if not (roles.split or is_wanted(table.split or split, self.options.split)):
            return
        if table.stores(roles.image):
            from .shards import stored_entries

            yield from stored_entries(table, roles, self.options)
        elif is_in_bucket(table.name):
            from .in_bucket import listed_in_bucket

            yield from listed_in_bucket(table, roles, self.options)
        else:
            yield from listed_inputs(table, roles, self.options)

    def _archive(self, content: Path, archive: AnyPath, split: str | None) -> Entries:
        is_empty_shard = not any(content.iterdir()) and self.sources != [str(archive)]
        for entry in () if is_empty_shard else self._folder(str(content), str(archive), split):
            yield as_archived(entry, content, archive)

    def _folder(self, folder: str, name: str, split: str | None) -> Entries:
        """Its image files, then those in its tables and archives. Beside images, a manifest counts only on request."""
        options, walk = self.options, Walk(folder)
        if options.chooses_rows:
            deque(walk, maxlen=0)
        else:
            yield from map(Input.of_file, walk)
        survey = walk.survey
        tables = stored.with_images(survey, options.reading)
        archives = [] if tables or survey.images else exports.packed_images(survey)
        if not (tables or archives):
            if (options.chooses_rows or not survey.images) and listed.needs_manifest(walk.inner_survey):
                yield from self._listed(walk)
                return
            if options.names_table:
                raise ValueError(f"{name} has no table, so it has no columns; give the manifest as the data")
            if not survey.images and self.is_strict:
                raise ValueError(f"found no images in {name}; check the path")
            if not survey.images:
                yield Input.of_file(folder)  # The reader then reports it, in its place among the others.
            self._passed_over.add(walk.others)
        if options.chooses_rows:
            yield from walk.of_split(split, options.split)
        for table in tables:
            yield from self._table(table, split)
        for archive in archives:
            own = split_in_path(archive.relative_to(survey.root))
            if own is None or is_wanted(own, options.split):
                yield from self._archive(unpacked(archive, options.encoding), archive, own)

    def _listed(self, walk: Walk) -> Entries:
        """A split that no manifest speaks of is in its folder."""
        survey, wanted = walk.inner_survey, self.options.split
        manifests = listed.manifests_of(survey)
        is_listed = any(is_wanted(listed.split_of(manifest, survey), wanted) for manifest in manifests)
        for table in listed.tables_of(manifests, survey, self.options.reading, for_labels=False):
            for entry in self._table(table, None):
                is_listed = True
                yield entry
        if not is_listed and folders.has_split_folders(survey):
            yield from walk.of_split(None, wanted)


def _split_by_name(file: Path, source: str) -> str | None:
    """That which a Parquet file's name mentions, or else its folders, up to the one that holds the source."""
    start = Path(os.path.commonpath([file.parent, Path(source).parent]))
    return split_in_path(file.relative_to(start.parent))


def _is_sidecar(source: str) -> bool:
    """As album/* gives them. One may name its photo, as a manifest would."""
    if source.lower().endswith(_NEVER_NOTES) or is_named_as_picture(source) or not os.path.isfile(source):  # noqa: PTH113
        return False
    return has_photo_beside(source) and not is_picture(source)


def _each_photo_once(entries: Entries, paths: list[str]) -> Entries:
    """A table may come with its photos, as after photos/*. Its row gives way, unless an iterator gave it first."""
    given, first_was_row = set(map(_absolute, paths)), DiskIndex()
    for entry in entries:
        if isinstance(entry, Input) and isinstance(entry.image, str):
            file, is_row = _absolute(entry.image), entry.source is not None
            if is_row and not given.isdisjoint([file, *file.parents]):
                continue
            if first_was_row.setdefault(str(file), is_row) != is_row:
                continue
        yield entry


def _each_source(data: Any) -> Iterable[Any]:
    """Paths as text. A list stays a list, and what can be read only once is not read yet."""
    data = as_list(data)
    if isinstance(data, os.PathLike) or is_source(data):
        data = [data]
    elif hasattr(data, "__getitem__") and not (isinstance(data, Iterable) or is_array(data)):
        data = map(data.__getitem__, range(len(data)))  # as torchvision's datasets are
    # The reader reports a blank name, in its place among the others.
    sources = ((at_home(each) or "") if isinstance(each, str | os.PathLike) else each for each in each_image(data))
    matched = chain.from_iterable(map(opening.matches_or_self, sources))
    return list(matched) if isinstance(data, str | list | tuple) else matched


def _absolute(path: str) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100  (tidies "..", and asks no disk)
