"""A job's output folder: who may write there, and how one job takes the place of another."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..support.outputs import locked_folder, move, write_json, writing
from ..support.ownership import JOB_RECORD
from .listing import Listing
from .parts import DRAFT, Chunk, PartWriter, part_files

FORMAT_VERSION = 1
COMPLETE, LISTING = ".complete", ".vitkit-inputs"


@contextmanager
def claimed(path: Path, inputs: list[str], resume: bool, overwrite: bool) -> Iterator["JobFolder"]:
    if resume and overwrite:
        raise ValueError("--resume continues a job, and --overwrite starts it again; pass one of them")
    if any(Path(each).resolve().is_relative_to(path.resolve()) for each in inputs):
        raise ValueError(f"{path} is also an input of this command, or holds one; choose another output")
    with locked_folder(path, f"{DRAFT}.lock"):
        if not (path / JOB_RECORD).is_file():
            if any(not entry.name.startswith(DRAFT) for entry in path.iterdir()):
                raise FileExistsError(f"{path} is not empty, and is not the output of a job; choose another output")
        elif not (resume or overwrite):
            raise FileExistsError(f"{path} holds a job; pass --resume to continue it, or --overwrite to replace it")
        folder = JobFolder(path.absolute())  # pyarrow takes answers-12:30 for a URL.
        folder.settle()
        try:
            yield folder
        finally:
            folder.settle()
            for name in "inputs", "images", "part", "record":
                folder.draft(name).unlink(missing_ok=True)


@dataclass(frozen=True)
class JobFolder:
    path: Path

    def draft(self, name: str) -> Path:
        return self.path / f"{DRAFT}-{name}"

    def note(self, record: dict[str, Any], listing: Listing) -> None:
        draft = self.draft("record")
        with writing(self.path):
            write_json(draft, record)
            move(draft, self.path / JOB_RECORD)
            shutil.copyfile(listing.file, draft)
            move(draft, self.path / LISTING)

    def replace(self, record: dict[str, Any], listing: Listing, first: Chunk) -> None:
        """The old job goes only once the new one has answers on the disk."""
        new = JobFolder(self.draft("new"))
        with writing(self.path):
            new.path.mkdir()
        new.note(record, listing)
        PartWriter(new.path, 0).add(first)
        new.path.rename(self.draft("ready"))
        self.settle()

    def settle(self) -> None:
        """End a replacement, however far it came."""
        shutil.rmtree(self.draft("new"), ignore_errors=True)
        ready = self.draft("ready")
        if not ready.exists():
            return
        self.reopen()
        for file in list(ready.iterdir()):
            file.replace(self.path / file.name)
        for part in part_files(self.path)[1:]:  # The first is the new job's.
            part.unlink()
        ready.rmdir()

    def reopen(self) -> None:
        (self.path / COMPLETE).unlink(missing_ok=True)

    def finish(self) -> None:
        (self.path / COMPLETE).touch()
