"""Tell what kind of thing each source is. pyarrow and `datasets` are imported only when one needs them."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ...image_reading import as_list, each_image, is_array
from ...support.options import at_home
from ...support.outputs import UNFINISHED
from ...support.ownership import JOB_RECORD
from ..archives import ARCHIVE_SUFFIXES, unpacked
from ..files import has_photo_beside, is_named_as_picture, is_picture, matches, walk_images
from ..in_memory import image_and_label, is_source
from ..layouts import exports, folders, listed, stored
from ..layouts.survey import Survey
from ..options import InputOptions
from ..sources import PARQUET_SUFFIXES, is_hub_id, parquet_matches, require_image_folder, unwrapped
from ..splits import split_mentioned, split_named
from ..tables.manifests import MANIFEST_SUFFIXES
from . import Input, Shard
from .rows import is_wanted, manifest_inputs, object_inputs

_MOST_SAMPLED = 10_000
_STORED_ENDINGS = *PARQUET_SUFFIXES, "state.json", "dataset_dict.json"
_DATA_ENDINGS = *_STORED_ENDINGS, *ARCHIVE_SUFFIXES, *listed.TABLE_SUFFIXES
logger = logging.getLogger("vitkit")
Entries = Iterator[Input | Shard]


class Inputs:
    """Iterating gives each image. Sources that are no image are errors in their place, unless it `is_strict`."""

    def __init__(self, data: Any, options: InputOptions, is_strict: bool = False) -> None:
        require_image_folder(options.reading)
        self.sources, self.options, self.is_strict = _each_source(data), options, is_strict
        self._passed_over = _FirstFew()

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
        names = [each for each in given if isinstance(each, str) and not _is_on_hub(each)]
        return [path for name in names for path in [*map(str, _shards_matching(name))] or [name]]

    def files(self) -> Iterator[str]:
        """Every file that may be read, so that no output replaces one."""
        yield from self.paths
        for entry in Inputs(self.paths, self.options)._entries():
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
        if files := self._passed_over:
            more = f" and {files.count - len(files)} more" if files.count > len(files) else ""
            logger.info(f"passed over what is not an image: {', '.join(files)}{more}")

    def _entries(self) -> Entries:
        for number, source in enumerate(self.sources, 1):
            if isinstance(source, str) and self._is_sidecar(source):
                self._passed_over[source] = "about the photo beside it"
            elif isinstance(source, str):
                yield from self._named(source)
            elif is_source(source):
                yield from object_inputs(source, self.options)
            else:
                is_pair = isinstance(source, tuple) or (isinstance(source, Mapping) and "image" in source)
                image = image_and_label(source)[0] if is_pair else source
                name = image if isinstance(image, str) else f"image {number}"
                yield Input(name, name, image)

    def _is_sidecar(self, source: str) -> bool:
        """As album/* gives them. One may name its photo, as a manifest would."""
        is_data = self.sources == [source] or source.lower().endswith((*_DATA_ENDINGS, ".xlsx"))
        if is_data or is_named_as_picture(source) or not os.path.isfile(source):  # noqa: PTH113
            return False
        return has_photo_beside(source) and not is_picture(source)

    def _not_given(self, entries: Entries) -> Entries:
        """Of a table that comes with its own photos, as after photos/*, so that none is answered twice."""
        if self.options.chooses_rows or len(self._given) < 2:
            yield from entries
            return
        for entry in entries:
            file = _absolute(entry.image) if isinstance(entry, Input) and isinstance(entry.image, str) else None
            if file is None or self._given.isdisjoint([file, *file.parents]):
                yield entry

    @cached_property
    def _given(self) -> set[Path]:
        return set(map(_absolute, self.paths))

    def _named(self, source: str) -> Entries:
        path, name = Path(source), source.lower()
        is_file = os.path.isfile(source)  # noqa: PTH113  (never raises)
        if os.path.isdir(source):  # noqa: PTH112
            yield from self._folder(source, source)
        elif is_file and name.endswith(ARCHIVE_SUFFIXES):
            yield from self._archive(path)
        elif is_file and name.endswith(PARQUET_SUFFIXES):
            yield from self._not_given(self._parquet([path], path.parent))
        elif is_file and name.endswith(MANIFEST_SUFFIXES):
            yield from self._not_given(self._manifest(source))
        elif shards := _shards_matching(source):
            yield from self._parquet(shards, Path(os.path.commonpath([each.parent for each in shards])))
        elif _is_on_hub(source):
            from .hub_datasets import hub_entries

            yield from hub_entries(source, self.options)
        elif self.is_strict and not is_file:
            raise FileNotFoundError(f"{source} does not exist; give a folder, a manifest, Parquet files or a Hub id")
        else:
            yield Input.of_file(source)

    def _manifest(self, source: str) -> Entries:
        """Among other files, as after photos/*, it may be mere notes, which must not stop the rest."""
        try:
            yield from manifest_inputs(Path(source), split_mentioned(Path(source).name), self.options)
        except (ValueError, FileNotFoundError) as error:
            if self.is_strict or self.sources == [source]:
                raise
            yield Input(source, source, None, error=f"not an image, nor a list of images ({error})")

    def _parquet(self, files: list[Path], root: Path) -> Entries:
        from .shards import shard_entries

        for file in files:
            splits = map(split_mentioned, reversed(file.relative_to(root).parts))
            split = next(filter(None, splits), split_mentioned(root.name))
            yield from shard_entries(str(file), str(file), split, self.options)

    def _archive(self, archive: Path) -> Entries:
        """What is in it is named as if the archive were a folder."""
        folder = unpacked(archive, self.options.encoding)
        if not any(folder.iterdir()) and self.sources != [str(archive)]:  # an empty shard
            return

        def shown(name: Any) -> Any:
            return name.replace(str(folder), str(archive), 1) if isinstance(name, str) else name

        for entry in self._folder(str(folder), str(archive)):
            entry = entry._replace(name=shown(entry.name), stamp=folder.name)  # That holds the archive's digest.
            if isinstance(entry, Input):
                entry = entry._replace(id=shown(entry.id), source=shown(entry.source))
            yield entry

    def _folder(self, folder: str, name: str) -> Entries:
        """Its image files, and those that it keeps in larger files. Its manifest counts if an option speaks of it."""
        options, images = self.options, walk_images(folder, self._passed_over)
        first = list(islice(images, 1))
        if first and not options.chooses_rows:
            yield from map(Input.of_file, chain(first, images))
            may_hold_more = self._passed_over.may_hold_images  # A large folder is spared a second walk.
            if may_hold_more and (entries := self._stored(_sampled(Path(folder)))):
                self._passed_over.forget(folder)
                yield from entries
            return
        whole = _sampled(Path(folder))
        survey = unwrapped(whole, ())
        if entries := self._stored(whole):
            yield from map(Input.of_file, _of_split(chain(first, images), survey, Path(name).name, options))
            self._passed_over.forget(folder)
            yield from entries
        elif manifests := listed.manifests_of(survey):
            self._passed_over.forget(folder)
            for manifest in manifests:
                yield from manifest_inputs(manifest, listed.split_of(manifest, survey), options)
        elif options.names_table:
            raise ValueError(f"{name} has no table, so it has no columns; give the manifest as the data")
        elif first:
            yield from map(Input.of_file, _of_split(chain(first, images), survey, Path(name).name, options))
        elif self.is_strict:
            raise ValueError(f"found no images in {name}; check the path")
        else:
            yield Input.of_file(folder)  # The reader then reports it, in its place among the others.

    def _stored(self, survey: Survey) -> Entries | None:
        """Of a folder that keeps images in larger files. Beside image files, Parquet may only describe those."""
        if root := stored.saved_root(survey):
            from .hub_datasets import saved_entries

            return saved_entries(root, self.options)
        if files := _without_answers(stored.parquet_files(survey)):
            from .shards import with_images

            if files := with_images(files) if survey.images else files:
                return self._parquet(files, survey.root)
        if not survey.images and (archives := exports.packed_images(survey)):
            return self._archives(archives, survey.root)
        return None

    def _archives(self, archives: list[Path], root: Path) -> Entries:
        whole = Inputs([], InputOptions(encoding=self.options.encoding), self.is_strict)
        for archive in archives:
            split = split_mentioned(str(archive.relative_to(root)))
            if split is None:
                yield from self._archive(archive)
            elif is_wanted(split, self.options.split):
                yield from whole._archive(archive)


class _FirstFew(dict[str, str]):
    """Of the files that a walk passes over. There may be one beside every image."""

    count, may_hold_images = 0, False

    def __setitem__(self, file: str, why: str) -> None:
        if UNFINISHED in file:  # The output may lie in the folder.
            return
        self.count += 1
        self.may_hold_images |= file.endswith(_STORED_ENDINGS)
        if len(self) < 3:
            super().__setitem__(file, why)

    def forget(self, folder: str) -> None:
        """They have turned out to be the data."""
        if all(file.startswith(folder) for file in self):
            self.clear()
            self.count = 0


class _DataFiles(dict[str, str]):
    def __setitem__(self, file: str, why: str) -> None:
        name = file.lower()
        may_be_manifest = name.endswith(MANIFEST_SUFFIXES) and len(self) < _MOST_SAMPLED
        if (may_be_manifest or name.endswith(_DATA_ENDINGS)) and UNFINISHED not in name:
            super().__setitem__(file, why)


def _sampled(root: Path) -> Survey:
    """Enough of a folder to tell its layout: an image from each subfolder, and the files that may be data."""
    others, images = _DataFiles(), dict[str, str]()
    for image in walk_images(str(root), others):
        if len(images) < _MOST_SAMPLED:
            images.setdefault(image.rpartition(os.sep)[0], image)
    return Survey(root, list(images.values()), others)


def _of_split(images: Iterable[str], survey: Survey, name: str, options: InputOptions) -> Iterable[str]:
    if options.split is None:
        return images
    if folders.has_split_folders(survey):
        depth, split_in = 0, split_mentioned
    elif folders.has_splits_in_classes(survey):
        depth, split_in = 1, split_named
    else:
        return images if is_wanted(split_mentioned(name), options.split) else ()
    named = ((image, Path(image).relative_to(survey.root).parts[depth]) for image in images)
    return (image for image, folder in named if is_wanted(split_in(folder) or folder, options.split))


def _each_source(data: Any) -> Iterable[Any]:
    """Paths as text. A list stays a list, and what can be read only once is not read yet."""
    data = as_list(data)
    if isinstance(data, os.PathLike) or is_source(data):
        data = [data]
    elif hasattr(data, "__getitem__") and not (isinstance(data, Iterable) or is_array(data)):
        data = map(data.__getitem__, range(len(data)))  # as torchvision's datasets are
    # The reader reports a blank name, in its place among the others.
    sources = ((at_home(each) or "") if isinstance(each, str | os.PathLike) else each for each in each_image(data))
    expanded = chain.from_iterable(map(_expanded, sources))
    return list(expanded) if isinstance(data, str | list | tuple) else expanded


def _expanded(source: Any) -> list[Any]:
    """A pattern of Parquet files stays whole, since the folders in it tell the splits."""
    may_be_pattern = isinstance(source, str) and not source.endswith(PARQUET_SUFFIXES)
    return (matches(source) if may_be_pattern else []) or [source]


def _absolute(path: str) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100  (tidies "..", and asks no disk)


def _shards_matching(pattern: str) -> list[Path]:
    return _without_answers(parquet_matches(pattern))


def _without_answers(files: list[Path]) -> list[Path]:
    """A job's output may lie among its inputs."""
    return [file for file in files if not file.with_name(JOB_RECORD).exists()]


def _is_on_hub(source: str) -> bool:
    """A mistyped path is not looked up there."""
    owner, slash, _ = source.partition("/")
    return bool(slash) and is_hub_id(source) and not (is_named_as_picture(source) or os.path.lexists(owner))
