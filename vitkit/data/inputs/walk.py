"""Walk through a folder of any size, and keep only enough of it to tell its layout by."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path

from ...support.outputs import UNFINISHED
from ..archives import ARCHIVE_SUFFIXES
from ..files import walk_images
from ..layouts import folders, listed
from ..layouts.survey import Survey
from ..splits import split_mentioned, split_named
from ..tables.manifests import MANIFEST_SUFFIXES
from . import Input
from .rows import is_wanted

_MOST_SAMPLED, _MOST_NAMED = 10_000, 3
_STORES = ".parquet", "state.json", "dataset_dict.json", *ARCHIVE_SUFFIXES


class OtherFiles(dict[str, str]):
    """There may be one beside each image. So it counts them, and keeps the first few and those that may be data."""

    def __init__(self) -> None:
        self._counts = Counter[str]()  # by a manifest's suffix, or ""

    def __setitem__(self, file: str, why: str) -> None:
        if UNFINISHED in file:  # The output may lie in the folder.
            return
        suffix = next(filter(file.lower().endswith, MANIFEST_SUFFIXES), "")
        self._counts[suffix] += 1
        if self._counts[suffix] <= (_MOST_SAMPLED if suffix else _MOST_NAMED) or file.lower().endswith(_STORES):
            super().__setitem__(file, why)

    def add(self, others: "OtherFiles") -> None:
        """For `first_few` alone."""
        self.update(islice(others.items(), max(_MOST_NAMED - len(self), 0)))
        self._counts += others._counts

    def first_few(self) -> str:
        more = self._counts.total() - _MOST_NAMED
        return ", ".join(islice(self, _MOST_NAMED)) + (f" and {more} more" if more > 0 else "")


class Walk:
    """Iterating gives the images. After that it has a survey, with an image from each subfolder."""

    def __init__(self, folder: str) -> None:
        self._folder, self.others, self._sample = folder, OtherFiles(), dict[str, str]()

    def __iter__(self) -> Iterator[str]:
        for image in walk_images(self._folder, self.others):
            if len(self._sample) < _MOST_SAMPLED:
                self._sample.setdefault(image.rpartition(os.sep)[0], image)
            yield image

    @cached_property
    def survey(self) -> Survey:
        root, start = Path(self._folder), len(self._folder.rstrip(os.sep)) + 1

        def tidied(file: str) -> str:
            return os.path.join(root, file[start:])  # noqa: PTH118  (as a walk of `root` would name it)

        others = {tidied(file): why for file, why in self.others.items()}
        return Survey(root, list(map(tidied, self._sample.values())), others)

    @cached_property
    def inner_survey(self) -> Survey:
        return listed.unwrapped(self.survey, ())

    def of_split(self, own: str | None, wanted: str | None) -> Iterator[Input]:
        """From a second walk: by the split folders, or else by the folder's `own` split."""
        images: Iterable[str] = walk_images(self._folder, OtherFiles())
        if folders.has_split_folders(self.inner_survey):
            depth, split_in = 0, split_mentioned
        elif folders.has_splits_in_classes(self.inner_survey):
            depth, split_in = 1, split_named
        else:
            return map(Input.of_file, images if is_wanted(own, wanted) else ())
        named = ((image, Path(image).relative_to(self.inner_survey.root).parts[depth]) for image in images)
        return (Input.of_file(image) for image, folder in named if is_wanted(split_in(folder) or folder, wanted))
