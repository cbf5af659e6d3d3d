"""The labels that `predict --sort-into` gave, and that nobody has checked.

They are not learnt from either. They carry what the model knew of its training images, so a fit that learns from them
has not left any of those out, and its score is far too high.

Each class's folder lists its own guesses in hidden files. So the record moves with the folder, and does not hold for an
image that is moved to another class.
"""

import logging
import os
from collections.abc import Callable
from functools import cache
from pathlib import Path

from ..support.digests import digest
from ..support.text import clean_label, first_few
from .splits import LabelledData, Labels

_CURE = "move those that are right into a folder 'checked' inside their class's, or pass --labels-checked if all are"
_RECORD = ".vitkit-sorted-"
logger = logging.getLogger("vitkit")


def note_guess(folder: Path, content: str, run: str) -> None:
    """Each `run` has a file of its own, so that merging two sorted folders loses neither's record."""
    with (folder / f"{_RECORD}{run}").open("a", encoding="ascii") as record:
        record.write(f"{content}\n")


def leave_out_guesses(data: LabelledData, source: str) -> None:
    is_guess = _guess_finder()
    for name, split in list(data.splits.items()):
        files = [None if file in data.checked else file for file in split.file_names()]
        guesses = {index for index, file in enumerate(files) if file and is_guess(file, split.labels[index] or ())}
        if guesses:
            data.unchecked[name] = split.select(guesses)
            data.splits[name] = split.select(set(range(len(split))) - guesses)
            data.ignored |= {split.describe(index): "its label is a guess of --sort-into" for index in sorted(guesses)}
    for name, guessed in data.unchecked.items():
        count = f"{len(guessed)} {name} images of {source}"
        if not len(data.splits[name]) and (name == "train" or len(data.splits) == 1):
            raise ValueError(f"all {count} were labelled by --sort-into, and nobody has checked them; {_CURE}")
        logger.warning(f"{count} were labelled by --sort-into and not checked, so they are left out; {_CURE}")
    data.splits = {name: split for name, split in data.splits.items() if len(split)}


def require_checked_classes(data: LabelledData) -> None:
    """A class must not drop out of a model because all of its images are guesses."""
    guessed = data.unchecked["train"].counts() if "train" in data.unchecked else {}
    known = {name.casefold() for name in (*data.splits["train"].counts(), *(data.named_classes or ()))}
    if lost := [name for name in guessed if name.casefold() not in known]:
        raise ValueError(f"every image of {first_few(lost)} was labelled by --sort-into, and not checked; {_CURE}")


def _guess_finder() -> Callable[[str, Labels], bool]:
    @cache
    def recorded_in(folder: Path) -> frozenset[str]:
        records = (file.read_text("ascii", "replace") for file in folder.glob(f"{_RECORD}*"))
        return frozenset(line for record in records for line in record.split())

    @cache
    def recorded_above(folder: str, labels: Labels) -> frozenset[str]:
        path = Path(folder).absolute()
        for parent in path, *path.parents:
            if clean_label(parent.name) in labels and recorded_in(parent):
                return recorded_in(parent)
            if parent.name.casefold() == "checked":
                break
        return frozenset()

    def is_guess(file: str, labels: Labels) -> bool:
        recorded = recorded_above(os.path.dirname(file), labels)  # noqa: PTH120  (pathlib is ten times slower)
        return bool(recorded) and os.access(file, os.R_OK) and digest(Path(file)) in recorded

    return is_guess
