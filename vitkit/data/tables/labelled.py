"""From the rows of any table to labelled images by split."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from ..options import ReadOptions
from ..splits import LabelledData, Split, split_named
from .addresses import FileFinder
from .cells import labels_in, read_splits, with_group_keys
from .columns import ColumnError, Columns, find_columns, is_blank, names_annotators
from .table import Rows, Table

logger = logging.getLogger("vitkit")


def read_tables(tables: Iterable[Table], options: ReadOptions) -> LabelledData:
    tables = list(tables)
    data = LabelledData(tables=list(dict.fromkeys(table.file for table in tables if table.file)))
    for table in (table for table in tables if not table.is_empty):
        split = split_named(table.split or "train") or ("train" if len(tables) == 1 else None)
        if split is None:
            _leave_out(data, table, "not a train, validation or test split")
            continue
        data.published_names[split] = table.split or split
        guess = table.head.guessed_encoding
        try:
            _add_table(data, table, split, options)
        except (ValueError, FileNotFoundError) as error:
            if guess is None or str(error).isascii():
                raise
            raise ValueError(f"{error}; if that is garbled, pass --encoding ({guess} is a guess)") from None
    return data


def _add_table(data: LabelledData, table: Table, split: str, options: ReadOptions) -> None:
    """To `split`, unless a column says otherwise."""
    if table.head.review and not len(table.head):
        raise ValueError(f"every image of {table.name} was dropped or has no label; label some, and save it again")
    try:
        columns = find_columns(table, options)
    except ColumnError as error:
        if split == "test" and error.role == "label" and (options.label_column or not error.candidates):
            return _leave_out(data, table, "a test split with no labels")
        raise
    rows, images = table.whole(columns.image, columns.others)
    cells = {name: table.named(name, column) for name, column in rows.cells.items()}
    if split == "test" and all(is_blank(cell) for name in columns.labels for cell in cells[name]):
        return _leave_out(data, table, "a test split with no labels")

    where = partial(table.place, rows)
    splits = read_splits(cells[columns.split], columns.split, where) if columns.split else [split] * len(rows)
    if images is None:
        images = Split.unlabelled(_find_files(data, table, rows, columns, splits, options))
    are_ids = bool(table.class_names(columns.labels[0]))  # Then each is one name, and -1 means unlabelled.
    options = replace(options, label_separator="none") if are_ids else options
    images = images.with_labels(labels_in(cells, columns, options, where, are_ids or rows.may_lack_labels))
    if rows.guessed_encoding:
        doubtful = sorted(name for name in images.counts() if not name.isascii())
        data.guessed_names[f"{table.name} is not UTF-8, and {rows.guessed_encoding} is a guess"] = doubtful
    data.columns[table.name] = columns.by_role()
    data.has_annotators |= names_annotators(table.columns, columns)
    data.add_rows(with_group_keys(images, cells, columns, where), splits)


def _find_files(
    data: LabelledData, table: Table, rows: Rows, columns: Columns, splits: list[str], options: ReadOptions
) -> list[str]:
    """Each row's. What a review says of them is noted in `data`."""
    finder = FileFinder(table, columns.image, options, data.claims)
    files = finder.find_all(rows, splits)
    if review := rows.review:
        dropped = finder.folder.present(review.dropped)
        data.dropped += dropped
        data.unlabelled += finder.folder.present(review.unlabelled)
        data.ignored |= dict.fromkeys(dropped, "dropped in a review")
        data.checked.update(file for file, number in zip(files, rows.numbers, strict=True) if number in review.checked)
        data.has_annotators |= review.has_repeats
    data.archives |= {content: archive for archive, content in finder.folder.unpacked.items()}
    return files


def _leave_out(data: LabelledData, table: Table, why: str) -> None:
    logger.warning(f"{table.name} is {why}, so it is left out")
    data.ignored[table.name] = why
