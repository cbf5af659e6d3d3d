"""One review: read the labelled images and the new ones, look at both, and write the page."""

import os
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

from ..data.options import ReadOptions
from ..data.sources import describe, is_several, load_data, load_unlabelled
from ..data.spellings import preferred_spellings
from ..data.splits import LabelledData, Labels, Split
from ..evaluation.report import write_values_report
from ..features.backbones import default_backbone
from ..heads.tasks import REGRESSION
from ..results.learning import Review
from ..support.outputs import output_file
from ..support.text import clean_label, first_few
from .findings import Findings, examine
from .labelling import NewPhotos, look_at_new
from .page import write_page
from .paths import Paths


@dataclass(frozen=True)
class Reviewer:
    source: Any
    unlabelled: str | Path | None
    classes: Sequence[str] | None
    reading: ReadOptions
    split: str | None
    model: str | Path | None
    device: str | None
    skip_unreadable: bool

    def run(self, page: Path | None, overwrite: bool) -> Review:
        labelled, folders = self._sources()
        data = self._read(labelled)
        pool = Split.unlabelled([file for folder in folders for file in load_unlabelled(folder).files()])
        model, options = str(self.model or default_backbone()), (self.device, self.skip_unreadable)
        with output_file(page, overwrite, chain(data.files(), pool.files())) if page else nullcontext() as draft:
            findings = examine(data, describe(labelled), self.split, model, *options) if data.splits else Findings()
            result, new = replace(findings.result(), output=page), NewPhotos()
            if folders:
                new = look_at_new(pool, data, findings, model, *options)
                result.unlabelled, result.unlabelled_folders = new.record(data.classification), folders
                result.skipped = findings.skipped + new.skipped
            title = " + ".join(map(_short_name, [*_each(labelled), *folders]))
            if draft and findings.estimates:
                about = "Each is answered by a fit that had not seen it."
                write_values_report(draft, title, about, findings.estimates, dict.fromkeys(findings.skipped, "skipped"))
            elif page and draft:
                paths = Paths.for_page(page, data, pool)
                can_save = write_page(draft, data, findings, new, paths, title, self.classes or ())
                result.manifest = str(paths.manifest) if can_save else None
        return result

    def _sources(self) -> tuple[Any, list[str]]:
        """The labelled data, if any, and the folders of photos to label."""
        if self.source is None and not (self.unlabelled and self.classes):
            raise ValueError('review needs DATA; for photos with no labels, give their folder and --classes "cat,dog"')
        if self.unlabelled is not None:
            return self.source, [str(self.unlabelled)]
        if self.classes is None:
            return self.source, []
        for source in _each(self.source):
            if not (isinstance(source, str | os.PathLike) and Path(source).is_dir()):
                raise ValueError(
                    f"with --classes, DATA is a folder of photos to label, and {describe(source)} is no folder; "
                    "if it has labels, give the new photos with --unlabelled"
                )
            self._refuse_class_folders(Path(source))
        return None, list(map(str, _each(self.source)))

    def _refuse_class_folders(self, folder: Path) -> None:
        """A manifest without the labels that they give would lose those."""
        classes = {name.casefold() for name in self.classes or ()}
        inside = (entry for entry in chain(folder.glob("*/"), folder.glob("*/*/")) if entry.is_dir())
        if named := sorted(entry for entry in inside if clean_label(entry.name).casefold() in classes):
            raise ValueError(
                f"{first_few(named, 2)} already label their photos; drop --classes to check those labels, "
                f"or give the folder as --unlabelled {folder} to label them anew"
            )

    def _read(self, labelled: Any) -> LabelledData:
        named = list(dict.fromkeys(self.classes or ()))
        if len(set(preferred_spellings(dict.fromkeys(named, 1), ()).values())) < len(self.classes or ()):
            raise ValueError("--classes names a class more than once; give each name once")
        data = LabelledData() if labelled is None else load_data(labelled, self.reading, named)
        if data.task is REGRESSION and (self.unlabelled or named):
            raise ValueError("new photos are labelled with classes, and these labels are numbers; use `vitkit predict`")
        if self.unlabelled is not None:
            _take_out(data, Path(self.unlabelled))
        if not (data.splits or named):
            raise ValueError(f'{describe(labelled)} has no labels but in {self.unlabelled}; pass --classes "cat,dog"')
        if named:
            data.named_classes = list(dict.fromkeys([*named, *data.classes]))
        return data


def _take_out(data: LabelledData, folder: Path) -> None:
    """A folder of new photos that lies among the class folders is no class."""
    folder = folder.resolve()

    def is_new(file: str | None, labels: Labels | None) -> bool:
        is_named_so = labels == (clean_label(folder.name),) and file not in data.claims
        return is_named_so and file is not None and Path(file).parent.resolve().is_relative_to(folder)

    for name, split in data.splits.items():
        are_new = map(is_new, split.file_names(), split.labels)
        data.splits[name] = split.select(index for index, new in enumerate(are_new) if not new)
    data.splits = {name: split for name, split in data.splits.items() if len(split)}


def _each(source: Any) -> list[Any]:
    if source is None:
        return []
    return list(source) if is_several(source) else [source]


def _short_name(source: Any) -> str:
    """Without the folders above it, which may name the user."""
    return Path(os.path.abspath(describe(source))).name  # noqa: PTH100  (resolves "..", but no link)
