"""The manifest that the review page saves. Its column `review` says what a person made of each image."""

import logging
import os
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ..archives import ARCHIVE_SUFFIXES, unpacked
from ..options import ReadOptions
from ..splits import LabelledData
from .addresses import FileFinder, finder_for
from .columns import Cells, is_blank
from .grids import Table

REVIEW, FILE = "review", "file"
CHECKED, UNCHECKED, DROPPED = "checked", "unchecked", "dropped"
_ADDRESSES_TO_TRY = 100
logger = logging.getLogger("vitkit")


class ReviewedTable(NamedTuple):
    table: Table  # without the dropped images
    where: Callable[[int], str]
    finder: FileFinder
    are_checked: list[bool]


def is_reviewed(cells: Cells, options: ReadOptions) -> bool:
    """Someone else's column of that name is left alone. A row that was added by hand may have nothing in it."""
    verdicts = {str(cell) for cell in cells.get(REVIEW, ()) if not is_blank(cell)}
    is_ours = FILE in cells and options.label_column != REVIEW
    return is_ours and bool(verdicts) and verdicts <= {CHECKED, UNCHECKED, DROPPED}


def settle_review(
    data: LabelledData, table: Table, source: str, folder: Path, where: Callable[[int], str], options: ReadOptions
) -> ReviewedTable:
    """Note the dropped images in `data`, and give the table of the others."""
    addresses = ["" if cell is None else str(cell) for cell in table.columns[FILE]]
    finder, addresses = _locate(data, addresses, source, folder, options)
    verdicts = table.columns[REVIEW]
    unwanted = {address for address, verdict in zip(addresses, verdicts, strict=True) if verdict == DROPPED}
    dropped = finder.find_present(sorted(unwanted))
    data.dropped += dropped
    data.ignored |= dict.fromkeys(dropped, "dropped in a review")
    kept = [row for row, address in enumerate(addresses) if address not in unwanted]
    data.has_annotators |= len(set(addresses)) < len(addresses)  # Two manifests were joined end to end.
    if not kept:
        raise ValueError(f"every image of {source} was dropped; label some, and save it again")
    columns = table.columns | {FILE: addresses}
    columns = {name: [cells[row] for row in kept] for name, cells in columns.items() if name != REVIEW}
    rest = replace(table, columns=columns, lines=[table.lines[row] for row in kept])
    return ReviewedTable(rest, lambda row: where(kept[row]), finder, [verdicts[row] == CHECKED for row in kept])


def _locate(
    data: LabelledData, addresses: list[str], source: str, folder: Path, options: ReadOptions
) -> tuple[FileFinder, list[str]]:
    """A browser saves the manifest where it likes, so its paths may also start from the current folder."""
    telling = [each for each in addresses if not each.startswith("../")] or addresses  # Siblings share "..".
    tried = telling[:: 1 + len(telling) // _ADDRESSES_TO_TRY]
    starts = [Path(options.image_folder).expanduser()] if options.image_folder else [folder, Path()]
    found = {start: sum(os.path.lexists(start / _outer(each)) for each in tried) for start in starts}
    start = max(found, key=found.__getitem__)
    if not found[start]:
        finder = finder_for(folder, options, data.claims)
        if not (options.image_folder or finder.find_present(tried)):
            raise FileNotFoundError(
                f"{source} is not where its paths, such as {addresses[0]}, start from; move it to the folder that the "
                "review page names, or pass --image-folder with that folder"
            )
        return finder, addresses
    if start != starts[0]:
        logger.info(f"the images of {source} are under the current folder; if not these, pass --image-folder")

    @cache
    def content_of(archive: str) -> Path:
        content = unpacked(start / archive, options.encoding).absolute()
        data.archives[content] = start / archive
        return content

    def outside_archives(address: str) -> str:
        outer = _outer(address)
        is_packed = outer != address and (start / outer).is_file()
        return str(content_of(outer) / address[len(outer) + 1 :]) if is_packed else address

    return FileFinder(start, data.claims), list(map(outside_archives, addresses))


def _outer(address: str) -> str:
    """photos.zip for photos.zip/cat/1.jpg. Any other address is its own."""
    names = address.split("/")
    last = next((depth for depth, name in enumerate(names) if name.lower().endswith(ARCHIVE_SUFFIXES)), len(names))
    return "/".join(names[: last + 1])
