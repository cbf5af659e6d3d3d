"""Input past a limit, and damaged input: the only outcomes are a reading or a one-line error."""

import json
import os
import random
import shutil
from itertools import chain
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from helpers import counts, put
from PIL import Image

from vitkit import image_reading, read_image
from vitkit.data.sources import load_data
from vitkit.data.splits import Split
from vitkit.heads.tasks import MULTI_LABEL

LABELS = {"a.png": ("cat",), "b.png": ("cat",), "c.png": ("dog",)}
DEEP = "[" * 100_000 + "]" * 100_000


def test_manifests_past_a_limit(cli, tmp_path):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(2**30)
    (tmp_path / "wide.csv").write_text("file,label\na.png," + "x" * 2**21)
    (tmp_path / "deep.jsonl").write_text(f'{{"file": "a.png", "label": {DEEP}}}')
    for name, says in (
        ("huge.csv", "limit of 256 MiB"),
        ("wide.csv", "line 2 is past"),
        ("deep.jsonl", "line 1 is nested"),
    ):
        assert says in cli("inspect", tmp_path / name, fails=True)


def test_models_past_a_limit(cli, base, photos, tmp_path):
    train = "train", photos, "--output", tmp_path / "out"
    assert "65,536 patches" in cli(*train, "--model", "vit-tiny", "--image-size", 100_000, fails=True)
    config = shutil.copytree(base, tmp_path / "model") / "config.json"
    settings = json.loads(config.read_text())
    for text, says in (
        (json.dumps(settings | {"num_hidden_layers": 10**6}), "at most 256"),
        (f'{{"a": {DEEP}}}', "nested"),
    ):
        config.write_text(text)
        assert says in cli("predict", config.parent, photos, fails=True)
        assert says in cli(*train, "--model", config.parent, fails=True)


def test_a_link_to_itself_is_passed_over(tmp_path):
    (put(tmp_path, "cat/a.png", "dog/b.png") / "cat/loop").symlink_to("loop")
    assert counts(tmp_path) == {"train": {"cat": 1, "dog": 1}}


def test_a_large_image_read_in_strips_is_the_same_picture(monkeypatch, tmp_path):
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (90, 70, 4), np.uint8)).save(tmp_path / "a.png")
    whole = read_image(tmp_path / "a.png")
    monkeypatch.setattr(image_reading, "_LARGE", 1000)
    monkeypatch.setattr(image_reading, "_STRIP", 500)
    assert read_image(tmp_path / "a.png").tobytes() == whole.tobytes()
    assert read_image(tmp_path / "a.png", min_side=35).tobytes() == whole.reduce(2).tobytes()


def test_an_unsupported_file_is_not_called_damaged(tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.bmp")
    content = bytearray((tmp_path / "a.bmp").read_bytes())
    content[30] = 4  # Its compression is then JPEG, which the format allows and Pillow lacks.
    for unsupported in bytes(content), b"\xff\x0a" + bytes(40):
        with pytest.raises(ValueError, match="unsupported"):
            read_image(unsupported)


def test_multi_label_targets_take_room_for_their_ones_alone():
    classes = list(map(str, range(5000)))
    targets = Split.of(classes, [(name, "0") for name in classes[1:]]).targets(classes, MULTI_LABEL)
    assert targets.shape == (4999, 5000) and targets.data.tolist() == [1] * 9998


@pytest.fixture
def samples(tmp_path, monkeypatch):
    monkeypatch.setenv("VITKIT_CACHE", str(tmp_path / "cache"))
    root, rows = (
        put(tmp_path / "data", "a.png", "b.png", "c.png"),
        [("a.png", "cat"), ("b.png", "cat"), ("c.png", "dog")],
    )
    (root / "labels.csv").write_text("file,label,split\n" + "".join(f"{file},{label},train\n" for file, label in rows))
    for kind in "zip", "gztar":
        shutil.move(shutil.make_archive(tmp_path / "pets", kind, root), tmp_path / f"pets-{kind}")
    (tmp_path / "pets-zip").rename(root / "pets.zip")
    (tmp_path / "pets-gztar").rename(root / "pets.tar.gz")
    (root / "hot.csv").write_text("file,cat,dog\na.png,1,0\nb.png,1,0\nc.png,0,1\n")
    (root / "list.txt").write_text("".join(f"{file} {label}\n" for file, label in rows))
    (root / "list.jsonl").write_text("".join(json.dumps({"file": f, "label": [label]}) + "\n" for f, label in rows))
    book = openpyxl.Workbook()
    for row in ("file", "label"), *rows:
        book.active.append(row)
    book.save(root / "list.xlsx")
    return root


def untouched_rows(clean, damaged):
    """A damaged header may rename every class."""
    lines = [line.decode() for line in clean.splitlines() if line in damaged.splitlines()]
    if clean.startswith(b"file,") and damaged.splitlines()[:1] != clean.splitlines()[:1]:
        return {}
    return {file: names for file, names in LABELS.items() if any(file in line for line in lines)}


@pytest.mark.parametrize(
    "name", ["labels.csv", "hot.csv", "list.txt", "list.jsonl", "list.xlsx", "pets.zip", "pets.tar.gz"]
)
def test_fuzzed_files(samples, name):
    file, rng, refused = samples / name, random.Random(0), 0
    clean, expected = file.read_bytes(), counts(file)
    assert expected == {"train": {"cat": 2, "dog": 1}}
    for _ in range(int(os.environ.get("FUZZ_ROUNDS", 100))):
        content = bytearray(clean)
        for _ in range(rng.randint(1, 3)):
            start = rng.randrange(len(content) + 1)
            junk = rng.choice([b"", rng.randbytes(1), bytes([rng.choice(b'",;\n\t []{}01\0')]), clean[:9]])
            content[start : start + rng.choice([0, 1, 1, 9])] = junk
        file.write_bytes(content)
        try:
            splits = load_data(file).splits
        except (ValueError, OSError) as error:
            assert str(samples.parent) in str(error)
            refused += 1
        else:
            rows = (zip(split, split.labels, strict=True) for split in splits.values())
            found = {Path(image).name: names for image, names in chain.from_iterable(rows)}
            if name.endswith((".csv", ".txt", ".jsonl")):  # With no checksum, a damaged line may read as another.
                assert found.items() >= untouched_rows(clean, bytes(content)).items(), bytes(content)
            else:
                assert found == LABELS
    assert refused
