"""The tables that `datasets` opens: its objects, `save_to_disk` folders and Hub ids."""

import glob
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
from huggingface_hub import HfFileSystem

from ..splits import Split
from .arrow import ArrowFile, TypedTable
from .table import PIECE, Cells, Rows, Table


@dataclass(kw_only=True)
class DatasetTable(TypedTable):
    dataset: Any  # whole or streamed

    @cached_property
    def _plain(self) -> Any:
        dataset = self.dataset.with_format(None)
        return dataset if dataset.features else dataset._resolve_features()

    @cached_property
    def schema(self) -> pa.Schema:
        return self._plain.features.arrow_schema

    def raw_cells(self, columns: list[str], size: int) -> Iterator[Cells]:
        return _undecoded(self._plain, columns).iter(size)

    def _with_references(self, image: str, others: list[str]) -> tuple[Rows, Split]:
        if not isinstance(self._plain, datasets.IterableDataset):
            return self._read(others), _Images.of(self._plain, image, self.name)
        stream = self._plain.reshard()  # into pieces that can be read in any order
        shards = [stream.shard(stream.num_shards, index) for index in range(stream.num_shards)]
        pieces = [replace(self, dataset=shard)._read(others) for shard in shards]
        images = [_StreamedImages(_undecoded(shard, [image]), image, self.name) for shard in shards]
        counts = list(map(len, pieces if others else map(Split.unlabelled, images)))
        cells = {name: [cell for rows in pieces for cell in rows.cells[name]] for name in others}
        return Rows.counted(cells, 0, sum(counts)), Split.of_streams(images, counts)

    def files(self) -> Iterator[Table]:
        """The Arrow files behind a dataset that was just opened. Rows are numbered through them all."""
        first = 0
        for path in (each["filename"] for each in self.dataset.cache_files):
            file = ArrowFile(
                name=self.name, path=path, folder=self.folder, split=self.split, is_arrow=True, first_row=first
            )
            yield file
            first += file.count


@dataclass
class _StreamedImages:
    rows: Any
    column: str
    name: str

    def __iter__(self) -> Iterator[Any]:
        return (row[self.column] for row in self.rows)


class _Images(_StreamedImages):
    @classmethod
    def of(cls, dataset: Any, column: str, name: str) -> Split:
        return Split.unlabelled(cls(_undecoded(dataset, [column]), column, name))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, row: int) -> Any:
        return self.rows[row][self.column]


def _undecoded(dataset: Any, columns: list[str]) -> Any:
    dataset = dataset.select_columns(columns)
    for column in columns:
        if isinstance(dataset.features[column], datasets.Image):
            dataset = dataset.cast_column(column, datasets.Image(decode=False))
    return dataset


def copied_images(file: Path, column: str, name: str) -> Split:
    """Those of a Parquet file, from a copy in the cache of `datasets`."""
    try:  # It takes a pattern; and its own batch size is that of the first row group, which may be empty.
        dataset = datasets.Dataset.from_parquet(glob.escape(str(file.resolve())), batch_size=PIECE)
    except datasets.exceptions.DatasetGenerationError as error:
        raise ValueError(f"{name} is not a whole Parquet file ({error}); restore it") from error
    return _Images.of(dataset, column, name)


def dataset_tables(loaded: Any, source: str, folder: Path = Path()) -> list[DatasetTable]:
    """A Dataset, or each split of a DatasetDict that has rows."""
    named = loaded.items() if isinstance(loaded, dict) else [(None, loaded)]
    return [
        DatasetTable(name=f"{source} ({split})" if split else source, dataset=dataset, folder=folder, split=split)
        for split, dataset in named
        if dataset
    ]


def saved_tables(folder: Path) -> list[DatasetTable]:
    def load(part: Path) -> Any:
        """`datasets` cannot open what it saves for a split with no rows."""
        has_files = json.loads((part / "state.json").read_bytes())["_data_files"]
        return datasets.load_from_disk(str(part)) if has_files else None

    index = folder / "dataset_dict.json"
    splits = json.loads(index.read_bytes())["splits"] if index.is_file() else None
    loaded = load(folder) if splits is None else {name: load(folder / name) for name in splits}
    return dataset_tables(loaded, str(folder), folder)


def hub_tables(repo: str, stream: bool) -> list[DatasetTable]:
    """`repo` is owner/name, or owner/name:configuration."""
    with _reaching(repo):
        return dataset_tables(datasets.load_dataset(*repo.split(":", 1), streaming=stream), repo)


def hub_files(repo: str) -> Iterator[Table]:
    """Parquet files are read where they are. A dataset in any other form is downloaded first."""
    with _reaching(repo):
        by_split = datasets.load_dataset_builder(*repo.split(":", 1)).config.data_files or {}
    files = [(str(split), address) for split, addresses in by_split.items() for address in addresses]
    if not (files and all(re.fullmatch(r"hf://.*\.parquet", address) for _, address in files)):
        yield from (file for table in hub_tables(repo, stream=False) for file in table.files())
        return
    for split, address in files:
        name = re.sub(r"@\w+/", "/", address.removeprefix("hf://datasets/"), count=1)  # less the commit
        info = HfFileSystem().info(address)
        yield ArrowFile(name=name, path=address, split=split, stamp=f"{info['size']} {info['blob_id']}")


@contextmanager
def _reaching(repo: str) -> Iterator[None]:
    """`datasets` tells its makers of each load. It reads the variable that stops this only on import."""
    before = datasets.config.HF_UPDATE_DOWNLOAD_COUNTS
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    try:
        yield
    except Exception as error:  # Each layer below has errors of its own.
        raise OSError(
            f"{repo} is not a file or folder, nor a Hub dataset within reach; check the name, the connection "
            f"and `hf auth login` ({str(error).strip().partition(chr(10))[0]})"
        ) from error
    finally:
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = before
