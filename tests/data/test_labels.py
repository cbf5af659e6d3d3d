"""From labels as people write them to classes."""

import csv
from collections import Counter

import pytest
from helpers import counts, put

from vitkit.data.options import ReadOptions
from vitkit.data.sources import load_data
from vitkit.heads.tasks import MULTI_LABEL, SINGLE_LABEL


def listed(root, rows, header=("file", "label")):
    """A row is a label, for a file of its own, or all of its cells. The files are never opened."""
    rows = [(f"{i}.png", row) if isinstance(row, str) else row for i, row in enumerate(rows)]
    for row in rows:
        (root / row[0]).touch()
    with (root / "list.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return root / "list.csv"


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (["cat", "Cat", "CAT"], "cat"),
        (["Cat", "Cat", "cat"], "Cat"),
        (["cat.", "cat.", "cat"], "cat"),
        (["\uff43\uff41\uff54", "cat", "cat\u200b"], "cat"),
        (["leaf rust", "leaf rust", "Leaf_Rust", "leaf-rust", "leaf  rust"], "leaf rust"),
        (["1.0", "1.0", "1"], "1"),
        (["No", "no"], "no"),
        (["cat_x000D_", "cat_x000D_"], "cat"),
    ],
)
def test_spellings_of_one_class_are_merged(tmp_path, written, meant):
    path = listed(tmp_path, [*written, "dog"])
    assert counts(path) == {"train": {meant: len(written), "dog": 1}}
    assert counts(path, exact_labels=True) == {"train": Counter([*written, "dog"])}


@pytest.mark.parametrize(
    "names",
    [
        ["HER2+", "HER2-", "HER2"],
        ["C", "C++", "C#"],
        ["grade 1", "grade -1"],
        ["1.5", "15"],
        ["-1", "1"],
        ["-2", "-1", "0", "1"],
        ["+", "-"],
        [".", "!", "?", "a"],
        ["NA", "None", "unknown"],
        ["0.5", "1.0", "1.5"] * 2,
    ],
)
def test_different_classes_stay_apart(tmp_path, names):
    assert counts(listed(tmp_path, names)) == {"train": Counter(names)}


@pytest.mark.parametrize("names", [["a", "A"], ["type b", "type B"], ["01", "1"], ["cat?", "cat"], ["-1", "0", "1"]])
def test_doubtful_names_stop_unless_they_are_the_classes(tmp_path, names):
    path = listed(tmp_path, names)
    with pytest.raises(ValueError, match="--exact-labels"):
        load_data(path)
    assert set(load_data(path, classes=names).classes) == set(names) == set(counts(path, exact_labels=True)["train"])


def test_folders_and_splits_share_one_spelling_and_a_models_wins(tmp_path, caplog):
    put(tmp_path, "train/cat/a.png", "train/dog/a.png", "test/Cat/a.png", "test/Cat/b.png", "test/no_label/c.png")
    assert counts(tmp_path) == {"train": {"cat": 1, "dog": 1}, "test": {"cat": 2}}
    assert "'Cat' as 'cat'" in caplog.text and "'no_label' to mean unlabelled" in caplog.text
    assert load_data(tmp_path, classes=["CAT", "Dog", "no_label"]).classes == ["CAT", "Dog", "no_label"]


@pytest.mark.parametrize("mark", ["Unlabeled", "unlabelled", "no_label", "not labeled", "-1", "-1.0", "?", "N/A"])
def test_unlabelled_rows_are_left_out(tmp_path, mark):
    rows = [("a.png", "cat", "x"), ("b.png", mark, "y"), ("c.png", "dog", "x")]
    data = load_data(listed(tmp_path, rows, ("file", "label", "site")), ReadOptions(group_column="site"))
    train = data.splits["train"]
    assert train.labels == [("cat",), ("dog",)] and train.groups[0] == train.groups[1]
    assert data.ignored == {str(tmp_path / "b.png"): "no label"}
    with pytest.raises(ValueError, match="fewer than two classes"):
        load_data(listed(tmp_path, ["cat", mark]))


def test_a_hidden_test_split_does_not_make_minus_one_doubtful(tmp_path):
    rows = [("a.png", "0", "train"), ("b.png", "1", "train"), ("c.png", "-1", "test")]
    assert counts(listed(tmp_path, rows, ("file", "label", "split"))) == {"train": {"0": 1, "1": 1}}


def test_rows_of_zeros_among_single_labels(tmp_path):
    def one_hot(empty):
        rows = [(f"{i}.png", i % 2, 1 - i % 2) for i in range(38)] + [(f"none{i}.png", 0, 0) for i in range(empty)]
        return listed(tmp_path, rows, ("file", "cat", "dog"))

    data = load_data(one_hot(2))
    assert (data.task, len(data.splits["train"]), len(data.ignored)) == (SINGLE_LABEL, 38, 2)
    with pytest.raises(ValueError, match=r"3 of 41 images, such as .*none0\.png.*--exact-labels"):
        load_data(one_hot(3))
    for data in load_data(one_hot(3), ReadOptions(exact_labels=True)), load_data(one_hot(3), multi_label=True):
        assert (data.task, len(data.splits["train"])) == (MULTI_LABEL, 41)


@pytest.mark.parametrize(
    "numbers",
    [
        ["42.43", "40.1", "7.25", "9"],
        ["42,43", "40,1", "7,25"],
        ["1.2 kg", "3.45 kg", "2.1 kg"],
        [f"{i / 10}" for i in range(30)] * 5,
        [str(100 + i) for i in range(12)],
    ],
)
def test_measurements_are_not_classes(tmp_path, numbers):
    path = listed(tmp_path, numbers, ("file", "weight"))
    with pytest.raises(ValueError, match=r"the column 'weight' of .*list\.csv holds numbers"):
        load_data(path)
    assert counts(path, exact_labels=True) == {"train": Counter(numbers)}
    assert set(load_data(path, classes=numbers).classes) == set(numbers)


def test_numbered_classes_are_classes(tmp_path):
    assert len(load_data(listed(tmp_path, list(map(str, range(30))) * 2)).classes) == 30


def test_a_file_on_several_rows(tmp_path):
    rows = [("a.png", "cat"), ("b.png", "dog"), ("c.png", "cat"), ("a.png", "dog"), ("b.png", "Cat")]
    assert load_data(listed(tmp_path, rows)).splits["train"].labels == [("cat", "dog"), ("dog", "cat"), ("cat",)]
    with pytest.raises(ValueError, match=r"a\.png: one file is on several rows with different labels \('cat', 'dog'"):
        load_data(listed(tmp_path, rows[:-1]))
    header = "file", "label", "rater"
    with pytest.raises(ValueError, match="different labels"):
        load_data(listed(tmp_path, [(*row, i) for i, row in enumerate(rows)], header))
    agreed = [(*row, rater) for row in rows[:3] for rater in ("Ann", "Bo")]
    assert counts(listed(tmp_path, agreed, header)) == {"train": {"cat": 2, "dog": 1}}
