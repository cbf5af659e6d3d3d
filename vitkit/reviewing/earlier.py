"""Go on from the earlier reviews of a set: the pages beside the new one, and the manifest that it will replace.

A page's manifest takes the place of the last, so it must also list photos that were labelled from another folder.
They become `carried` rows, which are in none of the page's lists. What the manifest decided about such a photo is
`given`, and holds. What it decided about a photo that the page lists is `saved`, and the page offers it.
"""

import json
import logging
import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..data.examining import digest_of
from ..data.splits import LabelledData
from ..data.tables.reviews import DROPPED, UNCHECKED, UNLABELLED
from .keys import Row, add_keys, photo_id, without_copy_number

Content = dict[str, Any]  # what a page's scripts get
_TITLE, _HEAD_BYTES = b"<title>Review of ", 1024
_CONTENT = re.compile(r'id="content">(.*?)</script>')
_MALFORMED = OSError, ValueError, KeyError, TypeError
logger = logging.getLogger("vitkit")


def add_earlier_work(content: Content, page: Path, manifest: Path, data: LabelledData) -> None:
    pages = dict(_pages_of_set(page, content))
    if page in pages:
        _succeed(content, pages[page])
    dropped = Counter(photo_id(digest_of(file)) for file in data.dropped)
    _count_former_copies(content["rows"], pages.values(), dropped)

    is_read = manifest.is_file() and any(map(manifest.samefile, data.tables))
    saved = _saved_decisions(manifest, content) if manifest.is_file() and not is_read else {}
    offered = [row["file"] for each in pages.values() for row in each["rows"] if _was_offered(row)]
    for row in content["rows"]:
        if row["file"] in saved and not _is_newer(manifest.parent / row["file"], manifest):
            row["saved"] = saved[row["file"]]
    _carry(content, _unlisted([*saved, *offered], content, manifest.parent), saved, manifest.parent, dropped)


def _pages_of_set(new_page: Path, content: Content) -> Iterator[tuple[Path, Content]]:
    for page in sorted({new_page, *new_page.parent.glob("*.html")}):
        with suppress(*_MALFORMED), page.open("rb") as file:  # Anything else with such a name is no page of ours.
            if _TITLE in file.read(_HEAD_BYTES) and (found := _CONTENT.search(file.read().decode())):
                earlier = json.loads(found[1])
                files = {row["file"] for row in earlier["rows"]}
                if earlier["scope"] == content["scope"] or _is_same_set(content, files, earlier["classes"]):
                    yield page, earlier


def _is_same_set(content: Content, files: Collection[str], classes: Collection[str]) -> bool:
    """Another task on the same photos has other classes, and another set with the same classes has other photos."""
    labelled = [row["file"] for row in content["rows"] if row["labels"] is not None]
    shares_photos = not labelled or any(file in files for file in labelled if file)
    shared_classes = set(classes) & set(content["classes"])
    return shares_photos and 2 * len(shared_classes) >= min(len(classes), len(content["classes"]))


def _succeed(content: Content, replaced: Content) -> None:
    """The classes keep their order, and so their digit keys. A set with no labels yet stays the same set."""
    places = {name: place for place, name in enumerate(dict.fromkeys([*content["named"], *replaced["classes"]]))}
    content["classes"] = sorted(content["classes"], key=lambda name: places.get(name, len(places)))
    has_labels = any(row["labels"] is not None for row in content["rows"] + replaced["rows"])
    if not has_labels and set(replaced["classes"]) <= set(content["classes"]):
        content["scope"] = replaced["scope"]


def _count_former_copies(rows: list[Row], pages: Iterable[Content], dropped: Counter[str]) -> None:
    """An undated decision does not say that it dropped one of several copies. The earlier pages can tell."""
    present, most = Counter(map(without_copy_number, rows)), Counter[str]()
    for each in pages:
        most |= Counter(map(without_copy_number, each["rows"]))
        most |= {without_copy_number(row): row["formerCopies"] for row in each["rows"] if "formerCopies" in row}
    for row in rows:
        name = without_copy_number(row)
        if (former := max(most[name], present[name] + dropped[row["photo"]])) > present[name]:
            row["formerCopies"] = former


def _saved_decisions(manifest: Path, content: Content) -> dict[str, list[str] | None]:
    """By file: its labels, or None if it was dropped. Those come last, so that a copy which stayed is found first."""
    with suppress(*_MALFORMED):
        texts = filter(bytes.strip, manifest.read_bytes().splitlines())
        lines = {line["file"]: line for line in map(json.loads, texts) if line["review"] != UNLABELLED}
        classes = {name for line in lines.values() for name in line["label"] or ()}
        strangers = [lines[file] for file in _unlisted(lines, content, manifest.parent)]
        are_new = all(line["review"] != UNCHECKED and line.get("split", "train") == "train" for line in strangers)
        are_as_saved = all(isinstance(line["label"], list | None) for line in lines.values())
        if are_new and are_as_saved and _is_same_set(content, lines, classes):
            decided = [line for line in lines.values() if line["review"] != UNCHECKED]
            return {line["file"]: line["label"] for line in sorted(decided, key=lambda line: line["review"] == DROPPED)}
    logger.warning(f"{manifest} is of other data, which this page's manifest will lack; rename it, or add it to DATA")
    return {}


def _was_offered(row: Row) -> bool:
    return row["labels"] is None and ("picture" in row or "carried" in row)


def _is_newer(file: Path, manifest: Path) -> bool:
    """A camera gives new photos the names of old ones."""
    return file.is_file() and file.stat().st_mtime > manifest.stat().st_mtime


def _unlisted(files: Iterable[str], content: Content, start: Path) -> list[str]:
    """Those that the page lacks, and that are still there."""
    listed = {row["file"] for row in content["rows"]}.union(content["dropped"])
    unlisted = (file for file in dict.fromkeys(files) if file not in listed)
    return [file for file in unlisted if (start / file).is_file() and os.access(start / file, os.R_OK)]


def _carry(
    content: Content, files: list[str], saved: dict[str, list[str] | None], start: Path, dropped: Collection[str]
) -> None:
    """A photo that the page has under another name is not listed twice. If it is new there, it gets its label."""
    by_photo = {row["photo"]: row for row in content["rows"]}
    for file in files:
        row: Row = {"file": file, "labels": None, "split": "train", "carried": True}
        add_keys([row], [digest_of(str(start / file))])
        if row["photo"] in dropped:
            continue
        holder = by_photo.setdefault(row["photo"], row)
        if holder is row:
            content["rows"].append(row)
        if file in saved and holder["labels"] is None and "saved" not in holder:
            holder.setdefault("given", saved[file])
