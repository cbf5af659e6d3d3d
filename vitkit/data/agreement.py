"""Several sources may speak of one photo, as two people's reviews do. Their labels are opinions, and never add up."""

import logging
import os
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from os.path import realpath
from pathlib import Path

from ..support.digests import digest
from ..support.text import first_few
from .splits import LabelledData, Split

logger = logging.getLogger("vitkit")
_Identity = Callable[[str], str]


def reconcile(data: LabelledData) -> None:
    """A drop beats any label, and a checked label an unchecked one. What is then still in dispute is left out."""
    if len(data.sources) < 2:
        return
    are_reviews = bool(data.checked or data.dropped)
    identity = cache(_content) if are_reviews else cache(realpath)  # Each reviewer may have copies of the photos.
    dropped = _dropped(data, identity)
    disputed: list[str] = []
    for name, split in data.splits.items():
        files = split.file_names()
        out = {index for index, file in enumerate(files) if file in dropped}
        for rows in _rows_by_photo(data, split, out, identity):
            checked = [source for source in rows if any(files[i] in data.sources[source].checked for i in rows[source])]
            heard = checked or list(rows)
            opinions = {frozenset(frozenset(split.labels[i] or ()) for i in rows[source]) for source in heard}
            if len(opinions) > 1:
                disputed.append(split.describe(rows[heard[0]][0]))
            out.update(i for source in rows if source != heard[0] or len(opinions) > 1 for i in rows[source])
        data.splits[name] = split.select(set(range(len(split))) - out)
    data.ignored |= dict.fromkeys(dropped, "dropped in a review") | dict.fromkeys(disputed, "its labels disagree")
    if disputed:
        logger.warning(
            f"the sources give {len(disputed)} images different labels, so those are left out: "
            f"{first_few(disputed, 3)}; give each one label, or all that apply in one row"
        )


def _content(file: str) -> str:
    return digest(Path(file)) if os.access(file, os.R_OK) else file


def _dropped(data: LabelledData, identity: _Identity) -> set[str]:
    """Whoever drops one of two copies, and keeps the other, has not dropped the photo."""
    places, photos = set(map(realpath, data.dropped)), set[str]()
    for source in filter(lambda source: source.dropped, data.sources):
        kept = {identity(file) for split in source.splits.values() for file in split.file_names() if file}
        photos |= set(map(identity, source.dropped)) - kept
    files = (file for split in data.splits.values() for file in split.file_names() if file and places)
    return {file for file in files if identity(file) in photos or realpath(file) in places}


def _rows_by_photo(data: LabelledData, split: Split, out: set[int], identity: _Identity) -> list[dict[int, list[int]]]:
    """For each file that has a label, its rows by the number of their source."""
    splits = ((number, its) for number, source in enumerate(data.sources) for its in source.splits.values())
    source_of = {id(part): number for number, its in splits for part in its.parts}
    rows: dict[str, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, (file, (part, _)) in enumerate(zip(split.file_names(), split.places.tolist(), strict=True)):
        if file and index not in out and split.labels[index] is not None:
            rows[identity(file)][source_of[id(split.parts[part])]].append(index)
    return list(rows.values())
