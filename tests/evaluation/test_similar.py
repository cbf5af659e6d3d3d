"""The most similar training photos."""

import numpy as np
import pyarrow.parquet as pq
import pytest
from helpers import COLOURS, make_photos, picture, put
from PIL import Image

import vitkit
from vitkit.evaluation import similar
from vitkit.features.encoder import Encoder


@pytest.fixture
def image(tmp_path):
    picture(COLOURS["red"], 77).save(tmp_path / "image.png")
    return tmp_path / "image.png"


def vectors(model, images, file):
    table = pq.read_table(vitkit.embed(model, images, output=file).output).to_pydict()
    found = np.array(table["embedding"])
    return table["path"], found / np.linalg.norm(found, axis=1, keepdims=True)


def test_explain_shows_the_nearest_training_photos_without_encoding_them(cli, headed, image, tmp_path, monkeypatch):
    more = make_photos(tmp_path / "more", 20)  # The model was trained on the first 14 of each class.
    files, theirs = vectors(headed, [each for each in more.glob("*/*") if int(each.stem) < 14], tmp_path / "a.parquet")
    cosines = theirs @ vectors(headed, image, tmp_path / "b.parquet")[1][0]
    order = np.argsort(-cosines)
    expected = [*order[:3], next(i for i in order if "/blue/" in files[i])]

    monkeypatch.delattr(Encoder, "engine")
    command = "explain", headed, image, "--output", tmp_path / "map.png", "--overwrite", "--train-data", more
    found = cli(*command, "--label", "blue")["similar"]
    assert [each["file"] for each in found] == [files[i] for i in expected]
    assert [each["label"] for each in found] == ["red", "red", "red", "blue"]
    assert [each["similarity"] for each in found] == pytest.approx(cosines[expected], abs=1e-4)
    row = np.asarray(Image.open(tmp_path / "map.png"))[-130]
    assert [
        np.abs(row[x - 20 : x + 20].mean(0) - COLOURS[name]).max() < 30 for x, name in ((80, "red"), (560, "blue"))
    ] == [True] * 2
    assert "3. red (similarity" in cli(*command, text=True) and "4. " not in cli.out


def test_a_run_encodes_only_so_many(cli, trained, photos, image, tmp_path, monkeypatch):
    monkeypatch.setenv("VITKIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(similar, "MOST_ENCODED", 30)
    command = "explain", trained, image, "--output", tmp_path / "map.png", "--overwrite", "--train-data", photos
    cli(*command)
    assert "among 30 of the 42" in cli.err and vitkit.cache().images == 30
    cli(*command)
    assert "among" not in cli.err and vitkit.cache().images == 42


def test_training_data_is_checked_and_kept(cli, headed, photos, image, tmp_path):
    assert "goes with --report" in cli("evaluate", headed, photos, "--train-data", photos, fails=True)
    other = put(tmp_path / "other", "red/0.png", "red/1.png", "blue/0.png", "blue/1.png")
    command = "explain", headed, image, "--train-data", other, "--overwrite", "--output"
    assert "also an input" in cli(*command, other / "red/0.png", fails=True)
    (other / "red/1.png").write_bytes(b"cut")
    assert len(cli(*command, tmp_path / "map.png")["similar"]) == 3
    assert "none of the photos" in cli.err and "skipping" in cli.err
