"""Several sources that speak of the same photos."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import counts, put

from vitkit.data.inputs.sources import Inputs
from vitkit.data.options import InputOptions, ReadOptions
from vitkit.data.sources import load_data

ANNA = {"1": "cat", "2": None, "3": "cat", "4": "dog!", "5": "cat!", "6": "dog!", "7": "dog"}
BEN = {"1": "cat", "2": "cat!", "3": None, "4": "cat", "5": "dog!", "6": "dog!", "8": "dog!"}


def reviewed(folder, photos, labels):
    """None is a drop, and "!" marks a checked label."""

    def line(name, label):
        review = "dropped" if label is None else "checked" if label.endswith("!") else "unchecked"
        return json.dumps({"file": f"{photos}/{name}.png", "label": label and [label.rstrip("!")], "review": review})

    folder.mkdir(exist_ok=True)
    (folder / "reviewed.jsonl").write_text("".join(f"{line(*each)}\n" for each in labels.items()))
    return folder / "reviewed.jsonl"


def labelled(data):
    split = data.splits["train"]
    return sorted((Path(file).stem, *names) for file, names in zip(split, split.labels, strict=True))


@pytest.fixture
def photos(tmp_path):
    return put(tmp_path / "photos", *(f"{i}.png" for i in range(1, 9)))


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("way", ["{photos}", "../photos", "copies"])
def test_two_reviews_of_the_same_photos(photos, tmp_path, caplog, way, exact):
    for name in "ab":
        shutil.copytree(photos, tmp_path / name / "copies")
    way = way.format(photos=photos)
    manifests = [reviewed(tmp_path / "a", way, ANNA), reviewed(tmp_path / "b", way, BEN)]
    for sources in manifests, manifests[::-1]:
        data = load_data(sources, ReadOptions(exact_labels=exact))
        assert labelled(data) == [("1", "cat"), ("4", "dog"), ("6", "dog"), ("7", "dog"), ("8", "dog")]
    assert "give 1 images different labels" in caplog.text and "5.png" in caplog.text


def test_a_review_has_its_way_over_the_folder_and_keeps_the_surviving_copy(tmp_path):
    photos = put(tmp_path / "photos", "cat/1.png", "cat/2.png", "dog/3.png")
    shutil.copy(photos / "cat/1.png", photos / "dog/4.png")
    manifest = reviewed(tmp_path, "photos", {"cat/1": "cat!", "cat/2": "dog!", "dog/3": "dog", "dog/4": None})
    assert labelled(load_data([photos, manifest])) == [("1", "cat"), ("2", "dog"), ("3", "dog")]


def test_plain_manifests_that_disagree_are_not_multi_label(photos):
    (photos / "a.csv").write_text("file,label\n1.png,cat\n2.png,cat\n3.png,cat\n4.png,todo\n")
    (photos / "b.csv").write_text("file,label\n1.png,Cat\n2.png,dog\n3.png,dog\n4.png,dog\n")
    assert labelled(load_data(photos / "*.csv")) == [("1", "cat"), ("4", "dog")]


def test_two_reviews_joined_end_to_end(photos, tmp_path):
    def joined(*reviews):
        text = "".join(reviewed(tmp_path, "photos", each).read_text() for each in reviews)
        (tmp_path / "all.jsonl").write_text(text)
        return tmp_path / "all.jsonl"

    assert counts(joined({"1": "cat", "2": None}, {"1": "cat", "2": "cat"})) == {"train": {"cat": 1}}
    with pytest.raises(ValueError, match="several rows with different labels"):
        counts(joined(ANNA, BEN))


def test_dropped_rows_get_no_answer(photos, tmp_path):
    manifest = reviewed(tmp_path, "photos", {"gone": None, "1": "cat", "2": None, "3": "dog!"})
    found = [(each.id, each.row) for each in Inputs(manifest, InputOptions())]
    assert found == [("photos/1.png", 1), ("photos/3.png", 3)]
