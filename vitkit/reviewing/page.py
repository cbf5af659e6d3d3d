"""One self-contained page on which to check and give labels, and save them as a manifest."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path

import numpy as np
from tqdm.auto import tqdm

from ..data.options import ReadOptions
from ..data.splits import LabelledData, Split
from ..heads.label_noise import DOUBTFUL
from ..pages.rendering import render, thumbnail
from ..support.machine import map_ahead
from .earlier import add_earlier_work
from .findings import Findings, confused_classes
from .keys import Row, add_keys, scope_of
from .labelling import NewPhotos, labelled_digests
from .paths import MANIFEST, Paths
from .ranking import MOST_RANKED

MOST_PICTURES = 20_000
_MOST_LARGE_PICTURES, _LARGE_SIDE, _SMALL_SIDE = 1500, 256, 96
logger = logging.getLogger("vitkit")


def write_page(
    draft: Path, data: LabelledData, findings: Findings, new: NewPhotos, paths: Paths, title: str, named: Sequence[str]
) -> bool:
    """`named` are the classes that the user listed. Returns whether the page can save a manifest."""
    group_column = ReadOptions(group_column=data.group_column).named_group if data.splits else None
    splits = findings.reviewed.splits | findings.set_aside
    labelled = [row for name, split in splits.items() for row in _rows(name, split, paths, group_column is not None)]
    unlabelled = list(_rows("train", new.images, paths, group_column is not None))
    add_keys(labelled, labelled_digests(findings))
    add_keys(unlabelled, np.asarray(new.images.digests).tolist() if unlabelled else [])
    for row, file in zip(labelled, chain(*(split.file_names() for split in splits.values())), strict=True):
        row["checked"] = file in data.checked
    if (
        group_column is None and findings.images.group_keys
    ):  # The corrected manifest has none of the original's columns.
        group_column = "group"
        for row, group in zip(labelled, np.asarray(findings.images.groups).tolist(), strict=False):
            row["group"] = f"g{group:x}"
    _add_findings(labelled, findings)
    _add_suggestions(unlabelled, new)

    def shown(indices: Iterable[int]) -> list[int]:
        return [index for index in indices if "picture" in labelled[index]]

    rows, to_check = labelled + unlabelled, shown(findings.to_check)
    content = {
        "rows": rows,
        "scope": scope_of(labelled, unlabelled, data.classes),
        "classes": data.classes,
        "named": list(named),
        "multiLabel": data.task.is_multi_label,
        "groupColumn": group_column,
        "manifest": MANIFEST,
        "isBesidePage": paths.is_beside_page,
        "dropped": list(map(paths.of, data.dropped)),
        "doubtful": DOUBTFUL,
        "toLabel": [len(labelled) + index for index in new.order[:MOST_RANKED]],
        "toCheck": to_check,
        "conflicts": list(map(shown, findings.conflicts)),
        "duplicates": list(map(shown, findings.near_duplicates)),
        "outliers": shown(findings.outliers),
        "labelled": shown(range(len(findings.images))),
    }
    add_earlier_work(content, paths.page, paths.manifest, data)
    not_files = sum(row["file"] is None for row in rows)
    confused = confused_classes(findings.labels, findings.suggested)
    values = {"title": title, "count": len(findings.images), "new": new, "paths": paths, "not_files": not_files}
    draft.write_text(render("reviewing/page.html.jinja", content, confused=confused, **values), "utf-8")
    if 0 < not_files < len(rows):
        logger.warning(f"{not_files} images are not files, so the manifest lacks them; give train their source too")
    return not_files < len(rows)


def _rows(name: str, split: Split, paths: Paths, with_groups: bool) -> Iterator[Row]:
    """A new photo is a group of its own."""
    for index, (file, labels) in enumerate(zip(split.file_names(), split.labels, strict=True)):
        row: Row = {"file": None if file is None else paths.of(file), "labels": labels, "split": name}
        if file is None:
            place, _, source = split.describe(index).partition(" of ")
            row["name"] = f"{place} of {Path(source).name}"
        if with_groups and split.groups is not None:
            row["group"] = f"g{split.groups[index]:x}"
        yield row


def _add_findings(rows: list[Row], findings: Findings) -> None:
    """The images that need a close look are the first to get a picture, and a larger one."""
    flagged = list(dict.fromkeys(chain(findings.to_check, findings.outliers, *findings.near_duplicates)))
    shown = list(dict.fromkeys(chain(flagged, range(len(findings.images)))))[:MOST_PICTURES]
    sides = dict.fromkeys(shown, _SMALL_SIDE) | dict.fromkeys(flagged[:_MOST_LARGE_PICTURES], _LARGE_SIDE)
    for index, picture in _pictures(findings.images, sides):
        suggested, chance = findings.suggested[index], findings.chance_wrong[index]
        rows[index] |= {"picture": picture, "suggested": suggested, "chanceWrong": chance}


def _add_suggestions(rows: list[Row], new: NewPhotos) -> None:
    for index, picture in _pictures(new.images, dict.fromkeys(new.order[:MOST_RANKED], _LARGE_SIDE)):
        rows[index]["picture"] = picture
        if new.basis:
            rows[index] |= {"suggested": new.suggested[index], "score": round(new.scores[index], 3)}
        if new.runners_up:
            rows[index]["runnerUp"] = new.runners_up[index]


def _pictures(images: Split, sides: dict[int, int]) -> Iterator[tuple[int, str]]:
    shown = sorted(sides)
    jobs = zip(images.select(shown), map(sides.__getitem__, shown), strict=True)
    pictures = map_ahead(lambda job: thumbnail(*job), jobs)
    return zip(shown, tqdm(pictures, "making thumbnails", len(shown), leave=False, delay=2), strict=True)
