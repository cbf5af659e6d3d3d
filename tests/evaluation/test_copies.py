"""A model knows its training photos when they come back as other files."""

import shutil

import numpy as np
import pytest
from helpers import scene
from PIL import Image
from safetensors.torch import load_file, save_file

import vitkit
from vitkit.data.duplicates.fingerprints import are_copies, fingerprints_of
from vitkit.data.duplicates.sketches import Sketch

CHANGES = (
    lambda image: image,
    lambda image: image.resize((70, 90)),
    lambda image: image.transpose(Image.Transpose.ROTATE_90),
    lambda image: image.transpose(Image.Transpose.FLIP_LEFT_RIGHT),
)


def write(folder, seeds, suffix, changes=CHANGES[:1]):
    for seed in seeds:
        (folder / "ab"[seed % 2]).mkdir(parents=True, exist_ok=True)
        changes[seed // 2 % len(changes)](scene(seed)).save(folder / "ab"[seed % 2] / f"{seed}{suffix}", quality=60)
    return folder


@pytest.fixture(scope="module")
def model(tmp_path_factory, base):
    root = tmp_path_factory.mktemp("copies")
    return vitkit.train(write(root / "photos", range(24), ".png"), root / "model", model=base).output


@pytest.fixture
def mixed(tmp_path):
    return write(write(tmp_path / "test", range(16), ".jpg", CHANGES), range(100, 124), ".jpg")


def test_they_are_not_scored(cli, model, headed, mixed, tmp_path):
    scores = cli("evaluate", model, mixed)
    assert (scores["count"], scores["left_out"]["copies"]) == (24, 16) and "16 of these 40" in cli.err
    assert cli("calibrate", model, mixed, "--output", tmp_path / "calibrated")["count"] == 24
    assert cli("evaluate", tmp_path / "calibrated", mixed)["count"] == 24
    other = vitkit.train(write(tmp_path / "more", range(200, 212), ".png"), tmp_path / "other", model=headed).output
    assert cli("evaluate", other, mixed, "--against", model)["count"] == 24
    optimized = cli("optimize", model, mixed, "--max-drop", 0, "--time-limit", 0.01, "--output", tmp_path / "fast")
    assert optimized["judged_on"] == "new" and "by the 24 images" in cli.err


def test_a_folder_of_nothing_else_says_so(cli, model, tmp_path):
    text = cli("evaluate", model, write(tmp_path, range(12), ".jpg", CHANGES), text=True)
    assert "copies of them, so the score is too high" in text


def test_a_model_with_no_fingerprints_looks_where_its_photos_were(cli, model, mixed, tmp_path):
    file = shutil.copytree(model, tmp_path / "old") / "training_set.safetensors"
    save_file({name: each.clone() for name, each in load_file(file).items() if name != "fingerprints"}, file)
    assert cli("evaluate", file.parent, mixed)["count"] == 24


def test_only_they_are_called_training_photos(cli, model, mixed, tmp_path):
    strangers, image = write(tmp_path / "strangers", range(300, 308), ".png"), next(mixed.glob("a/100*"))
    explain = "explain", model, image, "--output", tmp_path / "map.png", "--overwrite", "--train-data"
    assert "Similar training photos" in cli(*explain, mixed, text=True) and "100.jpg" not in cli.out
    assert "Similar photos, not known as training photos" in cli(*explain, strangers, text=True)
    cli("evaluate", model, mixed, "--report", tmp_path / "report.html", "--train-data", strangers)
    assert "8 photos that the model is not known to have learnt from" in (tmp_path / "report.html").read_text()


def test_other_photos_from_a_fixed_camera_are_no_copies():
    def shot(seed):
        pixels = np.asarray(scene(0)) + np.random.default_rng(seed).normal(0, 3, (128, 128, 3))
        pixels[seed : seed + 4, 60:64] = 0
        return Sketch.of(Image.fromarray(pixels.clip(0, 255).astype(np.uint8)))

    assert not are_copies(list(map(shot, range(40, 80))), fingerprints_of(list(map(shot, range(40))))).any()


def test_a_lookalike_with_detail_of_its_own_is_no_copy():
    originals = fingerprints_of([Sketch.of(scene(seed)) for seed in range(20)])
    lookalikes = [Sketch.of(Image.blend(scene(seed), scene(seed + 100), 0.35)) for seed in range(20)]
    assert not are_copies(lookalikes, originals).any()
