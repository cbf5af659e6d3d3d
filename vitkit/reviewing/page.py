"""One self-contained page on which to correct the labels, and save them as a manifest."""

from importlib.resources import files
from itertools import chain
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from tqdm.auto import tqdm

from ..architecture import Task
from ..data.splits import Split
from ..pages.rendering import thumbnail
from ..support.machine import map_ahead
from ..support.text import printable
from .findings import Findings

MOST_PICTURES = 20_000
_MOST_LARGE_PICTURES, _LARGE_SIDE, _SMALL_SIDE = 1500, 256, 96


def write_page(path: Path, findings: Findings, source: str, group_column: str | None) -> None:
    splits = findings.reviewed.splits | findings.set_aside
    rows = [row for name, split in splits.items() for row in _rows(name, split, group_column is not None)]
    if group_column is None and findings.images.signs:  # The corrected manifest has none of the original's columns.
        group_column = "group"
        for row, group in zip(rows, np.asarray(findings.images.groups).tolist(), strict=False):
            row["group"] = f"g{group:x}"
    for index, picture in _pictures(findings).items():
        suggested, chance = findings.suggested[index], round(findings.chance_wrong[index], 3)
        rows[index] |= {"picture": picture, "suggested": suggested, "chanceWrong": chance}
    content = {
        "rows": rows,
        "classes": findings.reviewed.classes,
        "multiLabel": findings.reviewed.task is Task.MULTI_LABEL,
        "groupColumn": group_column,
        "suspects": findings.suspects,
        "duplicates": findings.near_duplicates,
        "outliers": list(findings.outliers),
    }
    templates = jinja2.Environment(loader=jinja2.PackageLoader("vitkit.reviewing", "."), autoescape=True)
    templates.filters.update(text=printable)
    page = templates.get_template("page.html.jinja").render(
        source=source,
        found=findings.record(),
        can_save=all(row["file"] for row in rows),
        content=content,
        script=files("vitkit.reviewing").joinpath("page.js").read_text("utf-8"),
    )
    path.write_text(page, "utf-8")


def _rows(name: str, split: Split, with_groups: bool) -> list[dict[str, Any]]:
    """Paths are absolute, since the browser decides where the manifest lands."""
    on_disk, rows = set(split.files()), []
    for index, labels in enumerate(split.labels):
        place = split.describe(index)
        file = str(Path(place).absolute()) if place in on_disk else None
        group = f"g{split.groups[index]:x}" if with_groups and split.groups is not None else None
        rows.append({"name": printable(place), "file": file, "labels": labels, "split": name, "group": group})
    return rows


def _pictures(findings: Findings) -> dict[int, str]:
    """Those that need a close look come first, and are larger."""
    flagged = list(dict.fromkeys(chain(findings.outliers, findings.suspects, *findings.near_duplicates)))
    shown = sorted(list(dict.fromkeys(chain(flagged, range(len(findings.images)))))[:MOST_PICTURES])
    large = set(flagged[:_MOST_LARGE_PICTURES])
    sides = (_LARGE_SIDE if index in large else _SMALL_SIDE for index in shown)
    pictures = map_ahead(lambda job: thumbnail(*job), zip(findings.images.select(shown), sides, strict=True))
    return dict(zip(shown, tqdm(pictures, "making thumbnails", len(shown), leave=False, delay=2), strict=True))
