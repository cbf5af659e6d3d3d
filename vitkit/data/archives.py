"""Unpack a zip or tar archive into the cache, once."""

import atexit
import codecs
import hashlib
import logging
import lzma
import re
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO

from filelock import FileLock

from ..support.digests import digest
from ..support.machine import cache_folder, cache_limit

_ZIP_SUFFIXES = ".zip", ".tm"  # The second is a project of Teachable Machine.
ARCHIVE_SUFFIXES = *_ZIP_SUFFIXES, ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz"
_MOST_BYTES, _MOST_FILES = 20 * 2**30, 1_000_000
_ALWAYS_ALLOWED_BYTES, _MOST_GROWTH = 2**28, 100  # Pictures hardly compress.
_MOST_PADDING = 2**24
_MARK, _LOCK, _DRAFT = ".vitkit-archive", ".lock", ".draft"
_CONTENT = re.compile(rf"[0-9a-f]{{16}}-[\w-]+|{re.escape(_DRAFT)}")
_STATES_UTF8 = 0x800  # among a zip member's flags
_ENCODING_CURE = (
    "pass --encoding with cp850 (Western), cp852 (Central European), cp866 (Cyrillic), cp932 (Japanese), "
    "gbk (Chinese) or whichever it is"
)
_FAULTS = (
    zipfile.BadZipFile,
    tarfile.TarError,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    RuntimeError,
    OSError,
)
logger = logging.getLogger("vitkit")


_Member = tuple[tarfile.TarInfo, IO[bytes] | None]  # of a zip too, so that one filter judges both


def archives_folder() -> Path:
    return cache_folder() / "archives"


def unpacked(archive: Path, encoding: str | None = None) -> Path:
    """The folder with the archive's content. It replaces that of an earlier file at the same path.

    `encoding` is that of the names inside, where the archive does not state it. By default it is UTF-8.
    """
    if not hasattr(tarfile, "data_filter"):
        raise ImportError(f"unpacking {archive} needs Python 3.11.4 or newer; unpack it yourself, and give the folder")
    root = archives_folder() if cache_limit() else Path(_temporary_folder().name)
    home = root / f"vitkit-{hashlib.sha256(bytes(archive.resolve())).hexdigest()[:16]}"
    try:
        encoding = _encoding(archive, encoding)
        folder = home / f"{digest(archive)[:16]}-{encoding}"
        home.mkdir(parents=True, exist_ok=True)
        (home / _MARK).touch()
        with FileLock(home / _LOCK):
            if not folder.is_dir():
                logger.info(f"unpacking {archive} into {home}")
                _empty(home)
                _unpack_whole(archive, encoding, folder)
    except UnicodeError:
        raise ValueError(f"{archive} has names that are not in {encoding}; {_ENCODING_CURE}") from None
    except _FAULTS as error:
        raise ValueError(f"cannot unpack {archive} ({error}); download it again, or unpack it yourself") from None
    return folder


def stored_bytes() -> int:
    files = (file for home in _homes() for folder in _contents(home) for file in folder.rglob("*"))
    return sum(file.stat().st_size for file in files if file.is_file())


def clear() -> None:
    for home in _homes():
        with FileLock(home / _LOCK):
            _empty(home)
        with suppress(OSError):  # Something else is in it.
            (home / _LOCK).unlink(missing_ok=True)
            (home / _MARK).unlink()
            home.rmdir()


def _homes() -> list[Path]:
    """One for each archive. The cache may be a folder that the user also keeps things in."""
    return [mark.parent for mark in archives_folder().glob(f"vitkit-*/{_MARK}")]


def _contents(home: Path) -> list[Path]:
    return [folder for folder in home.iterdir() if _CONTENT.fullmatch(folder.name) and folder.is_dir()]


def _empty(home: Path) -> None:
    """Rename before deleting, so that no half-deleted folder is taken for the archive."""
    shutil.rmtree(home / _DRAFT, ignore_errors=True)
    for folder in _contents(home):
        shutil.rmtree(folder.rename(home / _DRAFT))


@cache
def _temporary_folder() -> TemporaryDirectory[str]:
    """It goes when the process ends."""
    folder = TemporaryDirectory(prefix="vitkit-archives-")
    atexit.register(folder.cleanup)
    return folder


def _is_zip(archive: Path) -> bool:
    return archive.suffix.lower() in _ZIP_SUFFIXES


def _encoding(archive: Path, given: str | None) -> str:
    """It is part of the folder's name, by which a job knows its inputs, so it counts only if some name needs it."""
    if given and _is_zip(archive):
        with zipfile.ZipFile(archive) as zipped:
            if all(info.filename.isascii() or info.flag_bits & _STATES_UTF8 for info in zipped.infolist()):
                return "utf-8"
    try:
        return codecs.lookup(given or "utf-8").name
    except LookupError:
        raise ValueError(f"there is no encoding {given!r}; {_ENCODING_CURE}") from None


def _unpack_whole(archive: Path, encoding: str, folder: Path) -> None:
    draft = folder.with_name(_DRAFT)
    try:
        _unpack(archive, encoding, draft)
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _unpack(archive: Path, encoding: str, folder: Path) -> None:
    """Only plain files are written, so no link can lead a later member out of the folder."""
    folder.mkdir(parents=True)
    _check(archive, encoding, shutil.disk_usage(folder).free)
    for entry, content in _members(archive, encoding):
        assert content is not None
        file = folder / tarfile.data_filter(entry, str(folder)).name
        file.parent.mkdir(parents=True, exist_ok=True)
        with content, file.open("xb") as target:
            shutil.copyfileobj(content, target)


def _check(archive: Path, encoding: str, free: int) -> None:
    """Before anything is written. Neither library reads more of a member than its stated size."""
    limit, total = min(_MOST_BYTES, max(_ALWAYS_ALLOWED_BYTES, _MOST_GROWTH * archive.stat().st_size)), 0
    for count, (entry, _) in enumerate(_members(archive, encoding), 1):
        total += entry.size
        if not entry.isfile():
            fault = f"holds {entry.name!r}, which is a link or a device"
        elif total > limit:
            fault = f"unpacks to more than its limit of {limit / 2**20:,.0f} MiB"
        elif count > _MOST_FILES:
            fault = f"holds more than the limit of {_MOST_FILES:,} files"
        elif total > free:
            fault = f"needs more room than {cache_folder()} has"
        else:
            continue
        raise ValueError(f"{archive} {fault}; if you trust it, unpack it yourself and give the folder")


def _members(archive: Path, encoding: str) -> Iterator[_Member]:
    return _zip_members(archive, encoding) if _is_zip(archive) else _tar_members(archive, encoding)


def _zip_members(archive: Path, encoding: str) -> Iterator[_Member]:
    with zipfile.ZipFile(archive, metadata_encoding=encoding) as zipped:
        for info in zipped.infolist():
            entry = tarfile.TarInfo(info.filename.replace("\\", "/"))
            entry.size = info.file_size
            entry.type = tarfile.SYMTYPE if stat.S_ISLNK(info.external_attr >> 16) else tarfile.REGTYPE
            if not entry.name.endswith("/"):
                yield entry, zipped.open(info)


def _tar_members(archive: Path, encoding: str) -> Iterator[_Member]:
    with tarfile.open(archive, encoding=encoding, errors="surrogateescape") as tar:
        while entry := tar.next():
            tar.members.clear()  # type: ignore[attr-defined]  # It would keep every header.
            if not entry.isdir():
                entry.name.encode()  # It must have decoded. Other fields, such as macOS's attributes, need not.
                entry.name = entry.name.replace("\\", "/")
                yield entry, tar.extractfile(entry) if entry.isfile() else None
        _require_proper_end(tar)


def _require_proper_end(tar: tarfile.TarFile) -> None:
    """tarfile takes a damaged or missing header for the end. A true end is blocks of zeros, and nothing after them."""
    assert tar.fileobj is not None
    tar.fileobj.seek(tar.offset)
    rest = tar.fileobj.read(_MOST_PADDING)
    if rest.strip(b"\0") or not tarfile.BLOCKSIZE <= len(rest) < _MOST_PADDING:
        raise tarfile.ReadError(f"it is damaged or cut short after {tar.offset:,} bytes")
