"""Whatever `train` reads, `predict` reads too: the same images, in the same splits."""

import json
import shutil

import datasets
import openpyxl
import pandas as pd
import pytest
from helpers import put

from vitkit.data.examining import digest_of
from vitkit.data.inputs.sources import Inputs
from vitkit.data.layouts import LAYOUTS
from vitkit.data.options import InputOptions, ReadOptions
from vitkit.data.sources import load_data

ROWS = [("a.png", "cat", "train"), ("b.png", "dog", "train"), ("c.png", "cat", "val")]
FILES = [file for file, _, _ in ROWS]


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("VITKIT_CACHE", str(tmp_path_factory.mktemp("cache")))


def assert_read_alike(source, **options):
    def listed(split):
        return sorted(digest_of(each.image) for each in Inputs(source, InputOptions(split=split), is_strict=True))

    data = load_data(source, ReadOptions(**options))
    by_split = {name: sorted(map(digest_of, split)) for name, split in data.splits.items()}
    assert {name: listed(name) for name in by_split} == by_split
    assert listed(None) == sorted(digest for digests in by_split.values() for digest in digests)
    return data


def table(root):
    """With class ids for its labels and its splits."""
    images = [{"bytes": (put(root.parent / "loose", *FILES) / file).read_bytes(), "path": None} for file in FILES]
    features = {
        "image": datasets.Image(),
        "label": datasets.ClassLabel(names=["cat", "dog"]),
        "split": datasets.ClassLabel(names=["train", "val"]),
    }
    columns = {"image": images, "label": [0, 1, 0], "split": [0, 0, 1]}
    return datasets.Dataset.from_dict(columns, datasets.Features(features))


def by_split(root):
    rows = table(root).remove_columns("split")
    return datasets.DatasetDict(train=rows.select([0, 1]), val=rows.select([2]), test=rows.select([]))


def shards(root):
    loose = put(root.parent / "loose", *(f"{split}/{file}" for file, _, split in ROWS))
    for file, label, split in ROWS:
        (loose / split / file).with_suffix(".cls").write_text(label)
        shutil.make_archive(root / f"{split}-0", "tar", loose / split)


def folders(pattern, **texts):
    def write(root):
        put(root, *(pattern.format(file=file, label=label, split=split) for file, label, split in ROWS))
        for name, text in texts.items():
            (root / name.replace("_", ".")).write_text(text)

    return write


def split_without_a_manifest(root):
    (put(root, "train/cat/a.png", "train/dog/b.png", "val/c.png") / "val.csv").write_text("id,label\nc,cat")


FOLDERS = [
    ("saved-dataset", lambda root: by_split(root).save_to_disk(root)),
    ("parquet", lambda root: table(root).to_parquet(root / "all.parquet")),
    ("parquet", lambda root: [rows.to_parquet(root / name / "0.parquet") for name, rows in by_split(root).items()]),
    ("manifests", folders("img/{file}", labels_csv="id,label,split\na,cat,train\nb,dog,train\nc,cat,val")),
    ("manifests", split_without_a_manifest),
    ("teachable-machine", lambda root: put(root, "cat-!-0.jpg", "dog-!-0.jpg")),
    ("webdataset", shards),
    ("other-manifests", folders("{file}", list_txt="a.png cat\nb.png dog\nc.png cat")),
    ("file-names", lambda root: put(root, *(f"train/{name}.{i}.jpg" for name in ("cat", "dog") for i in (0, 1)))),
    ("split-folders", folders("pets/{split}/{label}/{file}")),
    ("splits-in-classes", folders("{label}/{split}/{file}")),
    ("class-folders", folders("{label}/{file}")),
]


def test_every_layout_is_tried():
    assert {layout for layout, _ in FOLDERS} == LAYOUTS.keys() - {"detection"}


@pytest.mark.parametrize(("layout", "write"), FOLDERS, ids=[layout for layout, _ in FOLDERS])
def test_layouts(tmp_path, layout, write, monkeypatch):
    monkeypatch.setattr("datasets.Dataset._estimate_nbytes", lambda _: 1)  # Older ones divide by an empty split's rows.
    write(root := tmp_path / "pets")
    for source in root, shutil.make_archive(root, "zip", root):
        assert assert_read_alike(source).layout == layout


def lines(*records):
    return "\n".join(map(json.dumps, records))


def questions(file):
    results = [{"type": "choices", "from_name": name, "value": {"choices": ["x"]}} for name in ("label", "age")]
    return {"data": {"image": file}, "annotations": [{"result": results}]}


MANIFESTS = {
    "titled.csv": "Pets\n\nFile;Label;Set\na.png;cat;Train\nimg\\b.png;dog;Train\ngs://bucket/C.PNG;cat;Valid",
    "no header.csv": "\n".join(map(",".join, ROWS)),
    "one-hot.tsv": "file\tcat\tdog\na.png\t1\t0\nb.png\t0\t1",
    "two ids.csv": "file,label,image_id,sample_id\na.png,cat,1,7\nb.png,dog,2,8",
    "list.lst": "a.png cat\nb.png dog",
    "list": "id,label\na,cat\nb,dog",
    "records.jsonl": lines(*({"file": file, "label": label, "split": split} for file, label, split in ROWS)),
    "label studio.json": json.dumps(list(map(questions, FILES))),
    "fiftyone.json": json.dumps({"classes": ["cat", "dog"], "labels": {"a": 0, "b": 1}}),
    "vertex.csv": "TRAINING,gs://b/a.png,cat\nTEST,gs://b/b.png,dog",
    "cvat.xml": '<annotations><image name="a.png" subset="Train"><tag label="cat"/></image></annotations>',
    "packed.csv": "file,label\nimg.zip/a.png,cat\nimg.zip/b.png,dog",
}


@pytest.mark.parametrize("name", MANIFESTS)
def test_manifests(tmp_path, name):
    root = tmp_path / "pets"
    shutil.make_archive(root / "img", "zip", put(root / "img", *FILES))
    (root / name).write_text(MANIFESTS[name])
    assert_read_alike(root / name, label_column="label" if "studio" in name else None)


@pytest.mark.parametrize("suffix", ["xlsx", "xlsm"])
def test_sheets(tmp_path, suffix):
    book = openpyxl.Workbook()
    sheets = {name: book.create_sheet(name) for name in ("train", "val")}
    for file, label, split in ROWS:
        sheets[split].append([file, label])
    book.save(path := put(tmp_path / "pets", *FILES) / f"list.{suffix}")
    assert list(assert_read_alike(path).splits) == ["train", "validation"]


def test_a_review_of_an_archive_left_in_downloads(tmp_path, monkeypatch):
    shutil.make_archive(tmp_path / "work/photos", "zip", put(tmp_path / "loose", *FILES))
    monkeypatch.chdir(tmp_path / "work")
    verdicts = zip(FILES, ("checked", "dropped", "unchecked"), strict=True)
    (manifest := tmp_path / "Downloads/reviewed.jsonl").parent.mkdir()
    manifest.write_text(
        lines(*({"file": f"photos.zip/{file}", "label": ["x"], "review": its} for file, its in verdicts))
    )
    assert len(assert_read_alike(manifest).splits["train"]) == 2
    assert [each.name for each in Inputs(manifest, InputOptions())] == ["photos.zip/a.png", "photos.zip/c.png"]


@pytest.mark.parametrize("kind", ["frame", "dataset", "dict", "stream", "parquet of paths"])
def test_other_tables(tmp_path, kind):
    root = put(tmp_path / "pets", *FILES)
    frame = pd.DataFrame([(str(root / file), *rest) for file, *rest in ROWS], columns=["file", "label", "split"])
    frame.to_parquet(root / "list.parquet")
    rows = table(root)
    sources = {"frame": frame, "dataset": rows, "dict": by_split(root), "stream": rows.to_iterable_dataset(2)}
    assert list(assert_read_alike(sources.get(kind, root / "list.parquet")).splits) == ["train", "validation"]
