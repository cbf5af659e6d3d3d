"""Unpack a zip or tar archive into the cache, once."""

import hashlib
import logging
import lzma
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import IO, NamedTuple

from filelock import FileLock

from ..machine import cache_folder

ARCHIVE_SUFFIXES = ".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz"
MOST_BYTES, MOST_FILES = 20 * 2**30, 1_000_000
_ALWAYS_ALLOWED_BYTES, _MOST_GROWTH = 2**28, 100  # Pictures hardly compress.
_FAULTS = (
    zipfile.BadZipFile,
    tarfile.TarError,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    RuntimeError,
    UnicodeError,
    OSError,
)
logger = logging.getLogger("vitkit")


class _Member(NamedTuple):
    name: str
    size: int
    content: IO[bytes] | None  # None for a link or a device


def archives_folder() -> Path:
    return cache_folder() / "archives"


def unpacked(archive: Path) -> Path:
    """The folder with the archive's content. It replaces that of an earlier file at the same path."""
    home = archives_folder() / hashlib.sha256(bytes(archive.resolve())).hexdigest()[:16]
    status = archive.stat()
    folder, draft = home / f"{status.st_size}-{status.st_mtime_ns}", home / "draft"
    home.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(home.with_suffix(".lock")):
        if not folder.is_dir():
            logger.info(f"unpacking {archive} into {home}")
            shutil.rmtree(home, ignore_errors=True)
            try:
                _unpack(archive, draft)
                draft.rename(folder)
            except _FAULTS as error:
                raise ValueError(
                    f"cannot unpack {archive} ({error}); download it again, or unpack it yourself"
                ) from None
            finally:
                shutil.rmtree(draft, ignore_errors=True)
    return folder


def _unpack(archive: Path, folder: Path) -> None:
    """Only plain files are written, so no link can lead a later member out of the folder."""
    folder.mkdir(parents=True)
    _check(archive, shutil.disk_usage(folder).free)
    for member in _members(archive):
        assert member.content is not None
        file = folder.joinpath(*PureWindowsPath(member.name).parts)
        file.parent.mkdir(parents=True, exist_ok=True)
        with member.content, file.open("xb") as target:
            shutil.copyfileobj(member.content, target)


def _check(archive: Path, free: int) -> None:
    """Before anything is written. Neither library reads more of a member than its stated size."""
    limit, total = min(MOST_BYTES, max(_ALWAYS_ALLOWED_BYTES, _MOST_GROWTH * archive.stat().st_size)), 0
    for count, member in enumerate(_members(archive), 1):
        total += member.size
        path = PureWindowsPath(member.name)  # It knows both slashes, and drives.
        if path.anchor or ".." in path.parts:
            fault = f"holds {member.name!r}, which would land outside its folder"
        elif member.content is None:
            fault = f"holds {member.name!r}, which is a link or a device"
        elif total > limit:
            fault = f"unpacks to more than its limit of {limit / 2**20:,.0f} MiB"
        elif count > MOST_FILES:
            fault = f"holds more than the limit of {MOST_FILES:,} files"
        elif total > free:
            fault = f"needs more room than {cache_folder()} has"
        else:
            continue
        raise ValueError(f"{archive} {fault}; if you trust it, unpack it yourself and give the folder")


def _members(archive: Path) -> Iterator[_Member]:
    if archive.suffix.lower() == ".zip":
        with zipfile.ZipFile(archive, metadata_encoding="utf-8") as zipped:  # macOS writes that, and does not say so.
            for info in zipped.infolist():
                if not info.filename.endswith(("/", "\\")):
                    is_link = stat.S_ISLNK(info.external_attr >> 16)
                    yield _Member(info.filename, info.file_size, None if is_link else zipped.open(info))
    else:
        with tarfile.open(archive) as tar:
            for entry in tar:
                if not entry.isdir():
                    yield _Member(entry.name, entry.size, tar.extractfile(entry) if entry.isfile() else None)
