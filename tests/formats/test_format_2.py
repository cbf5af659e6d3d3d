"""tests/format_2/ is what commit 1dce8e4 made, less its code and chart, and that commit's answers. It never changes.

The command was `vitkit train photos --model base --output model --seed 3`, on the images of `marked(60)`.
further/ holds what commit b8e9fd1 made of that model: two adapters, and a checkpoint of `VitkitTrainer`.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import assert_same_weights, marked, weights
from transformers import TrainingArguments

import vitkit
from vitkit import ViTForImageClassification, VitkitTrainer
from vitkit.formats.opening import open_model

STORED = Path(__file__).parents[1] / "format_2"
FURTHER = STORED / "further"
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
    assert not new["settings"]["finds_occasions"]  # These are its own photos.


@pytest.mark.parametrize("adapter", ["adapter", "adapter_of_both_heads"])
@pytest.mark.parametrize("merge", [False, True])
def test_its_adapters_give_their_logits(folder, monkeypatch, adapter, merge):
    monkeypatch.chdir(folder.parent)
    model = ViTForImageClassification.from_pretrained(FURTHER / adapter, merge_adapter=merge)
    assert_further_logits(model, adapter)


def test_a_trainers_checkpoint_of_it_resumes(folder, tmp_path):
    schedule = {"max_steps": 4, "learning_rate": 1e-3, "per_device_train_batch_size": 4}
    args = TrainingArguments(tmp_path / "run", **schedule, report_to=[], use_cpu=True)
    model, recipe = ViTForImageClassification.from_pretrained(folder), {"base": "fine-tune", "flip": False}
    VitkitTrainer(model, args, train_dataset=marked(8), recipe=recipe).train(str(FURTHER / "checkpoint-2"))
    assert_further_logits(model.eval(), "resumed", tolerance=2e-3)


def assert_further_logits(model, name, tolerance=1e-4):
    expected = torch.tensor(json.loads((FURTHER / "logits.json").read_text())[name])
    logits = model(**model.image_processor(IMAGES, return_tensors="pt")).logits
    torch.testing.assert_close(logits, expected, atol=tolerance, rtol=tolerance)


def test_its_plain_head_is_kept(folder):
    stored, plain = weights(folder), ViTForImageClassification.from_pretrained(folder, summary_head=False)
    assert torch.equal(plain.classifier.weight, stored["classifier.weight"]) and not plain.was_given_new_head
