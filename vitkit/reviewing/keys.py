"""The names under which a browser keeps decisions. They come from content, so they hold wherever the files are."""

import hashlib
from collections import Counter
from collections.abc import Iterable
from typing import Any

from ..data.splits import SPLITS

Row = dict[str, Any]  # a photo, as the page's scripts get it


def photo_id(digest: int) -> str:
    return _hash(digest)


def add_keys(rows: list[Row], digests: Iterable[int]) -> None:
    """Identical files share a `photo`. A `key` stands for the photo under its labels, and numbers such copies."""
    copies = Counter[str]()
    by_split = sorted(zip(rows, digests, strict=True), key=lambda pair: SPLITS.index(pair[0]["split"]))
    for row, digest in by_split:  # So `--split` does not change which copy is the first.
        labelled = _hash([digest, row["labels"] and sorted(row["labels"])])
        copies[labelled] += 1
        row |= {"photo": photo_id(digest), "key": f"{labelled}.{copies[labelled]}"}


def without_copy_number(row: Row) -> str:
    return str(row["key"]).partition(".")[0]


def scope_of(labelled: list[Row], unlabelled: list[Row], classes: list[str]) -> str:
    """Tells one set's decisions from another's. More photos to label do not make a labelled set another."""
    if labelled:
        return _hash(sorted(row["key"] for row in labelled))
    return _hash([sorted(classes), sorted(row["key"] for row in unlabelled)])


def _hash(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
