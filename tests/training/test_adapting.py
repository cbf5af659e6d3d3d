"""`train --unlabelled` with no teacher, from the warning about drift to the adapted model."""

import json
import shlex

import numpy as np
import pytest
from helpers import picture

import vitkit

SHADES = {"dusk": (110, 120, 130), "moss": (120, 135, 110), "rust": (135, 115, 115)}
TINT = np.array([22, -8, -14])


def save(folder, count, first_seed, tint=0, names=tuple(SHADES)):
    for i in range(count):
        name = names[i % len(names)]
        (folder / name).mkdir(parents=True, exist_ok=True)
        picture(SHADES[name] + tint * TINT, first_seed + i).save(folder / name / f"{i}.png")
    return folder


@pytest.fixture(scope="module")
def desk(tmp_path_factory, base):
    desk = tmp_path_factory.mktemp("adapting")
    for name, count, seed, tint in ("old", 60, 0, 0), ("new", 90, 100, 1), ("later", 90, 200, 1), ("usual", 60, 300, 0):
        save(desk / name, count, seed, tint)
    vitkit.train(desk / "old", desk / "model", model=base)
    return desk


def test_the_command_in_the_warning_wins_back_the_new_photos(cli, desk, base, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cli("predict", desk / "model", desk / "new")
    command = shlex.split(cli.err.partition("adapt it: vitkit ")[2].splitlines()[0])
    said = cli(*command, text=True)
    assert "adapted to 90 unlabelled photos" in said and "cannot be known" in said and "a few labels" in said
    assert "adapted to 90 images with no labels" in (tmp_path / "adapted/README.md").read_text()

    before, after = (vitkit.evaluate(model, desk / "later").accuracy for model in (desk / "model", "adapted"))
    assert before < 0.7 and after > 0.9
    printed = [
        json.loads((each / "run.json").read_text())["results"] for each in (desk / "model", tmp_path / "adapted")
    ]
    assert printed[1]["accuracy"] <= printed[0]["accuracy"]
    assert printed[1]["accuracy"] == pytest.approx(vitkit.evaluate("adapted", desk / "usual").accuracy, abs=0.1)
    sure = [each for each in cli("predict", "adapted", desk / "later") if each["status"] == "sure"]
    assert all(f"/{each['predictions'][0]['label']}/" in each["path"] for each in sure)
    cli("predict", "adapted", save(tmp_path / "other", 30, 500, -3))
    assert "train on both" in cli.err and "--unlabelled" not in cli.err


def test_one_class_leaves_the_model_as_it_is_and_says_so(cli, desk, base, tmp_path):
    one = save(tmp_path / "one", 40, 400, 1, ["moss"])
    result = cli("train", desk / "old", "--model", base, "--unlabelled", one, "--output", tmp_path / "model")
    assert "adapted_to" not in result and "mostly of one class" in cli.err
    assert (tmp_path / "model/model.safetensors").read_bytes() == (desk / "model/model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("flags", "adapted_to"), [([], 90), (["--time-limit", 1], 90), (["--epochs", 1, "--method", "full"], None)]
)
def test_a_manifest_brings_the_photos_that_were_left_unlabelled(cli, desk, base, tmp_path, flags, adapted_to):
    rows = [{"file": str(file), "label": [file.parent.name], "review": "unchecked"} for file in desk.glob("old/*/*")]
    left = [*desk.glob("new/*/*"), desk / "gone.png", desk / "old/moss/1.png"]
    rows += [{"file": str(file), "label": None, "review": "unlabelled"} for file in left]
    (manifest := tmp_path / "reviewed.jsonl").write_text("\n".join(map(json.dumps, rows)))
    result = cli("train", manifest, "--model", base, "--output", tmp_path / "model", *flags)
    assert result.get("adapted_to") == adapted_to and result["classes"] == list(SHADES)
    assert adapted_to is None or vitkit.evaluate(tmp_path / "model", desk / "later").accuracy > 0.9


def test_what_cannot_be_adapted_is_refused(desk, base, tmp_path):
    tags = [(file, [file.parent.name, "any"]) for file in desk.glob("old/*/*")]
    with pytest.raises(ValueError, match="one class an image"):
        vitkit.train(tags, tmp_path, model=base, unlabelled=desk / "new")
    with pytest.raises(ValueError, match="this run's method is full"):
        vitkit.train(desk / "old", tmp_path, model=base, unlabelled=desk / "new", method="full")
