"""A job's output folder: who may write there, and whether what it holds may be continued."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..support.outputs import locked_folder, move, write_json, writing
from ..support.ownership import JOB_RECORD
from .listing import Listing
from .parts import DRAFT, Progress, part_files

FORMAT_VERSION = 1
COMPLETE, _LISTING = ".complete", ".vitkit-inputs"
_START_AGAIN = "or start again with --overwrite in place of --resume"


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
        folder = JobFolder(path.absolute(), resume)  # pyarrow takes answers-12:30 for a URL.
        try:
            yield folder
        finally:
            for name in "inputs", "images", "part", "record":
                folder.draft(name).unlink(missing_ok=True)


@dataclass(frozen=True)
class JobFolder:
    path: Path
    resumes: bool

    def draft(self, name: str) -> Path:
        return self.path / f"{DRAFT}-{name}"

    def progress(self, record: dict[str, Any], listing: Listing) -> Progress:
        """What is done already. The inputs that come after it may change freely."""
        progress = Progress(part_files(self.path) if self.resumes else ())
        if not progress.ranges:
            return progress
        try:
            earlier = json.loads((self.path / JOB_RECORD).read_bytes())
            fault = _other_job(earlier, record)
            change = None if fault else listing.first_change(self.path / _LISTING, progress.end)
        except (ValueError, KeyError, TypeError, FileNotFoundError):
            raise ValueError(f"the record of the job in {self.path} is damaged; restore it, {_START_AGAIN}") from None
        if change or (not fault and earlier["integer_ids"] != record["integer_ids"]):
            fault = f"other data: {change or 'its ids were of another type'}"
        if fault:
            raise ValueError(f"the job in {self.path} was begun with {fault}; go back to that, {_START_AGAIN}")
        return progress

    def begin(self, record: dict[str, Any], listing: Listing) -> None:
        """Once there are answers to write, so that a mistake in the command costs no earlier output."""
        (self.path / COMPLETE).unlink(missing_ok=True)
        if not self.resumes:
            for part in part_files(self.path):
                part.unlink()
        draft = self.draft("record")
        with writing(self.path):
            write_json(draft, record)
            move(draft, self.path / JOB_RECORD)
            shutil.copyfile(listing.file, draft)
            move(draft, self.path / _LISTING)

    def finish(self) -> None:
        (self.path / COMPLETE).touch()


def _other_job(earlier: dict[str, Any], record: dict[str, Any]) -> str | None:
    if earlier["format_version"] != FORMAT_VERSION:
        return "another release of vitkit"
    for name, value in earlier["settings"].items():
        if record["settings"].get(name) != value:
            return f"{name} {value}, not {record['settings'].get(name)}"
    if differing := {name for name, _ in earlier["model"].items() ^ record["model"].items()}:
        return f"another model, or {earlier['model_name']} has changed ({', '.join(sorted(differing))})"
    return None
