"""What has been worked out for each image, kept on disk by the image's digest.

A shard is a zip file of a few dozen records, which gives it checksums and an index. The index is written last, and a
shard is never changed, so runs can share the store with no lock.
"""

import hashlib
import json
import logging
import os
import uuid
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile, ZipInfo

from .machine import CACHE_LIMIT_VARIABLE, cache_folder, cache_limit

RECORDS_A_SHARD = 64
_SUFFIX = ".vitkit-shard"  # The cache may be a folder that the user also keeps things in.
_INDEX_BYTES = 130  # of a record, at most
_DAMAGE = OSError, BadZipFile, EOFError, NotImplementedError, RuntimeError, ValueError, KeyError

logger = logging.getLogger("vitkit")


class Store:
    """One kind of record. `identity` is all that decides a record's bytes, besides the image."""

    def __init__(self, kind: str, identity: Any, warns: bool = True, writes: bool = True) -> None:
        """A run has several stores in one folder, and it is enough that one of them `warns`."""
        self._warn = logger.warning if warns else logger.debug
        key = hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:24]
        self._folder = store_folder() / f"{kind}-{key}"
        self._room = cache_limit()  # To write more than this would only push out the run's own records.
        self._may_write, self._was_damaged = writes and self._room > 0, False
        shards = shards_in(self._folder) if self._room else {}
        self._shard_of = {digest: shard for shard in shards for digest in _digests_in(shard)}

    def __contains__(self, digest: int) -> bool:
        return digest in self._shard_of

    def read(self, digests: Iterable[int]) -> dict[int, bytes]:
        """Those that are there, and whole."""
        wanted, records = defaultdict(list), dict[int, bytes]()
        for digest in filter(self.__contains__, digests):
            wanted[self._shard_of[digest]].append(digest)
        for shard, inside in wanted.items():
            try:
                with ZipFile(shard) as archive:
                    records |= {digest: archive.read(f"{digest:016x}") for digest in inside}
            except FileNotFoundError:  # Another run has just removed it.
                continue
            except _DAMAGE:
                self._discard(shard)
            with suppress(OSError):
                os.utime(shard)
        self._room -= sum(len(record) + _INDEX_BYTES for record in records.values())
        return records

    def write(self, records: Mapping[int, bytes]) -> None:
        """As one shard, as far as there is room."""
        if not (self._may_write and records):
            return
        fitting = {}
        for digest, record in records.items():
            self._room -= len(record) + _INDEX_BYTES
            if self._room >= 0:
                fitting[digest] = record
        if fitting:
            self._write_shard(fitting)
        if self._room < 0 and self._may_write:
            self._may_write = False
            self._warn(
                f"these images do not all fit in the cache of {cache_limit() / 2**30:.3g} GiB, so the next run will "
                f"encode the rest again; to keep them, raise {CACHE_LIMIT_VARIABLE}"
            )

    def _write_shard(self, records: Mapping[int, bytes]) -> None:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with ZipFile(self._folder / f"{uuid.uuid4().hex}{_SUFFIX}", "w") as archive:
                for digest, record in records.items():
                    archive.writestr(ZipInfo(f"{digest:016x}"), record)
        except OSError as error:
            self._warn(f"cannot write the feature cache ({error}); going on without it. `vitkit cache` says more")
            self._may_write = False

    def _discard(self, shard: Path) -> None:
        if not self._was_damaged:
            self._warn(f"the feature cache in {store_folder()} is damaged; encoding those images again")
        self._was_damaged = True
        with suppress(OSError):
            shard.unlink()


def store_folder() -> Path:
    return cache_folder() / "features"


def shards_in(folder: Path) -> dict[Path, os.stat_result]:
    shards = {}
    for shard in folder.rglob(f"*{_SUFFIX}"):
        with suppress(OSError):  # Another run has just removed it.
            shards[shard] = shard.stat()
    return shards


def count_records(kind: str) -> int:
    return sum(len(_digests_in(shard)) for shard in store_folder().glob(f"{kind}-*/*{_SUFFIX}"))


def trim_store() -> None:
    """Remove the shards that have gone unused for longest, down to the limit. At 0 the folder is left alone."""
    if room := cache_limit():
        _keep_only(room)


def clear_store() -> None:
    _keep_only(-1)


def _keep_only(room: int) -> None:
    for shard, status in sorted(shards_in(store_folder()).items(), key=lambda each: -each[1].st_mtime_ns):
        room -= status.st_size
        if room < 0:
            with suppress(OSError):
                shard.unlink()
                shard.parent.rmdir()  # if nothing else is in it


def _digests_in(shard: Path) -> list[int]:
    with suppress(*_DAMAGE), ZipFile(shard) as archive:
        return [int(name, 16) for name in archive.namelist()]
    return []
