"""From labels as people write them to classes."""

import csv
from collections import Counter

import pytest
from helpers import counts, put

from vitkit.data.options import ReadOptions
from vitkit.data.sources import load_data
from vitkit.heads.tasks import MULTI_LABEL, REGRESSION, SINGLE_LABEL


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


NUMBERS = {
    "points": (["42.43", "40.1", "7.25", "9"], [42.43, 40.1, 7.25, 9], ""),
    "commas": (["42,43", "40,1", "7,250"], [42.43, 40.1, 7.25], ""),
    "commas that look like lists": (["1", "2", "3", "1,2", "2,3", "3,1"], [1, 2, 3, 1.2, 2.3, 3.1], ""),
    "a unit": (["1.2 kg", "3.45kg", "2.1 kg", "0"], [1.2, 3.45, 2.1, 0], "kg"),
    "percent": (["12,5 %", "3,25%", "100\u00a0%"], [12.5, 3.25, 100], "%"),
    "signs": (["-1", "\u22122.5", "+.5", "1e-3"], [-1, -2.5, 0.5, 0.001], ""),
    "thousands": (["$1,234.50", "$1,200", "$7.25"], [1234.5, 1200, 7.25], "$"),
    "German thousands": (["1.234,5 €", "1.200 €", "1 300,25 €"], [1234.5, 1200, 1300.25], "€"),
    "three decimals": (["1.234", "5.678", "2.125"], [1.234, 5.678, 2.125], ""),
    "tenths that repeat": ([f"{i / 10}" for i in range(30)] * 5, [i / 10 for i in range(30)] * 5, ""),
    "whole": ([str(100 + i) for i in range(12)], list(range(100, 112)), ""),
}


@pytest.mark.parametrize(("written", "meant", "unit"), NUMBERS.values(), ids=NUMBERS)
def test_measurements_are_values(tmp_path, written, meant, unit):
    path = listed(tmp_path, written, ("file", "weight"))
    data = load_data(path)
    assert (data.task, data.classes, data.unit) == (REGRESSION, ["weight"], unit)
    assert data.splits["train"].values.tolist() == meant
    assert len(counts(path, exact_labels=True)["train"]) == len(set(written))
    assert len(counts(path, task="classification")["train"]) == len(set(written))
    assert len(load_data(path, classes=written).classes) == len(set(written))


@pytest.mark.parametrize(
    ("written", "fault"),
    [
        (["1,234", "2,500", "700"], r"0\.png has the value '1,234', which may be 1.234 or 1234"),
        (["1.5", "2,5", "1.250"], r"2\.png has the value '1.250', which may be"),
        (["1.5 kg", "900 g"], r"0\.png has the value '1.5 kg', and .*1\.png has '900 g'; write all in one unit"),
        (["40%", "0.4"], "write all in one unit"),
        (["1.5", "heavy"], r"1\.png has the value 'heavy', which is not one number"),
        (["1.5", "2-3"], "not one number"),
        (["1.5", "1.2.3"], "not one number"),
        (["1.5", "1e99"], "past the limit"),
    ],
)
def test_a_doubtful_value_is_refused_by_name(tmp_path, written, fault):
    with pytest.raises(ValueError, match=fault):
        load_data(listed(tmp_path, written, ("file", "weight")), ReadOptions(task="regression"))


@pytest.mark.parametrize("column", ["label", "whaleId", "serial_no"])
def test_whole_numbers_that_may_be_ids_are_not_guessed_at(tmp_path, column):
    path = listed(tmp_path, [str(100 + i) for i in range(12)], ("file", column))
    with pytest.raises(ValueError, match=rf"the column '{column}' of .*list\.csv holds numbers.*--task regression"):
        load_data(path, ReadOptions(label_column=column))


def test_lists_of_numbered_classes_stay_lists(tmp_path):
    pairs = ["1", "2", "3", "1,2", "2,3"]
    assert load_data(listed(tmp_path, pairs)).task is MULTI_LABEL
    assert load_data(listed(tmp_path, [*pairs, "1,2,3"], ("file", "attributes"))).task is MULTI_LABEL


def test_a_missing_value_is_left_out_and_minus_one_is_not(tmp_path):
    data = load_data(listed(tmp_path, ["0", "1", "n/a", "-1"]), ReadOptions(task="regression"))
    assert data.splits["train"].values.tolist() == [0, 1, -1] and list(data.ignored.values()) == ["no label"]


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
