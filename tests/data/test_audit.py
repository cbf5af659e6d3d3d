import shutil

import numpy as np
from helpers import make_photos
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from vitkit.data.holdout import hold_out
from vitkit.data.splits import Split


def test_inspect_reports_what_is_wrong(cli, tmp_path):
    make_photos(tmp_path / "train", 10, ["cat"])
    (tmp_path / "train/dog").mkdir()
    (tmp_path / "val/cat").mkdir(parents=True)
    shutil.copy(tmp_path / "train/cat/0.png", tmp_path / "val/cat/leak.png")
    shutil.copy(tmp_path / "train/cat/1.png", tmp_path / "train/dog/twin.png")
    (tmp_path / "train/cat/empty\x1b[2J.jpg").touch()
    (tmp_path / "train/cat/notes.txt").write_text("hello")
    Image.fromarray(np.full((4, 4), 4000, np.uint16)).save(tmp_path / "train/dog/scan.png")
    found = cli("inspect", tmp_path)
    assert found["splits"] == {"train": {"cat": 11, "dog": 2}, "validation": {"cat": 1}} and found["imbalance"] == 5.5
    assert found["duplicates_across_splits"] == [
        [str(tmp_path / "train/cat/0.png"), str(tmp_path / "val/cat/leak.png")]
    ]
    assert found["duplicates_across_labels"] == [
        [str(tmp_path / "train/cat/1.png"), str(tmp_path / "train/dog/twin.png")]
    ]
    assert len(found["unreadable"]) == len(found["ignored"]) == 1 and "4000 of 65535" in cli.err
    text = cli("inspect", tmp_path, text=True)
    assert r"empty\x1b[2J.jpg: the file is empty" in text and "\x1b" not in text


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 12)), max_size=40), st.integers(0, 5))
def test_holdout_keeps_copies_together_and_every_class_in_train(rows, seed):
    rows = [*rows, ("a", 100), ("a", 101)]
    split = Split.of(rows, [(label,) for label, _ in rows])
    train, held = hold_out(split, np.array([digest for _, digest in rows]), seed)
    assert sorted([*train, *held]) == sorted(rows) and train.counts().keys() == split.counts().keys()
    assert not {digest for _, digest in train} & {digest for _, digest in held}


def test_holdout_is_stratified_and_seeded():
    split = Split.of(list(range(120)), [("a",)] * 100 + [("b",)] * 20)
    first, again, other = (hold_out(split, np.arange(120), seed)[1] for seed in (0, 0, 1))
    assert first.counts() == {"a": 15, "b": 3} and list(first) == list(again) != list(other)
