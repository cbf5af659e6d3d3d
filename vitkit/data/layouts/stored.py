"""Folders that `datasets` opens. It is slow to import, so only reading one does that."""

from pathlib import Path

from ..options import ReadOptions
from ..splits import LabelledData
from .survey import Survey


def is_saved_dataset(survey: Survey) -> bool:
    return saved_root(survey) is not None


def read_saved_dataset(survey: Survey, options: ReadOptions) -> LabelledData:
    from ..tables import hub_datasets as tables

    return tables.read_saved(saved_root(survey) or survey.root, options)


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
    from ..tables import hub_datasets as tables

    return tables.read_parquet(parquet_files(survey), survey.root, options)


def parquet_files(survey: Survey) -> list[Path]:
    return [file for file in survey.other_files if file.suffix == ".parquet"]
