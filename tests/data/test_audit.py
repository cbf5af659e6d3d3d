import shutil

import numpy as np
import pytest
from helpers import make_photos
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from vitkit.data.audit import audit
from vitkit.data.examining import digest_of
from vitkit.data.holdout import hold_out
from vitkit.data.splits import LabelledData, Split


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
    assert len(found["unreadable"]) == len(found["ignored"]) == 1
    text = cli("inspect", tmp_path, text=True)
    assert r"empty\x1b[2J.jpg: the file is empty" in text and "\x1b" not in text


def scan(peak, hot=0):
    values = np.linspace(0, peak, 40 * 50).astype(np.uint16)
    values[100 : 100 + 97 * hot : 97] = 65535
    return Image.fromarray(values.reshape(40, 50))


def audited(**splits):
    return audit(LabelledData({name: Split.of(images, [("a",)] * len(images)) for name, images in splits.items()}))


@pytest.mark.parametrize(
    ("peak", "depth"), [(255, 8), (600, 10), (1023, 10), (1100, 12), (4095, 12), (16383, 14), (20000, 16)]
)
def test_one_depth_is_found_despite_hot_pixels_dark_images_and_8_bit_files(peak, depth):
    found = audited(train=[scan(peak // 8), scan(peak), scan(peak - 1, hot=9), Image.new("L", (9, 9), 255)])
    assert (found.bit_depth, found.warnings) == (depth, [])


def test_only_16_bit_training_images_decide_the_depth():
    assert audited(train=[Image.new("L", (9, 9), 255)]).bit_depth is None
    found = audited(train=[scan(1023)], validation=[scan(4095)])
    assert found.bit_depth == 10 and "--bit-depth 12" in found.warnings[0]
    found = audited(train=[scan(4000), scan(4095), scan(65535)])
    assert found.bit_depth == 16 and "--bit-depth 12" in found.warnings[0]


def test_dim_images_in_memory_are_told_apart():
    levels = 10, 20, 257 * 10, 4 * 255, 16 * 255 + 15
    assert len({digest_of(np.full((9, 9), level, np.uint16)) for level in levels}) == len(levels)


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
