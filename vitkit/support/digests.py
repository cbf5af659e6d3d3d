"""The SHA-256 of a file. That of a large one is noted in the cache, so that weights are not read at every start."""

import hashlib
import os
import re
from pathlib import Path

from .notes import read_note, version_of, write_note

_FEWEST_BYTES = 2**24


def digest(file: Path) -> str:
    with file.open("rb") as handle:
        status = os.fstat(handle.fileno())
        subject, is_large = ["digest", version_of(status)], status.st_size >= _FEWEST_BYTES
        if is_large and re.fullmatch("[0-9a-f]{64}", noted := str(read_note(subject))):
            return noted
        found = hashlib.file_digest(handle, "sha256").hexdigest()
    if is_large:
        write_note(subject, found)
    return found
