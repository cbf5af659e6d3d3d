"""Parquet, save_to_disk folders and Hub ids."""

import io
import json
from pathlib import Path
from unittest.mock import Mock

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import COLOURS, picture

from vitkit import read_image
from vitkit.data.options import ReadOptions
from vitkit.data.sources import load_data


def encoded(name, seed):
    picture(COLOURS[name], seed).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def table(names, count=12):
    features = datasets.Features({"img": datasets.Image(), "label": datasets.ClassLabel(names=names)})
    ids = [i % len(names) for i in range(count)]
    rows = {"img": [{"bytes": encoded(names[c], i), "path": None} for i, c in enumerate(ids)], "label": ids}
    return datasets.Dataset.from_dict(rows, features)


def colour_of(image):
    return ("red", "green", "blue")[np.asarray(read_image(image)).mean((0, 1)).argmax()]


@pytest.mark.parametrize("stream", [False, True])
def test_parquet_files_are_matched_by_class_name(tmp_path, stream):
    table(["red", "blue"]).to_parquet(tmp_path / "data/train-0.parquet", batch_size=5)
    table(["blue", "green", "red"]).to_parquet(tmp_path / "data/train-1.parquet")
    table(["green"], 2).to_parquet(tmp_path / "data/val-0.parquet")
    data = load_data(tmp_path, ReadOptions(stream=stream))
    assert data.classes == ["blue", "green", "red"] and data.splits["validation"].counts() == {"green": 2}
    split = data.splits["train"].select(range(1, 24))
    assert split.streams == stream and [(colour_of(image),) for image in split] == split.labels
    visits = list(split.visit(np.random.default_rng(0)))
    assert sorted(i for i, _ in visits) == list(range(23)) != [i for i, _ in visits]
    assert all((colour_of(image or split.image(i)),) == split.labels[i] for i, image in visits)


def test_plain_parquet_with_bytes_or_paths(tmp_path, photos):
    pq.write_table(pa.table({"jpg": [encoded("red", 0)] * 2, "tags": [["a", "b"], []]}), tmp_path / "bytes.parquet")
    assert load_data(tmp_path / "bytes.parquet").splits["train"].labels == [("a", "b"), ()]
    pq.write_table(pa.table({"where": [str(photos / "red/0.png")] * 2, "y": [7, None]}), tmp_path / "paths.parquet")
    with pytest.raises(ValueError, match=r"row 2 of .*paths\.parquet has no label"):
        load_data(tmp_path / "paths.parquet")
    (tmp_path / "cut.parquet").write_bytes(b"PAR1 cut short")
    with pytest.raises(ValueError, match=r"cut\.parquet is not a whole Parquet"):
        load_data(tmp_path / "cut.parquet")


def test_saved_folder_with_an_unlabelled_test_split(tmp_path):
    hidden = table(["red", "blue"]).map(lambda _: {"label": -1})
    datasets.DatasetDict(train=table(["red", "blue"]).select([0, 1, 2]), test=hidden).save_to_disk(tmp_path)
    data = load_data(tmp_path)
    assert {name: split.counts() for name, split in data.splits.items()} == {"train": {"blue": 1, "red": 2}}
    assert list(data.ignored.values()) == ["a test split with no labels"]


def test_the_class_id_minus_one_is_left_out(tmp_path):
    rows = table(["red", "blue"], 5).map(lambda row, i: {"label": row["label"] if i else -1}, with_indices=True)
    data = load_data(rows)
    assert data.splits["train"].counts() == {"blue": 2, "red": 2} and list(data.ignored.values()) == ["no label"]


@pytest.mark.parametrize("stream", [False, True])
def test_reading_a_local_file_is_reported_to_nobody(tmp_path, monkeypatch, stream):
    table(["red", "blue"]).to_parquet(tmp_path / "all.parquet")
    session = Mock()
    monkeypatch.setattr(datasets.load, "get_session", lambda: session)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", True)
    assert load_data(tmp_path, ReadOptions(stream=stream)).classes == ["blue", "red"] and not session.head.called
    datasets.load_dataset("parquet", data_files=str(tmp_path / "all.parquet"), streaming=True)
    assert session.head.called  # The user's own loads are as they were.


def test_hub_dataset_streams_through_training(forked, tmp_path, base):
    table(list(COLOURS), 30).to_parquet(tmp_path / "all.parquet", batch_size=8)
    forked.hub.repos["me/colours"] = {"train.parquet": (tmp_path / "all.parquet").read_bytes()}
    command = "train", "me/colours", "--stream", "--model", base, "--epochs", 3, "--learning-rate", 2e-3, "--json"
    result = json.loads(forked("-m", "vitkit", *command, "--output", tmp_path / "out").stdout)
    assert result["accuracy"] == 1 and not list(Path(forked.hub.env["HF_HOME"]).rglob("*.arrow"))
