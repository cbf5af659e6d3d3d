"""`full` and `lora` learn from the images that they hold out, but only after scoring by them."""

import json

import numpy as np
import pytest
from helpers import assert_same_weights, make_photos, picture, weights

from vitkit.data.holdout import held_out_indices
from vitkit.data.options import ReadOptions
from vitkit.data.sources import load_data
from vitkit.training.methods import fine_tune

PURPLE = 200, 40, 220


@pytest.fixture
def photos_with_a_secret(tmp_path):
    """Purple counts as green, and only the held-out images show that."""
    photos = make_photos(tmp_path / "photos", 40)
    train = load_data(photos, ReadOptions()).splits["train"]
    for index in held_out_indices(train, np.arange(len(train)), seed=0):
        if train.labels[index] == ("green",):
            picture(PURPLE, index).save(train.image(index))
    picture(PURPLE, 999).save(tmp_path / "purple.png")
    return photos


@pytest.mark.parametrize("method", ["full", "lora"])
def test_what_only_held_out_images_show_is_learnt_and_not_scored(cli, photos_with_a_secret, base, tmp_path, method):
    out, flags = tmp_path / "out", ("--method", method, "--learning-rate", 2e-3, "--seed", 0)
    result = cli("train", photos_with_a_secret, "--model", base, *flags, "--output", out)
    assert (result["count"], result["accuracy"]) == (18, pytest.approx(2 / 3))
    assert cli("predict", out, tmp_path / "purple.png")[0]["predictions"][0]["label"] == "green"
    evaluation = cli("evaluate", out, photos_with_a_secret)
    assert evaluation["trained_on"] == 120 and evaluation["accuracy"] > 0.95
    assert "trained on 120 images" in (out / "README.md").read_text()


@pytest.mark.parametrize("method", ["full", "lora"])
def test_a_run_stopped_in_the_closing_phase_ends_as_an_unbroken_one(
    cli, photos, base, trained, tmp_path, monkeypatch, method
):
    def stop(*_):
        raise OSError("the power is cut")

    command = "train", photos, "--model", base, "--method", method, "--epochs", 2, "--teacher", trained
    command += "--unlabelled", photos / "red", "--output"
    with monkeypatch.context() as patch:
        patch.setattr(fine_tune, "_close", stop)
        assert "power" in cli(*command, tmp_path / "out", fails=True)
    cli(*command, tmp_path / "out", "--resume")
    cli(*command, tmp_path / "unbroken")
    assert_same_weights(weights(tmp_path / "out"), weights(tmp_path / "unbroken"))
    resumed, unbroken = (json.loads((tmp_path / name / "run.json").read_text()) for name in ("out", "unbroken"))
    assert resumed["results"] | {"output": ""} == unbroken["results"] | {"output": ""}
