"""Statuses and drift, for each way to make a model."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import COLOURS, picture

import vitkit
from vitkit import Classifier
from vitkit.inference.training_set import TrainingSet, abstainer_of, write_published


def save(folder, count, gain):
    for i in range(count):
        name, colour = list(COLOURS.items())[i % 3]
        (folder / name).mkdir(parents=True, exist_ok=True)
        picture(gain * np.array(colour), 7000 + i).save(folder / name / f"{i}.png")
    return folder


@pytest.mark.parametrize("how", ["head", "blocks", "full", "pushed", "calibrated", "multi-label"])
def test_darker_photos_are_not_sure_and_drift(how, photos, base, tmp_path):
    data = save(tmp_path / "train", 90, 1.0)
    if how == "multi-label":
        data = [
            (file, [file.parent.name, *(["warm"] if "red" in file.parent.name else [])]) for file in data.glob("*/*")
        ]
    model = vitkit.train(data, tmp_path / "m", model=base, method=how if how in ("blocks", "full") else "head").output
    if how == "pushed":
        write_published(model, model / "training_set.safetensors", model / "model.safetensors")
        assert len(abstainer_of(model).region.means) == 3
    if how == "calibrated":
        (model / "training_set.safetensors").unlink()
        vitkit.calibrate(model, data)
    usual, darker = vitkit.predict(model, photos), vitkit.predict(model, save(tmp_path / "dark", 30, 0.75))
    assert (usual.drift, darker.drift) == (False, True)
    assert [each["status"] for each in usual].count("sure") > 0.5 * len(usual)
    assert [each["status"] for each in darker].count("sure") <= 3


def test_the_commands_say_what_to_do_about_drift(cli, headed, photos, tmp_path):
    dark = save(tmp_path / "dark", 30, 0.75)
    assert "(un" in cli("predict", headed, dark, text=True)
    assert f"vitkit train {photos} --unlabelled {dark} --settings {headed}/run.json --output adapted" in cli.err
    assert cli("evaluate", headed, dark)["drift"] is True
    assert cli("evaluate", headed, save(tmp_path / "usual", 30, 1.0))["drift"] is False
    assert "status" not in cli("predict", headed, dark, "--no-abstain")[0]
    (dark / "blue/0.png").unlink()
    assert vitkit.predict(headed, dark).drift is False


def test_a_stored_model_keeps_its_thresholds_and_gains_drift_from_calibrate(photos, tmp_path):
    (stored,) = (Path(__file__).parents[1] / "format_2").rglob("training_set.safetensors")
    model = shutil.copytree(stored.parent, tmp_path / "m")
    known, labels = TrainingSet.of_model(model), Classifier(model).labels
    assert known.abstainer.out_of_distribution is None and known.knows_images
    before = vitkit.predict(model, photos)
    assert before.drift is False and all("status" in each for each in before)
    vitkit.calibrate(model, [(each["path"], label) for each, label in zip(before, before.labels, strict=True)])
    assert abstainer_of(model).out_of_distribution.usual.shape == (len(labels), 2)
    assert vitkit.predict(model, photos).labels == before.labels
