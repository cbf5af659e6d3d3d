"""Feature vectors on disk, so that an image is encoded once.

Each vector is a file of its own, renamed into place and checked when read. So runs can share the cache with no lock.
"""

import logging
import os
import re
import stat
import uuid
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ..support.machine import cache_folder, cache_limit

_NAME = re.compile(r"[0-9a-f]{24}/([0-9a-f]{16}|[0-9a-f]{32})")  # an encoder's key, then an image's digest or a draft
_LARGEST_BYTES = 2**24
logger = logging.getLogger("vitkit")


def features_folder() -> Path:
    return cache_folder() / "features"


def stored_files() -> Iterator[tuple[Path, os.stat_result]]:
    return ((file, status) for file, status in _named_like_vectors() if _is_vector(file))


def clear() -> None:
    folders = set()
    for file, _ in stored_files():
        file.unlink(missing_ok=True)
        folders.add(file.parent)
    for folder in folders:
        with suppress(OSError):  # Something else is in it.
            folder.rmdir()


def trim() -> None:
    """Remove the vectors that have gone unused for longest, down to the limit. Only those are read."""
    room = cache_limit()
    if room == 0:
        return
    for file, status in sorted(_named_like_vectors(), key=lambda entry: -entry[1].st_mtime_ns):
        room -= status.st_size
        if room >= 0:
            continue
        if _is_vector(file):
            with suppress(OSError):
                file.unlink()
        else:
            room += status.st_size


def _named_like_vectors() -> Iterator[tuple[Path, os.stat_result]]:
    for file in features_folder().glob("*/*"):
        if _NAME.fullmatch(f"{file.parent.name}/{file.name}"):
            with suppress(OSError):  # Another run has just removed it.
                status = file.lstat()
                if stat.S_ISREG(status.st_mode) and status.st_size <= _LARGEST_BYTES:
                    yield file, status


def _is_vector(file: Path) -> bool:
    """By its checksum, since the cache may be a folder that the user also keeps things in, under any name."""
    try:
        content = file.read_bytes()
    except OSError:
        return False
    return len(content) > 4 and content[:4] == _checksum(content[4:])


@dataclass
class FeatureCache:
    """The vectors of one encoder, by the digest of each image."""

    key: str
    room: int = field(default_factory=cache_limit)  # what may still be written; more would only push out our own
    damaged: int = 0

    def _file(self, digest: int) -> Path:
        return features_folder() / self.key / f"{digest:016x}"

    def holds(self, digest: int) -> bool:
        return self.room > 0 and os.path.isfile(self._file(digest))  # noqa: PTH113  (never raises)

    def get(self, digest: int, layout: np.dtype) -> np.void | None:
        file = self._file(digest)
        try:
            content = file.read_bytes()
        except OSError:
            return None
        checksum, values = content[:4], content[4:]
        if len(values) != layout.itemsize or checksum != _checksum(values):
            if not self.damaged:
                logger.warning(f"the feature cache in {features_folder()} is damaged; encoding those images again")
            self.damaged += 1
            return None
        with suppress(OSError):
            os.utime(file)
        return np.frombuffer(values, layout).copy()[0]

    def put(self, digest: int, *parts: np.ndarray) -> None:
        values, file = b"".join(part.astype(np.float32, copy=False).tobytes() for part in parts), self._file(digest)
        if self.room <= len(values):
            return
        self.room -= len(values)
        draft = file.with_name(uuid.uuid4().hex)
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(_checksum(values) + values)
            draft.replace(file)
        except OSError as error:
            logger.warning(f"cannot write the feature cache ({error}); going on without it. `vitkit cache` says more")
            self.room = 1
            with suppress(OSError):
                draft.unlink()


def _checksum(values: bytes) -> bytes:
    return zlib.crc32(values).to_bytes(4)
