"""The one way to write a file or a folder.

A command claims its output before it starts work, writes a draft, and the draft takes the output's place in one step.
So two commands never share an output, and a failure, a kill or a full disk leaves what was there before.
"""

import errno
import filecmp
import json
import os
import re
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from ..repository import RETIRED, SHIPPED
from .ownership import RECEIPT, owned_in_folder, receipt_for
from .text import first_few

# Begins the name of everything that is still being written. What has such a name is deleted, so it is no common word.
UNFINISHED = "_unfinished-vitkit"
_SWITCH = f"{UNFINISHED}-model"
_DISK_FAULTS = errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES
_TORCH_DISK_FAULTS = "write", "unexpected pos", "iostream"


class FileInUseError(PermissionError):
    """Windows does not let a file be replaced while a program has it open."""


@contextmanager
def output_file(path: Path, overwrite: bool, inputs: Iterable[str | Path] = ()) -> Iterator[Path]:
    """Claim a file, and yield the draft to write. `inputs` are the files that the command reads."""
    with _locked(path, lock=path.with_name(f"{UNFINISHED}-{path.name}.lock")):
        if path.is_dir():
            raise IsADirectoryError(f"{path} is a folder; give a file as the output")
        _refuse_input(path, inputs)
        if path.exists() and not overwrite:
            raise FileExistsError(f"{path} exists; choose another output, or pass --overwrite")
        with staged_file(path) as draft:
            yield draft


def count_with_folder(file: Path) -> None:
    """Note a file that was made from the model beside it, so that it goes when that model does."""
    owned = [file.with_name(name) for name in owned_in_folder(file.parent)]
    with staged_file(file.with_name(RECEIPT)) as draft:
        draft.write_bytes(receipt_for([*owned, file]))


def require_worth_keeping(output: Path, paths: Iterable[str], read: int, failed: int) -> None:
    """A table of no images is not written, and one that lacks a mistyped path does not replace an older one."""
    if failed and not read:
        raise ValueError(f"no image could be read, so {output} was not written; check the paths")
    absent = [path for path in paths if not os.path.exists(path)]  # noqa: PTH110  (never raises)
    if absent and output.exists():
        raise FileNotFoundError(f"there is no {first_few(absent)}, so {output} was left as it was; check the paths")


@contextmanager
def output_folder(
    path: Path, overwrite: bool, names: Iterable[str] = (), inputs: Iterable[str | Path] = ()
) -> Iterator["OutputFolder"]:
    """Claim a folder. `names` are the files that the command will write, so that a clash is found before the work."""
    with locked_folder(path, f"{UNFINISHED}.lock"):
        _settle(path)
        _refuse_input(path, inputs)
        if not overwrite and any(not entry.name.startswith(UNFINISHED) for entry in path.iterdir()):
            raise FileExistsError(f"{path} is not empty; choose another output, or pass --overwrite")
        folder = OutputFolder(path)
        folder.refuse_clashes(names)
        yield folder


def locked_folder(path: Path, lock: str) -> AbstractContextManager[None]:
    if path.exists() and not path.is_dir():
        raise FileExistsError(f"{path} is a file; give a folder as the output")
    return _locked(path, path / lock)


@dataclass(frozen=True)
class OutputFolder:
    path: Path

    def refuse_clashes(self, names: Iterable[str]) -> None:
        present = {name for name in names if os.path.lexists(self.path / name)}
        clashes = present - owned_in_folder(self.path) if present else ()
        if clashes:
            raise FileExistsError(
                f"{self.path} holds {first_few(sorted(clashes))}, which vitkit did not write or you have changed, "
                "and would be replaced; move that away, or choose another output"
            )

    @contextmanager
    def replacing(self, keep: Collection[str] = (), protect: bool = True) -> Iterator[Path]:
        """Yield a folder to write in. Its files then replace all that vitkit wrote here before, except `keep`.

        Without `protect` they also replace the user's files of the same names, as transformers' own saving does.
        """
        draft = self.path / _SWITCH / "new"
        try:
            with writing(self.path):
                _settle(self.path)
                draft.mkdir(parents=True)
                yield draft
                self._publish(draft, keep, protect)
        finally:
            _settle(self.path)

    def _publish(self, draft: Path, keep: Collection[str], protect: bool) -> None:
        """The work is done by now, so if it cannot take its place it is put aside, not thrown away."""
        try:
            if protect:
                changed = (file.name for file in draft.iterdir() if not _same_content(file, self.path / file.name))
                self.refuse_clashes(changed)
            self._commit(draft, keep)
        except (FileExistsError, FileInUseError) as obstacle:
            spare = Path(tempfile.mkdtemp(prefix="new-", dir=self.path))
            spare.rmdir()
            draft.rename(spare)
            raise type(obstacle)(f"{obstacle}. The new files are in {spare}") from None

    def _commit(self, draft: Path, keep: Collection[str]) -> None:
        owned = owned_in_folder(self.path)
        new = {file.name for file in draft.iterdir()}
        if new.issuperset(SHIPPED):  # It takes the place of all an earlier release's code.
            keep = set(keep).difference(RETIRED)
        kept = [self.path / name for name in owned.intersection(keep) - new]
        (draft / RECEIPT).write_bytes(receipt_for([*draft.iterdir(), *kept]))
        for file in filter(Path.is_file, draft.iterdir()):
            shutil.copymode(draft / RECEIPT, file)  # The umask decides, whatever a library chose.
        _flush(draft)
        _switch(self.path, draft, {RECEIPT} | new | owned.difference(keep))


def _switch(folder: Path, draft: Path, names: set[str]) -> None:
    """Give all the names the draft's content, or none if it lacks them, in one step.

    Each name first becomes a link, through `current`, to its old content. One rename then turns `current` to the draft.
    """
    if any(entry.is_dir() for entry in draft.iterdir()):  # A folder cannot take the place of a link.
        _switch_without_links(folder, draft, names)
        return
    subfolders = {name for name in names if (folder / name).is_dir() and not (draft / name).exists()}
    files = names - subfolders
    old, current = draft.with_name("old"), draft.with_name("current")
    old.mkdir(exist_ok=True)
    try:
        current.symlink_to(old.name, target_is_directory=True)
        _point(current, old.name, draft.parent)  # Windows may allow links, and still refuse to replace this one.
        for name in files:
            if (folder / name).exists():
                (old / name).hardlink_to((folder / name).resolve())
    except OSError:
        _switch_without_links(folder, draft, names)
        return
    for name in files:
        with _moving(folder / name):
            _point(folder / name, Path(_SWITCH, current.name, name), draft.parent)
    _point(current, draft.name, draft.parent)
    for name in subfolders:
        remove(folder / name)


def _point(link: Path, target: str | Path, scratch: Path) -> None:
    (scratch / "link").symlink_to(target)
    (scratch / "link").replace(link)


def _switch_without_links(folder: Path, draft: Path, names: set[str]) -> None:
    """Move the old files aside, and only then mark the draft ready. `_settle` undoes the first or finishes the second.

    config.json goes first and comes last, so that the folder never opens as a mixture.
    """
    aside = Path(tempfile.mkdtemp(dir=draft.parent))  # An earlier one may still hold a file that is open.
    draft.with_name("undo").write_text(aside.name)
    for name in sorted(names, key=lambda name: name != "config.json"):
        if os.path.lexists(folder / name):
            with _moving(folder / name):
                (folder / name).replace(aside / name)
    draft.rename(draft.with_name("ready"))


@contextmanager
def _moving(path: Path) -> Iterator[None]:
    try:
        yield
    except PermissionError:
        raise FileInUseError(
            f"{path} is open in another program or protected, so the old files stay; close it, and try again"
        ) from None


def _move_in(source: Path, folder: Path) -> None:
    for file in sorted(source.iterdir(), key=lambda file: file.name == "config.json"):
        file.replace(folder / file.name)


def _settle(folder: Path) -> None:
    """End a switch, however far it came: each link gives way to the file that it leads to."""
    work = folder / _SWITCH
    if not work.exists():
        return
    for entry in list(folder.iterdir()):
        if entry.is_symlink() and entry.readlink().parts[:1] == (_SWITCH,):
            if entry.exists():
                entry.resolve().replace(entry)
            else:
                entry.unlink()
    ready, undo = work / "ready", work / "undo"
    if undo.exists() and not ready.exists() and (aside := undo.read_text()):
        _move_in(work / aside, folder)
    undo.unlink(missing_ok=True)
    if ready.exists():
        _move_in(ready, folder)
    shutil.rmtree(work, ignore_errors=True)  # Windows lets some open files be moved, but not deleted.


@contextmanager
def _locked(output: Path, lock: Path) -> Iterator[None]:
    """The system frees the lock if the process dies. Folders that were made for it, and stay empty, go again."""
    if re.match(r"[a-z][a-z0-9]+:/", output.as_posix()):
        raise ValueError(f"{output} is a URL, and only a job writes to one, as s3://BUCKET/FOLDER; give a path")
    made = [parent for parent in lock.parents if not parent.exists()]
    holder = FileLock(lock)
    try:
        with writing(output):
            lock.parent.mkdir(parents=True, exist_ok=True)
            holder.acquire(blocking=False)
    except Timeout:
        raise FileExistsError(f"another command is writing {output}; wait for it, or choose another output") from None
    try:
        yield
    finally:
        with suppress(OSError):  # Windows deletes it on release.
            lock.unlink()
        holder.release()
        with suppress(OSError):
            for parent in made:
                parent.rmdir()


def _refuse_input(output: Path, inputs: Iterable[str | Path]) -> None:
    if output.exists() and any(os.path.exists(each) and output.samefile(each) for each in inputs):  # noqa: PTH110
        raise ValueError(f"{output} is also an input of this command; choose another output")


def _same_content(first: Path, second: Path) -> bool:
    return second.is_file() and filecmp.cmp(first, second, shallow=False)


@contextmanager
def staged_file(path: Path) -> Iterator[Path]:
    """Yield a name to write to; it becomes `path` only if the block succeeds."""
    draft = path.with_name(f"{UNFINISHED}-{path.name}")
    try:
        with writing(path):
            yield draft
            move(draft, path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def writing(target: Path) -> Iterator[None]:
    """Python, safetensors and torch.save each have their own way to report a full disk."""
    try:
        yield
    except (OSError, SafetensorError, RuntimeError) as error:
        said = str(error).strip().partition("\n")[0]
        if isinstance(error, OSError) and error.errno not in _DISK_FAULTS:
            raise
        if isinstance(error, RuntimeError) and not any(words in said for words in _TORCH_DISK_FAULTS):
            raise
        cure = "check the disk's free space and permissions"
        if isinstance(error, PermissionError):
            cure = f"close any program that has it open, or {cure}"
        raise OSError(f"could not write {target} ({said}); {cure}") from error


def write_json(file: Path, content: dict[str, Any]) -> None:
    file.write_text(json.dumps(content, indent=2) + "\n")


def move(draft: Path, target: Path) -> None:
    """Flush a file or folder to the disk, then rename it."""
    _flush(draft)
    if target.is_dir():
        remove(target)
    draft.replace(target)


def _flush(path: Path) -> None:
    for file in path.rglob("*") if path.is_dir() else [path]:
        if file.is_file():
            with file.open("rb+") as handle:
                os.fsync(handle.fileno())


def remove(folder: Path) -> None:
    """Rename before deleting, so that no half-deleted folder keeps its name."""
    doomed = folder.with_name(f"{UNFINISHED}-removal")
    shutil.rmtree(doomed, ignore_errors=True)
    shutil.rmtree(folder.replace(doomed))
