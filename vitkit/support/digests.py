"""The SHA-256 of a file. That of a large one is noted in the cache, so that weights are not read at every start."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from .machine import cache_folder, cache_limit

_FEWEST_BYTES, _MOST_NOTES, _HEX_DIGITS = 2**24, 200, 64
_SUFFIX = ".vitkit-digest"  # The cache may be a folder that the user also keeps things in.


def digest(file: Path) -> str:
    with file.open("rb") as handle:
        status = os.fstat(handle.fileno())
        note = _note_for(status) if status.st_size >= _FEWEST_BYTES and cache_limit() else None
        with suppress(OSError, ValueError):
            if note and len(noted := note.read_text()) == _HEX_DIGITS:
                return noted
        found = hashlib.file_digest(handle, "sha256").hexdigest()
    if note:
        with suppress(OSError):  # Without a cache it only takes longer.
            _keep(note, found)
    return found


def _note_for(status: os.stat_result) -> Path:
    """Any write gives a file another ctime, even one that sets its size and date back."""
    marks = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return cache_folder() / "digests" / f"{'-'.join(map(str, marks))}{_SUFFIX}"


def _keep(note: Path, found: str) -> None:
    note.parent.mkdir(parents=True, exist_ok=True)
    note.write_text(found)
    for old in sorted(note.parent.glob(f"*{_SUFFIX}"), key=os.path.getmtime)[:-_MOST_NOTES]:
        old.unlink()
