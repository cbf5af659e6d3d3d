"""`predict --sort-into`: a folder for each class, which `train` can read. No file is ever moved or replaced."""

import os
import re
import secrets
import shutil
from collections.abc import Iterable, Sequence
from itertools import count
from pathlib import Path

from ..data.files import is_litter, walk_images
from ..data.guesses import note_guess
from ..data.inputs import Input
from ..data.layouts.folders import UNDECIDED
from ..heads.abstainer import SURE, UNKNOWN, UNSURE
from ..support.answers import Answer
from ..support.digests import digest
from ..support.outputs import UNFINISHED, writing
from .drivers import Predictor

_NO_LABEL = "_no_label"
_RESERVED = f"_{UNSURE}", f"_{UNKNOWN}", _NO_LABEL
_FORBIDDEN = re.compile(r'[\x00-\x1f<>:"/\\|?*]|[ .]$')  # on some system
_DEVICES = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)  # Windows' reserved names
_MOST_NAME_BYTES = 200


class Sorter:
    def __init__(self, root: Path, predictor: Predictor, sources: Sequence[str], link: bool) -> None:
        """`sources` are the files and folders to sort."""
        if root.exists() and not root.is_dir():
            raise FileExistsError(f"{root} is a file; give --sort-into a folder")
        classifier = predictor.classifier
        if classifier.task is None:
            raise ValueError("a regression model has no classes to sort into; drop --sort-into")
        self.root, self.link, self._task = root, link, classifier.task
        self.placed = self.passed_over = 0
        self._run = secrets.token_hex(4)
        self._folders = folder_names(classifier.labels)
        # In one case, since a file system may ignore it
        self._class_folders = {name.casefold() for name in (*self._folders.values(), *_RESERVED)}
        self._sources_in_root = {path for path in map(_located, sources) if path.is_relative_to(root.resolve())}
        present = filter(self._is_sorted, walk_images(str(root), {}) if root.exists() else ())
        self._sorted_before = {digest(Path(file)): file for file in present if Path(file).is_file()}

    def not_yet_sorted(self, inputs: Iterable[Input]) -> list[Input]:
        """All are listed before the first is copied, since the root may lie inside a folder that is being read."""
        listed = list(map(self._require_file, inputs))
        waiting = [each for each in listed if not self._is_sorted(each.image or each.name)]
        self.passed_over += len(listed) - len(waiting)
        if not waiting:
            raise ValueError(
                f"every image given is already in a class's folder in {self.root}, so there is nothing to sort; "
                "give new images, or --sort-into another folder"
            )
        return waiting

    def place(self, source: Path, answer: Answer) -> list[str]:
        """Where the file now is. One that an earlier run sorted stays wherever the user has since moved it."""
        content = digest(source)
        if content in self._sorted_before:
            self.passed_over += 1
            return [self._sorted_before[content]]
        self.placed += 1
        with writing(self.root):
            return [str(self._put(source, content, self._made_folder(name))) for name in self._folders_for(answer)]

    def summary(self) -> str:
        done = f"{'linked' if self.link else 'copied'} {self.placed} files into {self.root}"
        return f"{done}; {self.passed_over} were there already" if self.passed_over else done

    def _require_file(self, each: Input) -> Input:
        if not (each.error or isinstance(each.image, str)):
            raise ValueError(
                "--sort-into copies files, and some of these images are in memory or in a table; save them, or drop it"
            )
        if self.link and each.image not in (None, each.name):
            raise ValueError(f"{each.name} is in an archive, where no link can lead; drop --link")
        return each

    def _is_sorted(self, file: str) -> bool:
        """Whether it is in a class's folder. That may be a class that the user has added, which the model lacks."""
        path, root = _located(file), self.root.resolve()
        if root not in path.parent.parents:
            return False
        if path.relative_to(root).parts[0].casefold() in self._class_folders or not self._sources_in_root:
            return True
        # The root holds more than classes, so neither an input nor a deeper tree is taken for one.
        return path.parent.parent == root and self._sources_in_root.isdisjoint([path, *path.parents])

    def _folders_for(self, answer: Answer) -> list[str]:
        status, predictions = answer.get("status", SURE), answer["predictions"]
        if status != SURE:
            return [f"_{status}"]
        if self._task.is_multi_label:
            return [self._folders[each["label"]] for each in predictions if each["applies"]] or [_NO_LABEL]
        return [self._folders[predictions[0]["label"]]]

    def _made_folder(self, name: str) -> Path:
        folder = self.root / name
        if folder.resolve().parent != self.root.resolve():
            raise ValueError(
                f"{folder} is a link that leads out of {self.root}; remove it, or sort into another folder"
            )
        if folder.is_file():
            raise FileExistsError(f"{folder} is a file, where a class needs its folder; sort into another folder")
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def _put(self, source: Path, content: str, folder: Path) -> Path:
        if folder.name not in UNDECIDED:
            note_guess(folder, content, self._run)  # First, so that no kill leaves a guess unrecorded.
        if self.link:
            target = _free_name(folder, source)
            target.symlink_to(source.resolve())
            return target
        # Hidden, so never read as a photo. After a kill, the next run uses the same name, and so tidies it away.
        draft = folder / f".{UNFINISHED}-{content[:16]}"
        try:
            shutil.copyfile(source, draft)
            return draft.rename(_free_name(folder, source))
        finally:
            draft.unlink(missing_ok=True)


def _located(name: str) -> Path:
    """A link to a file counts where it lies, not where it leads."""
    path = Path(name)
    return path.resolve() if path.is_dir() else path.parent.resolve() / path.name


def _free_name(folder: Path, source: Path) -> Path:
    names = (source.name if number == 1 else f"{source.stem}-{number}{source.suffix}" for number in count(1))
    return next(folder / name for name in names if not os.path.lexists(folder / name))


def folder_names(labels: Iterable[str]) -> dict[str, str]:
    """A name for each class that any file system takes as one folder of its own."""
    names, taken = {}, set(_RESERVED)
    for label in dict.fromkeys(labels):
        name = _FORBIDDEN.sub("_", label.encode(errors="replace")[:_MOST_NAME_BYTES].decode(errors="ignore"))
        if not name or is_litter(name) or _DEVICES.fullmatch(name):
            name = f"_{name}"
        choices = (name if number == 1 else f"{name}-{number}" for number in count(1))
        names[label] = next(choice for choice in choices if choice.casefold() not in taken)
        taken.add(names[label].casefold())
    return names
