"""A job's output folder: who may write there, and how one job takes the place of another."""

import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..support.buckets import AnyPath, BucketPath, path_of
from ..support.outputs import locked_folder, write_json, writing
from ..support.ownership import JOB_RECORD
from .listing import Listing
from .parts import DRAFT, FIRST_PART, Chunk, PartWriter, Tally, part_files, staged

FORMAT_VERSION = 1
COMPLETE, LISTING = ".complete", ".vitkit-inputs"
_LOCK = f"{DRAFT}.lock"


@contextmanager
def claimed(path: AnyPath, inputs: list[str], resume: bool, overwrite: bool) -> Iterator["JobFolder"]:
    if resume and overwrite:
        raise ValueError("--resume continues a job, and --overwrite starts it again; pass one of them")
    if any(_whole_name(path_of(each)).is_relative_to(_whole_name(path)) for each in inputs):
        raise ValueError(f"{path} is also an input of this command, or holds one; choose another output")
    with _on_disk(path) if isinstance(path, Path) else _in_bucket(path) as folder:
        if not (path / JOB_RECORD).is_file():
            if any(not entry.name.startswith(DRAFT) for entry in path.iterdir()):
                raise FileExistsError(f"{path} is not empty, and is not the output of a job; choose another output")
        elif not (resume or overwrite):
            raise FileExistsError(f"{path} holds a job; pass --resume to continue it, or --overwrite to replace it")
        folder.take()
        try:
            yield folder
        finally:
            folder.leave()


def _whole_name(path: AnyPath) -> Path:
    return path.resolve() if isinstance(path, Path) else Path(path.url)


@contextmanager
def _on_disk(path: Path) -> Iterator["JobFolder"]:
    with locked_folder(path, _LOCK):
        yield JobFolder(path.absolute(), path.absolute())  # pyarrow takes answers-12:30 for a URL.


@contextmanager
def _in_bucket(path: BucketPath) -> Iterator["JobFolder"]:
    if path.is_file():
        raise FileExistsError(f"{path} is a file; give a folder as the output")
    with tempfile.TemporaryDirectory() as scratch:
        yield JobFolder(path, Path(scratch), token=uuid.uuid4().hex.encode())


@dataclass(frozen=True)
class JobFolder:
    path: AnyPath
    scratch: Path  # for drafts
    token: bytes | None = None  # A store has no locks. There the latest command's token stops any earlier one.

    def draft(self, name: str) -> Path:
        return self.scratch / f"{DRAFT}-{name}"

    def take(self) -> None:
        if self.token:
            with staged(self.path / _LOCK) as draft:
                draft.write_bytes(self.token)
        self.settle()

    def _is_ours(self) -> bool:
        with suppress(FileNotFoundError):
            return self.token is None or (self.path / _LOCK).read_bytes() == self.token
        return False

    def require_ours(self) -> None:
        if not self._is_ours():
            raise FileExistsError(f"another command has taken over {self.path}; leave the job to that one")

    def leave(self) -> None:
        if not self._is_ours():
            return
        self.settle()
        for name in "inputs", "images", "part", "record":
            self.draft(name).unlink(missing_ok=True)
        if self.token:
            (self.path / _LOCK).unlink()

    def note(self, record: dict[str, Any], listing: Listing) -> None:
        with staged(self.path / JOB_RECORD) as draft:
            write_json(draft, record)
        with staged(self.path / LISTING) as draft:
            shutil.copyfile(listing.file, draft)

    def replace(self, record: dict[str, Any], listing: Listing, first: Chunk) -> None:
        """The old job goes only once the new one has answers on the disk."""
        new, ready = self._successors()
        if isinstance(new, Path):
            with writing(new.parent):
                new.mkdir()
        JobFolder(new, self.scratch).note(record, listing)
        PartWriter(new, 0, self.require_ours).add(first)
        new.rename(ready)
        self.settle()

    def _successors(self) -> tuple[Any, Any]:
        return self.path / f"{DRAFT}-new", self.path / f"{DRAFT}-ready"

    def settle(self) -> None:
        """End a replacement, however far it came."""
        new, ready = self._successors()
        if isinstance(new, Path):
            shutil.rmtree(new, ignore_errors=True)
        elif new.exists():  # On a store, the renaming can stop halfway.
            ready.rmdir()
            new.rmdir()
        if not ready.exists():
            return
        self.reopen()
        for part in part_files(self.path):
            if part.name != FIRST_PART:  # That one is replaced.
                part.unlink()
        for file in list(ready.iterdir()):
            file.replace(self.path / file.name)
        ready.rmdir()

    def reopen(self) -> None:
        self.require_ours()
        (self.path / COMPLETE).unlink(missing_ok=True)

    def finish(self) -> None:
        self.require_ours()
        if self.token:
            Tally(part_files(self.path))  # It refuses a part that an earlier command wrote while this one took over.
        with staged(self.path / COMPLETE) as draft:
            draft.touch()
