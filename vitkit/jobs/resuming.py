"""What an earlier run leaves to do. An input that has its answer must stay as it was; any other may change or go."""

import json
import logging
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..repository import ADAPTER_CONFIG, SHIPPED, find_file
from ..support.buckets import AnyPath
from ..support.digests import digest
from ..support.ownership import CARD, JOB_RECORD, RECEIPT, RUN_FILE, SEARCH_RECORD, model_files
from ..support.text import valid_unicode
from .folder import FORMAT_VERSION, LISTING
from .listing import Key, Line, Lines, Listing, key_of, read_lines, size_of, vacancy
from .parts import Tally, failed_keys, part_files, take_out
from .ranges import Range, overlaps, total, without

_NO_PART_IN_ANSWERS = CARD, RECEIPT, RUN_FILE, SEARCH_RECORD, *SHIPPED
_START_AGAIN = "or start again with --overwrite in place of --resume"
logger = logging.getLogger("vitkit")


@dataclass(frozen=True)
class EarlierRun:
    folder: AnyPath
    answered: list[Range] = field(default_factory=list)
    had_integer_ids: bool = False
    failed: Collection[Key] = ()
    failed_positions: list[int] = field(default_factory=list)

    @classmethod
    def of(cls, folder: AnyPath, record: dict[str, Any]) -> "EarlierRun":
        """It must be the job that `record` describes."""
        done = Tally(part_files(folder)).ranges
        if not done:
            return cls(folder)
        failed = failed_keys(folder)
        try:
            earlier = json.loads((folder / JOB_RECORD).read_bytes())
            fault = _other_job(earlier, record)
            positions = [] if fault else list(_positions(folder / LISTING, failed, done[-1][1]))
            run = cls(folder, without(done, positions), earlier["integer_ids"], failed, positions)
        except (ValueError, KeyError, TypeError, FileNotFoundError):
            raise ValueError(f"the record of the job in {folder} is damaged; restore it, {_START_AGAIN}") from None
        if fault:
            raise run.refusal(fault)
        return run

    def refusal(self, fault: str) -> ValueError:
        return ValueError(f"the job in {self.folder} was begun with {fault}; go back to that, {_START_AGAIN}")

    def arranged(self, lines: Lines) -> Lines:
        """The lines of this run, with each input that has its answer at its old position."""
        position, new = 0, next(lines, None)
        for start, old in self._answered_lines():
            while new and new["name"] != old["name"] and position + size_of(new) <= start:
                yield new
                position, new = position + size_of(new), next(lines, None)
            if new is None:
                raise self.refusal(f"other data: {old['name']} is gone")
            if change := _change(old, new):
                raise self.refusal(f"other data: {change}")
            if position < start:
                yield vacancy(start - position)
            yield new
            position, new = start + size_of(old), next(lines, None)
        if new:
            yield new
            yield from lines

    def compare(self, listing: Listing) -> None:
        if not self.answered:
            return
        if self.had_integer_ids != listing.has_integer_ids:
            raise self.refusal("other data: its ids were of another type")
        before = sum(size_of(line) for _, line in read_lines(self.folder / LISTING) if line["name"] is not None)
        if (gone := before - listing.count + total(listing.vacant)) > 0:
            logger.warning(f"{gone:,} inputs that had no answer are gone; if they come back, resume again")

    def forget_errors(self) -> None:
        """Their positions are then gaps, like any others."""
        for part in part_files(self.folder) if self.failed else ():
            take_out(part, self.failed, self.failed_positions)

    def _answered_lines(self) -> Iterator[tuple[int, Line]]:
        for start, line in read_lines(self.folder / LISTING) if self.answered else ():
            if start >= self.answered[-1][1]:
                return
            if overlaps(self.answered, start, start + size_of(line)):
                yield start, line


def model_identity(model: str) -> dict[str, str]:
    """The digests of a folder's files, wherever it lies; or the commit of a model on the Hub."""
    if Path(model).is_dir():
        files = {*model_files(model), *Path(model).glob("*.safetensors")}
        return {file.name: digest(file) for file in sorted(files) if file.name not in _NO_PART_IN_ANSWERS}
    config = find_file(model, "config.json") or find_file(model, ADAPTER_CONFIG)
    return {"repository": model, "commit": config.parent.name if config else ""}


def _positions(listing: AnyPath, keys: Collection[Key], end: int) -> Iterator[int]:
    """Of the inputs with these keys, in order. The listing must reach `end`."""
    rows_of = defaultdict(list)
    for source, row in keys:
        rows_of[source].append(row)
    for start, line in read_lines(listing):
        if "first_row" in line:  # a shard
            rows = sorted(row - line["first_row"] for row in rows_of[valid_unicode(line["name"])])
            yield from (start + row for row in rows if 0 <= row < size_of(line))
        elif line["name"] is not None and key_of(line) in keys:
            yield start
        if start + size_of(line) >= end:
            return
    raise ValueError(f"{listing} is cut short")


def _change(old: Line, new: Line) -> str | None:
    if old["name"] != new["name"]:
        return f"{new['name']} now comes where {old['name']} did"
    if old["stamp"] not in (None, new["stamp"]):  # None if the drive was away while it was listed.
        return f"{old['name']} has been modified"
    if any(old[key] != new.get(key) for key in old.keys() - {"path", "held", "error", "stamp"}):
        return f"{old['name']} has another id, row or column"
    return None


def _other_job(earlier: dict[str, Any], record: dict[str, Any]) -> str | None:
    if earlier["format_version"] != FORMAT_VERSION:
        return "another release of vitkit"
    for name, value in earlier["settings"].items():
        if record["settings"].get(name) != value:
            return f"{name} {value}, not {record['settings'].get(name)}"
    if differing := {name for name, _ in earlier["model"].items() ^ record["model"].items()}:
        return f"another model, or {earlier['model_name']} has changed ({', '.join(sorted(differing))})"
    return None
