"""Write files and folders so that a kill or a full disk never leaves half of one under its real name."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

STAGING = "_unfinished"


def require_vacant(path: Path, overwrite: bool) -> None:
    """Refuse an output folder that already holds something."""
    if path.exists() and not path.is_dir():
        raise FileExistsError(f"{path} is a file; give a folder as the output")
    if not overwrite and path.exists() and any(not entry.name.startswith(STAGING) for entry in path.iterdir()):
        raise FileExistsError(f"{path} is not empty; choose another output, or pass --overwrite")


def require_new_file(path: Path, overwrite: bool) -> None:
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; give a file as the output")
    if path.exists() and not overwrite:
        raise FileExistsError(f"{path} exists; choose another output, or pass --overwrite")


@contextmanager
def writing(target: Path) -> Iterator[None]:
    """safetensors and torch.save each have their own way to report a full disk."""
    try:
        yield
    except (OSError, SafetensorError, RuntimeError) as error:
        said = str(error).strip().partition("\n")[0]
        if isinstance(error, RuntimeError) and not any(s in said for s in ("write", "unexpected pos", "iostream")):
            raise
        raise OSError(f"could not write {target} ({said}); check the disk's free space and permissions") from error


@contextmanager
def staged_file(path: Path) -> Iterator[Path]:
    """Yield a name to write to; it becomes `path` only if the block succeeds."""
    draft = path.with_name(f"{STAGING}-{path.name}")
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield draft
            move(draft, path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def staged_model(folder: Path) -> Iterator[Path]:
    """Yield a folder to save a model in; its files then join `folder`, whose other files stay.

    config.json is removed first and arrives last, so the folder never opens as a mixture of two models.
    """
    draft = folder / STAGING
    shutil.rmtree(draft, ignore_errors=True)
    try:
        with writing(folder):
            draft.mkdir(parents=True)
            yield draft
            (folder / "config.json").unlink(missing_ok=True)
            for file in sorted(draft.iterdir(), key=lambda file: file.name == "config.json"):
                move(file, folder / file.name)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def move(draft: Path, target: Path) -> None:
    """Flush a file or folder to the disk, then rename it."""
    for file in draft.rglob("*") if draft.is_dir() else [draft]:
        if file.is_file():
            with file.open("rb+") as handle:
                os.fsync(handle.fileno())
    if target.is_dir():
        remove(target)
    draft.replace(target)


def remove(folder: Path) -> None:
    """Rename before deleting, so that no half-deleted folder keeps its name."""
    doomed = folder.with_name(f"{STAGING}-removal")
    shutil.rmtree(doomed, ignore_errors=True)
    shutil.rmtree(folder.replace(doomed))
