"""The inputs in what `datasets` opens: a Hub id, a `save_to_disk` folder or one of its objects."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import datasets
from huggingface_hub import HfFileSystem

from ..options import InputOptions
from ..splits import split_mentioned
from ..tables.hub_datasets import image_columns, reaching, unformatted
from . import Input, Shard
from .rows import find_roles, is_wanted, table_inputs
from .shards import row_count, shard_entries

_ROWS_AT_ONCE = 100


def hub_entries(repo: str, options: InputOptions) -> Iterator[Input | Shard]:
    """Parquet files are read where they are. A dataset in any other form is downloaded first."""
    with reaching(repo):
        files = datasets.load_dataset_builder(*repo.split(":", 1)).config.data_files or {}
        addresses = [address for each in files.values() for address in each]
        is_parquet = addresses and all(each.startswith("hf://") and each.endswith(".parquet") for each in addresses)
        loaded = None if is_parquet else datasets.load_dataset(*repo.split(":", 1))
    if loaded is not None:
        yield from _stored_entries(loaded, repo, None, options)
        return
    for split, addresses in files.items():
        for address in addresses:
            name = re.sub(r"@\w+/", "/", address.removeprefix("hf://datasets/"), count=1)  # less the commit
            for entry in shard_entries(name, address, str(split), options):
                yield entry._replace(stamp=_content_id(address)) if isinstance(entry, Shard) else entry


def _content_id(address: str) -> str:
    info = HfFileSystem().info(address)
    return f"{info['size']} {info['blob_id']}"


def saved_entries(folder: Path, options: InputOptions) -> Iterator[Input | Shard]:
    return _stored_entries(datasets.load_from_disk(str(folder)), str(folder), split_mentioned(folder.name), options)


def _stored_entries(loaded: Any, source: str, split: str | None, options: InputOptions) -> Iterator[Input | Shard]:
    """From the Arrow files behind a dataset. Rows are numbered through each split, as `datasets` numbers them."""
    for name, its_split, dataset in _splits(loaded, source, split):
        first = 0
        for file in (each["filename"] for each in dataset.cache_files):
            for entry in shard_entries(name, file, its_split, options, is_arrow=True):
                if isinstance(entry, Shard):
                    yield entry._replace(first_row=first)
                else:
                    yield entry._replace(row=first + (entry.row or 0))
            first += row_count(file, is_arrow=True)


def dataset_inputs(loaded: Any, source: str, options: InputOptions) -> Iterator[Input]:
    for name, split, dataset in _splits(loaded, source, None):
        dataset = unformatted(dataset)
        roles = find_roles(name, list(dataset.features), image_columns(dataset), options)
        if roles.split or is_wanted(split, options.split):
            dataset = dataset.select_columns(roles.names)
            if isinstance(dataset.features[roles.image], datasets.Image):
                dataset = dataset.cast_column(roles.image, datasets.Image(decode=False))
            yield from table_inputs(name, dataset.iter(_ROWS_AT_ONCE), Path(), split, options)


def _splits(loaded: Any, source: str, split: str | None) -> list[tuple[str, str | None, Any]]:
    if not isinstance(loaded, dict):
        return [(source, split, loaded)]
    return [(f"{source} ({name})", str(name), dataset) for name, dataset in loaded.items() if dataset]
