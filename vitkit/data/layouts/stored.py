"""Folders that keep their images in tables: Parquet files, and what `save_to_disk` writes."""

from pathlib import Path

from ..opening import parquet_tables, without_answers
from ..options import ReadOptions
from ..splits import LabelledData
from ..tables.labelled import read_tables
from ..tables.table import Table
from .survey import Survey


def is_saved_dataset(survey: Survey) -> bool:
    return saved_root(survey) is not None


def read_saved_dataset(survey: Survey, options: ReadOptions) -> LabelledData:
    from ..tables.hub_datasets import saved_tables  # Slow to import.

    return read_tables(saved_tables(saved_root(survey) or survey.root), options)


def saved_root(survey: Survey) -> Path | None:
    """With no image files to follow, wrappers are still in place."""
    marks = list(filter(_marks_saved_dataset, survey.other_files))
    roots = sorted({file.parent for file in marks}, key=lambda root: len(root.parts))
    is_whole = roots and all(root.is_relative_to(roots[0]) for root in roots)
    return roots[0] if is_whole and (roots[0] == survey.root or not survey.images) else None


def _marks_saved_dataset(file: Path) -> bool:
    is_its_state = file.name == "state.json" and file.with_name("dataset_info.json").is_file()
    return is_its_state or file.name == "dataset_dict.json"


def is_parquet(survey: Survey) -> bool:
    """A Parquet file beside folders of images is not the dataset."""
    return not survey.subfolders and bool(parquet_files(survey))


def read_parquet(survey: Survey, options: ReadOptions) -> LabelledData:
    return read_tables(parquet_tables(parquet_files(survey), survey.root, options), options)


def with_images(survey: Survey, options: ReadOptions) -> list[Table]:
    """The files that `predict` reads as tables. Beside image files, Parquet may only describe those."""
    if root := saved_root(survey):
        from ..tables.hub_datasets import saved_tables  # Slow to import.

        return [file for table in saved_tables(root) for file in table.files()]
    files = list(parquet_tables(parquet_files(survey), survey.root, options))
    if not survey.images:
        return [*files]
    holding = [file.holds_images() for file in files]  # A damaged one beside them is kept, so that reading it says so.
    return [file for file, holds in zip(files, holding, strict=True) if holds is not False] if any(holding) else []


def parquet_files(survey: Survey) -> list[Path]:
    return without_answers(file for file in survey.other_files if file.suffix == ".parquet")
