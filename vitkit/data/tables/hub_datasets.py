"""Read what `datasets` opens: Parquet files, `save_to_disk` folders and Hub ids, whole or streamed."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.parquet as pq

from ...support.text import first_few
from ..options import ReadOptions
from ..splits import LabelledData, Split, split_mentioned, split_named
from .addresses import FileFinder, finder_for, holds_paths
from .cells import labels_in, read_splits, with_occasions
from .columns import DETECTION_CURE, ColumnError, find_columns, find_image_column, names_annotators
from .manifests import leave_out_unlabelled

_BATCH = 1000  # rows. By default `datasets` takes as many as the first row group has, which may be none.
logger = logging.getLogger("vitkit")


class _StreamedImages:
    """A dataset's image column, still encoded."""

    def __init__(self, dataset: Any, column: str, name: str) -> None:
        self.rows, self.column, self.name = dataset.select_columns([column]), column, name
        if isinstance(self.rows.features[column], datasets.Image):
            self.rows = self.rows.cast_column(column, datasets.Image(decode=False))

    def __iter__(self) -> Iterator[Any]:
        return (row[self.column] for row in self.rows)


class _Images(_StreamedImages):
    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, row: int) -> Any:
        return self.rows[row][self.column]


@contextmanager
def _unreported() -> Iterator[None]:
    """`datasets` tells its makers of each load, even of a local file. It reads the variable for that only on import."""
    before = datasets.config.HF_UPDATE_DOWNLOAD_COUNTS
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    try:
        yield
    finally:
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = before


@_unreported()
def read_parquet(files: list[Path], root: Path | None, options: ReadOptions) -> LabelledData:
    """Under a `root` folder, file and folder names tell the splits. Files may number their classes differently."""
    data = LabelledData(tables=files)
    for file in files:
        try:
            if not pq.read_metadata(file.absolute()).num_rows:
                continue
            dataset = _open_parquet(file, options.stream)
        except (pa.ArrowException, datasets.exceptions.DatasetGenerationError) as error:
            raise ValueError(f"{file} is not a whole Parquet file ({error}); restore it") from error
        names = reversed(file.relative_to(root).parts) if root else ()
        add_dataset(
            data, dataset, str(file), next(filter(None, map(split_mentioned, names)), "train"), options, file.parent
        )
    return data


def _literal(file: Path) -> str:
    return "".join(f"[{c}]" if c in "[*?" else c for c in str(file.resolve()))  # `datasets` takes patterns.


def _open_parquet(file: Path, stream: bool) -> Any:
    if not stream:
        return datasets.Dataset.from_parquet(_literal(file), batch_size=_BATCH)
    return datasets.load_dataset("parquet", data_files=_literal(file), split="train", streaming=True, batch_size=_BATCH)


def read_saved(folder: Path, options: ReadOptions) -> LabelledData:
    return read_dataset(datasets.load_from_disk(str(folder)), str(folder), options, folder)


@contextmanager
def reaching(repo: str) -> Iterator[None]:
    try:
        with _unreported():
            yield
    except Exception as error:  # Each layer below has errors of its own.
        raise OSError(
            f"{repo} is not a file or folder, nor a Hub dataset within reach; check the name, the connection "
            f"and `hf auth login` ({str(error).strip().partition(chr(10))[0]})"
        ) from error


def read_hub(repo: str, options: ReadOptions) -> LabelledData:
    """`repo` is owner/name, or owner/name:configuration."""
    with reaching(repo):
        loaded = datasets.load_dataset(*repo.split(":", 1), streaming=options.stream)
    data = read_dataset(loaded, repo, options, Path())
    data.hub_id = repo
    return data


def read_dataset(loaded: Any, source: str, options: ReadOptions, folder: Path) -> LabelledData:
    """A Dataset or a DatasetDict, whole or streamed."""
    data = LabelledData()
    named = dict(loaded) if isinstance(loaded, dict) else {"train": loaded}
    for name, dataset in named.items():
        split = split_named(name) or ("train" if len(named) == 1 else None)
        if split:
            data.published_names[split] = name
            add_dataset(data, dataset, f"{source} ({name})", split, options, folder)
        else:
            logger.warning(f"{source}: the split {name!r} is not train, validation or test, so it is left out")
            data.ignored[f"{source} ({name})"] = "not a train, validation or test split"
    return data


def add_dataset(data: LabelledData, dataset: Any, name: str, split: str, options: ReadOptions, folder: Path) -> None:
    dataset = unformatted(dataset)
    if "objects" in dataset.features and "bbox" in str(dataset.features["objects"]) and not options.label_column:
        raise ValueError(f"{name} is a detection set; {DETECTION_CURE}")
    columns = find_columns(name, _first_rows(dataset), image_columns(dataset), options)
    data.columns[name] = columns.by_role()
    data.has_annotators |= names_annotators(dataset.features, columns)
    finder = finder_for(folder, options, data.claims)
    are_named = bool(_class_names(dataset.features[columns.labels[0]]))  # Then the id -1 means unlabelled.
    if are_named:
        options = replace(options, label_separator="none")

    def where(row: int) -> str:
        return f"row {row + 1} of {name}"

    for shard in shards_of(dataset):
        cells = read_columns(
            shard, [*columns.labels, *columns.occasions, *filter(None, [columns.split, columns.group])]
        )
        if split == "test" and all(cell is None for cell in cells[columns.labels[0]]):
            leave_out_unlabelled(data, name)
            continue
        labels = labels_in(cells, columns, options, where, may_lack=are_named)
        splits = read_splits(cells[columns.split], columns.split, where) if columns.split else [split] * len(labels)
        rows = Split.of(images_of(shard, columns.image, name, finder, split), labels)
        data.add_rows(with_occasions(rows, cells, columns, where), splits)


def images_and_cells(dataset: Any) -> tuple[Split, list[Any], list[str] | None]:
    """A dataset's images, its label cells (None where it has none), and the names of its classes if it states them."""
    name, options = "the dataset", ReadOptions(split_column="none")
    dataset = unformatted(dataset)
    columns, holding = list(dataset.features), image_columns(dataset)
    label = None
    try:
        image = find_image_column(name, columns, holding, options)
        label, *_ = find_columns(name, dict.fromkeys(columns, ()), holding, options).labels
    except ColumnError as error:
        if error.role == "image" or error.candidates:
            raise ValueError(f"{error.fault}; rename the right one to {error.role!r}") from None
    parts = []
    for shard in shards_of(dataset):
        images = images_of(shard, image, name, FileFinder(Path(), {}))
        parts.append(Split.of(images, read_columns(shard, [label])[label]) if label else Split.unlabelled(images))
    whole = sum(parts[1:], parts[0])
    return (
        whole.with_labels([None] * len(whole)),
        list(whole.labels),
        _class_names(dataset.features[label]) if label else None,
    )


def unformatted(dataset: Any) -> Any:
    dataset = dataset.with_format(None)
    return dataset if dataset.features else dataset._resolve_features()


def image_columns(dataset: Any) -> list[str]:
    """Those that hold images, or else those that hold their paths."""
    holding = [
        column
        for column, kind in dataset.features.items()
        if isinstance(kind, datasets.Image)
        or (isinstance(kind, dict) and "bytes" in kind)
        or "binary" in str(getattr(kind, "dtype", ""))
    ]
    return holding or [column for column in dataset.features if holds_paths(_first_cells(dataset, column))]


def _first_rows(dataset: Any) -> dict[str, list[Any]]:
    """Of the columns that hold plain numbers, which may be one-hot. The others are left empty."""

    def holds_numbers(kind: Any) -> bool:
        return isinstance(kind, datasets.Value) and kind.dtype.startswith(("bool", "int", "uint", "float"))

    numeric = [column for column, kind in dataset.features.items() if holds_numbers(kind)]
    first: dict[str, Any] = next(dataset.select_columns(numeric).iter(1000), {}) if len(numeric) > 1 else {}
    return {column: first.get(column, []) for column in dataset.features}


def _first_cells(dataset: Any, column: str) -> list[Any]:
    batches = dataset.select_columns([column]).iter(100)
    return next(batches, {column: []})[column]


def _class_names(kind: Any) -> list[str] | None:
    """Of a ClassLabel column, or one of lists of them."""
    return getattr(getattr(kind, "feature", kind), "names", None)


def shards_of(dataset: Any) -> list[Any]:
    """The pieces that a stream can be read in, in any order."""
    if not isinstance(dataset, datasets.IterableDataset):
        return [dataset]
    dataset = dataset.reshard()
    return [dataset.shard(dataset.num_shards, i) for i in range(dataset.num_shards)]


def read_columns(dataset: Any, names: list[str]) -> dict[str, list[Any]]:
    """Small columns in full, with class ids as their names (None for the id -1)."""
    columns: dict[str, list[Any]] = {name: [] for name in names}
    for batch in dataset.select_columns(names).iter(10_000):
        for name in names:
            classes = _class_names(dataset.features[name])
            columns[name] += [_class_name(cell, classes) for cell in batch[name]] if classes else batch[name]
    return columns


def _class_name(cell: Any, classes: list[str]) -> Any:
    if isinstance(cell, list):
        return [_class_name(each, classes) for each in cell]
    if cell is not None and cell >= len(classes):
        raise ValueError(
            f"the class id {cell} has no name among {first_few(classes)}; correct the dataset's ClassLabel"
        )
    return None if cell is None or cell < 0 else classes[cell]


def images_of(dataset: Any, column: str, name: str, finder: FileFinder, split: str = "train") -> Any:
    if "string" in str(getattr(dataset.features[column], "dtype", "")):
        cells = read_columns(dataset, [column])[column]
        return finder.find_all(cells, lambda row: f"row {row + 1} of {name}", [split] * len(cells))
    return (_StreamedImages if isinstance(dataset, datasets.IterableDataset) else _Images)(dataset, column, name)
