"""The manifest that the review page saves. Its column `review` says what a person made of each image."""

from dataclasses import replace

from ..options import ReadOptions
from .columns import is_blank
from .table import Rows, Verdicts

REVIEW, FILE = "review", "file"
CHECKED, UNCHECKED, DROPPED, UNLABELLED = "checked", "unchecked", "dropped", "unlabelled"


def settle_review(rows: Rows, options: ReadOptions) -> Rows:
    """Without that column, and without the dropped and unlabelled images. Any other rows are as they were."""
    if not _is_reviewed(rows, options):
        return rows
    addresses, verdicts = list(map(str, rows.cells[FILE])), rows.cells[REVIEW]
    dropped = {address for address, verdict in zip(addresses, verdicts, strict=True) if verdict == DROPPED}
    checked = {number for number, verdict in zip(rows.numbers, verdicts, strict=True) if verdict == CHECKED}
    decided = [index for index, verdict in enumerate(verdicts) if verdict != UNLABELLED]
    spoken_of = {addresses[index] for index in decided}
    review = Verdicts(checked, sorted(dropped), sorted(set(addresses) - spoken_of), len(spoken_of) < len(decided))
    rows = replace(rows, cells={name: cells for name, cells in rows.cells.items() if name != REVIEW}, review=review)
    return rows.select([index for index in decided if addresses[index] not in dropped])


def _is_reviewed(rows: Rows, options: ReadOptions) -> bool:
    """Someone else's column of that name is left alone. A row that was added by hand may have nothing in it."""
    verdicts = {str(cell) for cell in rows.cells.get(REVIEW, ()) if not is_blank(cell)}
    is_ours = FILE in rows.cells and options.label_column != REVIEW
    return is_ours and bool(verdicts) and verdicts <= {CHECKED, UNCHECKED, DROPPED, UNLABELLED}
