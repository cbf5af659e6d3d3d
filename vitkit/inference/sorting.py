"""`predict --sort-into`: a folder for each class, which `train` can read. No file is ever moved or replaced."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

from ..data.files import is_litter, walk_images
from ..outputs import writing
from ..ownership import digest
from ..task import Task
from .classifier import Classifier
from .training_set import SURE, UNKNOWN, UNSURE

_NO_LABEL = "_no_label"
_FORBIDDEN = re.compile(r'[\x00-\x1f<>:"/\\|?*]|[ .]$')  # on some system
_DEVICES = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)  # Windows' reserved names
_MOST_NAME_BYTES = 200


@dataclass
class Sorter:
    root: Path
    classifier: Classifier
    link: bool = False
    placed: int = 0
    passed_over: int = 0
    _folders: dict[str, str] = field(init=False)
    _sorted_before: dict[str, str] = field(init=False)  # digest -> file

    def __post_init__(self) -> None:
        if self.classifier._architecture.task is Task.REGRESSION:
            raise ValueError("a regression model has no classes to sort into; drop --sort-into")
        if self.root.exists() and not self.root.is_dir():
            raise FileExistsError(f"{self.root} is a file; give --sort-into a folder")
        self._folders = folder_names(self.classifier.labels)
        present = walk_images(str(self.root), {}) if self.root.exists() else ()
        self._sorted_before = {digest(Path(file)): file for file in present if Path(file).is_file()}

    def not_yet_sorted(self, files: Iterable[str]) -> Iterator[str]:
        """All are listed before the first is copied, since the root may lie inside a folder that is being read."""
        for file in list(files):
            if self._is_in_a_subfolder(file):
                self.passed_over += 1
            else:
                yield file

    def place(self, record: dict[str, Any]) -> list[str]:
        """Where the file now is. One that an earlier run sorted stays wherever the user has since moved it."""
        source = Path(record["path"])
        earlier = self._sorted_before.get(digest(source))
        if earlier is not None and self._is_in_a_subfolder(earlier):
            self.passed_over += 1
            return [earlier]
        self.placed += 1
        with writing(self.root):
            return [str(self._put(source, self.root / name)) for name in self._folders_for(record)]

    def summary(self) -> str:
        before = f"; {self.passed_over} were there already" * bool(self.passed_over)
        return f"{'linked' if self.link else 'copied'} {self.placed} files into {self.root}{before}"

    def _is_in_a_subfolder(self, file: str) -> bool:
        return self.root.resolve() in Path(file).parent.resolve().parents

    def _folders_for(self, record: dict[str, Any]) -> list[str]:
        status, predictions = record.get("status", SURE), record["predictions"]
        if status != SURE:
            return [f"_{status}"]
        if self.classifier._architecture.task is Task.MULTI_LABEL:
            return [self._folders[each["label"]] for each in predictions if each["score"] > 0.5] or [_NO_LABEL]
        return [self._folders[predictions[0]["label"]]]

    def _put(self, source: Path, folder: Path) -> Path:
        if folder.resolve().parent != self.root.resolve():
            raise ValueError(
                f"{folder} is a link that leads out of {self.root}; remove it, or sort into another folder"
            )
        folder.mkdir(parents=True, exist_ok=True)
        names = (source.name if number == 1 else f"{source.stem}-{number}{source.suffix}" for number in count(1))
        target = next(folder / name for name in names if not os.path.lexists(folder / name))
        if self.link:
            target.symlink_to(source.resolve())
            return target
        target.touch(exist_ok=False)
        try:
            shutil.copyfile(source, target)
        except BaseException:
            target.unlink()
            raise
        return target


def folder_names(labels: Iterable[str]) -> dict[str, str]:
    """A name for each class that any file system takes as one folder of its own."""
    names, taken = {}, {f"_{UNSURE}", f"_{UNKNOWN}", _NO_LABEL}
    for label in dict.fromkeys(labels):
        name = _FORBIDDEN.sub("_", label.encode(errors="replace")[:_MOST_NAME_BYTES].decode(errors="ignore"))
        if not name or is_litter(name) or _DEVICES.fullmatch(name):
            name = f"_{name}"
        choices = (name if number == 1 else f"{name}-{number}" for number in count(1))
        names[label] = next(choice for choice in choices if choice.casefold() not in taken)
        taken.add(names[label].casefold())
    return names
