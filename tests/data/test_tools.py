"""What labelling tools export, and the addresses in it."""

import csv
import json
import shutil
from pathlib import Path

import pytest
from helpers import counts, put

from vitkit.data.options import ReadOptions
from vitkit.data.sources import load_data

MARKED = {"a": ["cat"], "b": ["dog"], "c": ["cat", "dog"], "d": []}
EXPECTED = {"a.png": ("cat",), "b.png": ("dog",), "c.png": ("cat", "dog")}


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("VITKIT_CACHE", str(tmp_path_factory.mktemp("cache")))


def write_csv(path, rows):
    path.parent.mkdir(exist_ok=True)
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


def labels_by_name(source):
    train = load_data(source).splits["train"]
    return {Path(file).name: labels for file, labels in zip(train, train.labels, strict=True)}


def label_studio_csv(root):
    rows = [["annotation_id", "annotator", "animal", "created_at", "id", "image", "lead_time", "updated_at"]]
    for i, (stem, names) in enumerate(MARKED.items()):
        cell = json.dumps({"choices": names}) if len(names) > 1 else "".join(names)
        rows.append([i, 1, cell, "2026", i, f"/data/upload/7/0a1b2c3{i}-{stem}.png", 2.5, "2026"])
    write_csv(root / "project-7.csv", rows)


def label_studio_json(root):
    def annotation(names, cancelled=False):
        result = [{"type": "choices", "from_name": "animal", "value": {"choices": names}}]
        return {"was_cancelled": cancelled, "result": result if names else []}

    tasks = [
        {
            "annotations": [annotation(["bird"], cancelled=True), annotation(names), annotation(names)],
            "data": {"image": f"/data/local-files/?d=pets%2F{stem}.png", "category": "imported"},
        }
        for stem, names in MARKED.items()
    ]
    (root / "project-7.json").write_text(json.dumps(tasks))


def cvat_xml(root):
    tags = {stem: "".join(f'<tag label="{name}"/>' for name in names) for stem, names in MARKED.items()}
    images = "".join(f'<image name="{stem}.png" subset="default">{its}</image>' for stem, its in tags.items())
    (root / "annotations.xml").write_text(f"<annotations><version>1.1</version>{images}</annotations>")


def cvat_list(root):
    (root / "synsets.txt").write_text("dog\ncat\n")
    (root / "default.txt").write_text("a.png 1\nb.png 0\nc.png 1 0\nd.png\n")


def fiftyone(root):
    labels = {"a": 1, "b": {"label": 0, "confidence": 0.5}, "c": [1, 0], "d": None}
    (root / "labels.json").write_text(json.dumps({"classes": ["dog", "cat"], "labels": labels}))


def vertex_csv(root):
    uses = [], ["TRAINING"], ["UNASSIGNED"], [""]
    rows = [[*use, f"gs://bucket/x/{stem}.png", *MARKED[stem]] for use, stem in zip(uses, MARKED, strict=True)]
    write_csv(root / "import.csv", rows)


def vertex_lines(root):
    records = [
        {"imageGcsUri": f"gs://bucket/{stem}.png", "classificationAnnotations": [{"displayName": n} for n in names]}
        for stem, names in MARKED.items()
    ]
    (root / "import.jsonl").write_text("\n".join(map(json.dumps, records)))


@pytest.mark.parametrize(
    "export", [label_studio_csv, label_studio_json, cvat_xml, cvat_list, fiftyone, vertex_csv, vertex_lines]
)
def test_exports_with_several_labels_and_none(tmp_path, export):
    export(put(tmp_path, *(f"images/{stem}.png" for stem in MARKED)))
    assert labels_by_name(tmp_path) == EXPECTED
    assert load_data(tmp_path).ignored[str(tmp_path / "images/d.png")] == "no label"


USE = '"dataItemResourceLabels": {"aiplatform.googleapis.com/ml_use": "test"}'


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "TRAINING,gs://b/a.png,cat\nTEST,gs://b/b.png,dog"),
        ("a.csv", "gs://b/a.png,cat,train\ngs://b/b.png,dog,test"),
        (
            "a.jsonl",
            '{"imageGcsUri": "gs://b/a.png", "classificationAnnotation": {"displayName": "cat"}}\n'
            f'{{"imageGcsUri": "gs://b/b.png", "classificationAnnotation": {{"displayName": "dog"}}, {USE}}}',
        ),
        (
            "a.xml",
            '<annotations><image name="a.png" subset="Train"><tag label="cat"/></image>'
            '<image name="b.png" subset="Test"><tag label="dog"/></image></annotations>',
        ),
    ],
)
def test_exports_keep_their_splits(tmp_path, name, text):
    (put(tmp_path, "a.png", "b.png") / name).write_text(text)
    assert counts(tmp_path / name) == {"train": {"cat": 1}, "test": {"dog": 1}}


def task(*results):
    return json.dumps([{"data": {"image": "a.png"}, "annotations": [{"result": results}]}])


def choice(question):
    return {"type": "choices", "from_name": question, "value": {"choices": ["x"]}}


@pytest.mark.parametrize(
    ("name", "text", "says"),
    [
        ("a.json", task({"type": "rectanglelabels"}), "marks objects"),
        ("a.json", task(choice("kind"), choice("age")), "kind, age; pass --label-column"),
        ("a.json", task({"type": "choices"}), "not whole"),
        ("a.json", '{"classes": ["x"], "labels": {"a": 1}}', "the class 1, but 1 are named"),
        ("a.json", '{"labels": {"a": [{"label": "x", "bounding_box": []}]}}', "marks objects"),
        ("a.xml", '<annotations><image name="a.png"><box/></image></annotations>', "marks objects"),
        ("a.xml", "<annotations><image", "not valid XML"),
        ("a.csv", "gs://b/a.png,cat,0.1,0.1,,,0.5,0.5,,", "marks objects"),
    ],
)
def test_exports_that_give_no_classes(tmp_path, name, text, says):
    (put(tmp_path, "a.png") / name).write_text(text)
    with pytest.raises(ValueError, match=says):
        load_data(tmp_path / name)


def test_exact_labels_keep_a_lists_numbers(tmp_path):
    (put(tmp_path, "a.png", "b.png") / "synsets.txt").write_text("dog\ncat\n")
    (tmp_path / "train.txt").write_text("a.png 1\nb.png 0\n")
    assert counts(tmp_path, exact_labels=True) == {"train": {"0": 1, "1": 1}}


def test_a_list_with_a_box_after_each_class(tmp_path):
    (put(tmp_path, "a.png", "b.png") / "list.txt").write_text("a.png\tcat\t2\t3\t8\t9\nb.png\tdog\t3\t4\t7\t8\n")
    assert counts(tmp_path) == {"train": {"cat": 1, "dog": 1}}


def test_teachable_machine(tmp_path):
    put(tmp_path / "project", "Class 1-!-0.jpg", "Class 1-!-1.jpg", "Class 2-!-0.jpg")
    (tmp_path / "project/manifest.json").write_text('{"type": "image"}')
    archive = shutil.make_archive(tmp_path / "project", "zip", tmp_path / "project")
    shutil.make_archive(tmp_path / "samples/Class 1-samples", "zip", put(tmp_path / "one", "0.jpg", "1.jpg"))
    shutil.make_archive(tmp_path / "samples/Class 2-samples", "zip", put(tmp_path / "two", "0.jpg"))
    for source in archive, shutil.copy(archive, tmp_path / "project.tm"), tmp_path / "samples":
        assert counts(source) == {"train": {"Class 1": 2, "Class 2": 1}}


def test_webdataset_shards(tmp_path):
    for shard, classes in {"pets-train-0": "01", "pets-train-1": "1", "pets-val-0": "0"}.items():
        for i, name in enumerate(classes):
            (put(tmp_path / shard, f"{i}.jpg") / f"{i}.cls").write_text(f"{name}\n")
        shutil.make_archive(tmp_path / "shards" / shard, "tar", tmp_path / shard)
    assert counts(tmp_path / "shards") == {"train": {"0": 1, "1": 2}, "validation": {"0": 1}}
    assert counts(tmp_path / "shards/pets-train-0.tar") == {"train": {"0": 1, "1": 1}}
    (tmp_path / "pets-train-0/1.cls").unlink()
    with pytest.raises(ValueError, match=r"no class for 1\.jpg"):
        load_data(tmp_path / "pets-train-0")


def manifest_of(path, *addresses):
    return write_csv(path, [["image", "label"], *([address, "x"] for address in addresses)])


@pytest.mark.parametrize(
    "address",
    [
        "gs://bucket/pets/cat/my 1.png",
        "s3://bucket/cat/my 1.png",
        "https://example.invalid/cat/my%201.png?signature=a/b",
        "C:\\Users\\me\\cat\\my 1.png",
        "/home/gone/cat/MY 1.png",
        "old/cat/my 1.png",
    ],
)
def test_an_address_finds_the_file_that_its_tail_names(tmp_path, address):
    put(tmp_path, "photos/cat/my 1.png", "photos/dog/my 1.png")
    found = load_data(manifest_of(tmp_path / "list.csv", address)).splits["train"]
    assert list(found) == [str(tmp_path / "photos/cat/my 1.png")]


def test_an_upload_finds_its_original(tmp_path):
    path = manifest_of(put(tmp_path, "my cat (2).png") / "list.csv", "/data/upload/7/0a1b2c3d-my_cat_2.png")
    assert labels_by_name(path) == {"my cat (2).png": ("x",)}


@pytest.mark.parametrize(
    ("files", "addresses", "says"),
    [
        (["cat/1.png", "dog/1.png"], ["gs://b/1.png"], "could be"),
        (["1.png"], ["gs://b/cat/1.png", "gs://b/dog/1.png"], "would both be"),
        (["dog/1.png"], ["dog/1.png", "cat/1.png"], "would both be"),
        (["cat/2.png", "dog/1.png"], ["cat/1.png"], "no file cat/1.png"),
        (["test/1.png"], ["train/1.png"], "no file train/1.png"),
        (["a.png"], ["20240105-a.png"], "no file"),
    ],
)
def test_an_address_never_takes_another_photo(tmp_path, files, addresses, says):
    with pytest.raises((ValueError, OSError), match=says):
        load_data(manifest_of(put(tmp_path, *files) / "list.csv", *addresses))


def test_two_tables_do_not_claim_one_file(tmp_path):
    manifest_of(put(tmp_path, "1.png") / "train.csv", "gs://b/monday/1.png")
    manifest_of(tmp_path / "val.csv", "gs://b/friday/1.png")
    with pytest.raises(ValueError, match="would both be"):
        load_data(tmp_path)


def test_photos_that_have_moved(tmp_path):
    path = manifest_of(put(tmp_path, "images/a.png") / "tables/list.csv", "/gone/a.png")
    assert list(load_data(path).splits["train"]) == [str(tmp_path / "images/a.png")]
    moved = (tmp_path / "images").rename(tmp_path / "monday")
    with pytest.raises(FileNotFoundError, match="--image-folder"):
        load_data(path)
    assert list(load_data(path, ReadOptions(image_folder=str(moved))).splits["train"]) == [str(moved / "a.png")]
    with pytest.raises(FileNotFoundError, match="is not a folder"):
        counts(path, image_folder=str(tmp_path / "images"))
    with pytest.raises(ValueError, match="needs a table"):
        counts(put(tmp_path / "sorted", "cat/a.png"), image_folder=str(moved))
