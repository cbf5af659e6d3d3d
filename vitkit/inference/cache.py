"""Feature vectors on disk, so that an image is encoded once.

Each vector is a file of its own, renamed into place and checked when read. So runs can share the cache with no lock.
"""

import logging
import os
import shutil
import uuid
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ..machine import cache_folder

LIMIT_VARIABLE, _DEFAULT_GIB = "VITKIT_CACHE_GIB", 2.0
logger = logging.getLogger("vitkit")


def features_folder() -> Path:
    return cache_folder() / "features"


def size_limit() -> int:
    stated = os.environ.get(LIMIT_VARIABLE, _DEFAULT_GIB)
    try:
        return max(0, int(float(stated) * 2**30))
    except (ValueError, OverflowError):
        raise ValueError(f"{LIMIT_VARIABLE} is {stated!r}; set it to a number of GiB, or 0 for no cache") from None


def stored_files() -> Iterator[tuple[Path, os.stat_result]]:
    for file in features_folder().glob("*/*"):
        with suppress(FileNotFoundError):  # Another run has just removed it.
            yield file, file.stat()


def clear() -> None:
    shutil.rmtree(features_folder(), ignore_errors=True)


def trim() -> None:
    """Remove the vectors that have gone unused for longest, down to the limit."""
    room = size_limit()
    for file, status in sorted(stored_files(), key=lambda entry: -entry[1].st_mtime_ns):
        room -= status.st_size
        if room < 0:
            with suppress(OSError):
                file.unlink()


@dataclass
class FeatureCache:
    """The vectors of one encoder, by the digest of each image."""

    key: str
    room: int = field(default_factory=size_limit)  # what may still be written; more would only push out our own
    damaged: int = 0

    def _file(self, digest: int) -> Path:
        return features_folder() / self.key / f"{digest:016x}"

    def holds(self, digest: int) -> bool:
        return self.room > 0 and os.path.isfile(self._file(digest))  # noqa: PTH113  (never raises)

    def get(self, digest: int, width: int) -> np.ndarray | None:
        file = self._file(digest)
        try:
            content = file.read_bytes()
        except OSError:
            return None
        checksum, values = content[:4], content[4:]
        if len(values) != 4 * width or checksum != _checksum(values):
            if not self.damaged:
                logger.warning(f"the feature cache in {features_folder()} is damaged; encoding those images again")
            self.damaged += 1
            return None
        with suppress(OSError):
            os.utime(file)
        return np.frombuffer(values, np.float32).copy()

    def put(self, digest: int, vector: np.ndarray) -> None:
        values, file = vector.astype(np.float32).tobytes(), self._file(digest)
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
