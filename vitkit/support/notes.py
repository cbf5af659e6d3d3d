"""Small facts that took long to find, kept in the cache. Without a cache, finding them only takes longer."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from .machine import cache_folder, cache_limit

_MOST_NOTES = 200
_SUFFIX = ".vitkit-note"  # The cache may be a folder that the user also keeps things in.


def read_note(subject: Any) -> Any:
    """None if there is none. The subject and the note are whatever JSON holds."""
    if cache_limit():
        with suppress(OSError, ValueError):
            return json.loads(_file_for(subject).read_bytes())
    return None


def write_note(subject: Any, note: Any) -> None:
    if cache_limit():
        with suppress(OSError):
            _folder().mkdir(parents=True, exist_ok=True)
            _file_for(subject).write_text(json.dumps(note))
        keep_latest_notes(_MOST_NOTES)


def keep_latest_notes(count: int) -> None:
    with suppress(OSError):
        for old in sorted(_folder().glob(f"*{_SUFFIX}"), key=os.path.getmtime, reverse=True)[count:]:
            old.unlink()


def version_of(status: os.stat_result) -> list[int]:
    """Of a file, as a subject. Any write gives it another ctime, even one that sets its size and date back."""
    return [status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _folder() -> Path:
    return cache_folder() / "notes"


def _file_for(subject: Any) -> Path:
    return _folder() / f"{hashlib.sha256(json.dumps(subject).encode()).hexdigest()[:32]}{_SUFFIX}"
