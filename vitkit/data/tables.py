"""Read what `datasets` opens: Parquet files, `save_to_disk` folders and Hub ids, whole or streamed."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa

from ..text import some
from .columns import ReadOptions, find_columns, read_labels, read_splits
from .manifests import FileFinder, holds_paths
from .splits import LabelledData, Split, split_mentioned, split_named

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


def read_parquet(files: list[Path], root: Path | None, options: ReadOptions) -> LabelledData:
    """Under a `root` folder, file and folder names tell the splits. Files may number their classes differently."""
    data = LabelledData()
    for file in files:
        try:
            dataset = datasets.Dataset.from_parquet(_literal(file)) if not options.stream else _stream_parquet(file)
        except (pa.ArrowException, datasets.exceptions.DatasetGenerationError) as error:
            raise ValueError(f"{file} is not a whole Parquet file ({error}); restore it") from error
        names = reversed(file.relative_to(root).parts) if root else ()
        add_dataset(
            data, dataset, str(file), next(filter(None, map(split_mentioned, names)), "train"), options, file.parent
        )
    return data


def _literal(file: Path) -> str:
    return "".join(f"[{c}]" if c in "[*?" else c for c in str(file.resolve()))  # `datasets` takes patterns.


def _stream_parquet(file: Path) -> Any:
    return datasets.load_dataset("parquet", data_files=_literal(file), split="train", streaming=True)


def read_saved(folder: Path, options: ReadOptions) -> LabelledData:
    return _read_splits(datasets.load_from_disk(str(folder)), str(folder), options, folder)


def read_hub(repo: str, options: ReadOptions) -> LabelledData:
    """`repo` is owner/name, or owner/name:configuration."""
    try:
        loaded = datasets.load_dataset(*repo.split(":", 1), streaming=options.stream)
    except Exception as error:  # Each layer below has errors of its own.
        raise OSError(
            f"{repo} is not a file or folder, nor a Hub dataset within reach; check the name, the connection "
            f"and `hf auth login` ({str(error).strip().partition(chr(10))[0]})"
        ) from error
    return _read_splits(loaded, repo, options, Path())


def _read_splits(loaded: Any, source: str, options: ReadOptions, folder: Path) -> LabelledData:
    data, named = LabelledData(), dict(loaded) if isinstance(loaded, dict) else {"train": loaded}
    for name, dataset in named.items():
        if split := split_named(name) or ("train" if len(named) == 1 else None):
            add_dataset(data, dataset, f"{source} ({name})", split, options, folder)
        else:
            logger.warning(f"{source}: the split {name!r} is not train, validation or test, so it is left out")
            data.ignored[f"{source} ({name})"] = "not a train, validation or test split"
    return data


def add_dataset(data: LabelledData, dataset: Any, name: str, split: str, options: ReadOptions, folder: Path) -> None:
    dataset, image, label, split_column = open_columns(dataset, name, options)
    for shard in shards_of(dataset):
        columns = read_columns(shard, [label, *filter(None, [split_column])])
        if split == "test" and all(cell is None for cell in columns[label]):
            logger.warning(f"{name} has no labels, so it is left out")
            data.ignored[name] = "a test split with no labels"
            continue

        def where(row: int) -> str:
            return f"row {row + 1} of {name}"

        named = isinstance(dataset.features[label], datasets.ClassLabel)
        labels = read_labels(columns[label], label, "none" if named else options.label_separator, where)
        splits = read_splits(columns[split_column], split_column, where) if split_column else [split] * len(labels)
        data.add_rows(Split.of(images_of(shard, image, name, folder), labels), splits)


def open_columns(dataset: Any, name: str, options: ReadOptions) -> tuple[Any, str, str, str | None]:
    """The dataset with no formatting, then its image, label and split columns."""
    dataset = dataset.with_format(None)
    dataset = dataset if dataset.features else dataset._resolve_features()
    features = dataset.features
    holding = [
        column
        for column, kind in features.items()
        if isinstance(kind, datasets.Image)
        or (isinstance(kind, dict) and "bytes" in kind)
        or "binary" in str(getattr(kind, "dtype", ""))
    ] or [c for c in features if holds_paths(next(dataset.select_columns([c]).iter(100), {c: []})[c])]
    return dataset, *find_columns(name, list(features), holding, options)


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
            kind = dataset.features[name]
            classes = getattr(getattr(kind, "feature", kind), "names", None)
            columns[name] += [_class_name(cell, classes) for cell in batch[name]] if classes else batch[name]
    return columns


def _class_name(cell: Any, classes: list[str]) -> Any:
    if isinstance(cell, list):
        return [_class_name(each, classes) for each in cell]
    if cell is not None and cell >= len(classes):
        raise ValueError(f"the class id {cell} has no name among {some(classes)}; correct the dataset's ClassLabel")
    return None if cell is None or cell < 0 else classes[cell]


def images_of(dataset: Any, column: str, name: str, folder: Path) -> Any:
    if "string" in str(getattr(dataset.features[column], "dtype", "")):
        return FileFinder(folder).find_all(read_columns(dataset, [column])[column], lambda i: f"row {i + 1} of {name}")
    return (_StreamedImages if isinstance(dataset, datasets.IterableDataset) else _Images)(dataset, column, name)
