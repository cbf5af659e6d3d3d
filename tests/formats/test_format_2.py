"""tests/format_2/ is what commit 1dce8e4 made, less its code and chart, and that commit's answers. It never changes.

The command was `vitkit train photos --model base --output model --seed 3`, on the images of `marked(60)`.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import assert_same_weights, marked, weights

import vitkit
from vitkit import ViTForImageClassification
from vitkit.formats.opening import open_model

STORED = Path(__file__).parents[1] / "format_2"
ANSWERS = json.loads((STORED / "answers.json").read_text())
IMAGES = [STORED / "images" / name for name in ANSWERS]


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(STORED / "model", tmp_path / "model")


def assert_same_logits(folder, tolerance=1e-4):
    whole = ViTForImageClassification.from_pretrained(folder)
    pixels = whole.image_processor(IMAGES, return_tensors="pt").pixel_values
    expected = torch.tensor([answer["logits"] for answer in ANSWERS.values()])
    for model in whole, open_model(folder):
        assert model.config.summary_head and model.config.labels == ["clean", "marked"]
        torch.testing.assert_close(model(pixels).logits, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("is_refreshed", [False, True])
def test_it_gives_its_logits_and_statuses(cli, folder, is_refreshed):
    if is_refreshed:
        cli("refresh", folder)
    assert_same_logits(folder)
    statuses = [record["status"] for record in cli("predict", folder, *IMAGES, "--abstain")]
    assert statuses == [answer["status"] for answer in ANSWERS.values()]
    assert set(statuses) == {"sure", "unsure", "unknown"}


def test_its_settings_repeat_the_run(cli, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(folder, "base")  # The backbone was frozen, so it is the base's.
    for i, (image, label) in enumerate(marked(60)):
        Path("photos", label).mkdir(parents=True, exist_ok=True)
        image.save(f"photos/{label}/{i}.png")
    results = cli("train", "--settings", folder / "run.json", "--output", "again")
    old, new = (json.loads(Path(each, "run.json").read_text()) for each in (folder, "again"))
    assert (new["settings"]["seed"], new["data"]["train_images"]) == (3, 60)
    assert results["accuracy"] == pytest.approx(old["results"]["accuracy"], abs=0.06)
    assert_same_weights(weights(Path("again")), weights(vitkit.train("photos", "now", model="base", seed=3).output))
