"""Tuning starts from the default head, and never ends below it; and the backbone suits the images."""

import json

import pytest
import torch
from helpers import marked, picture, tiny_model, weights

import vitkit
from vitkit.features import backbones
from vitkit.features.backbones import Backbone, Role
from vitkit.training.objective import training_loss


@pytest.fixture(scope="module")
def siglip(tmp_path_factory):
    tiny_model(pooling="attention", use_cls_token=False, num_hidden_layers=4).save_pretrained(
        folder := tmp_path_factory.mktemp("siglip")
    )
    return folder


def assert_tuned_under_the_head(tuned, head):
    before, after = weights(head.output), weights(tuned.output)
    assert before.keys() == after.keys()
    assert torch.equal(before["patch_scorer.weight"], after["patch_scorer.weight"])
    directions = (each["classifier.weight"].flatten() for each in (before, after))
    assert torch.cosine_similarity(*directions, dim=0) > 0.9999
    assert not torch.equal(*(each["vit.encoder.blocks.3.fc1.weight"] for each in (before, after)))


@pytest.mark.parametrize("method", ["blocks", "full", "lora"])
def test_a_run_that_does_harm_saves_the_default_head(method, siglip, tmp_path, caplog, monkeypatch):
    for module in "methods.blocks", "loop.trainer":  # It learns the wrong answers.
        monkeypatch.setattr(f"vitkit.training.{module}.training_loss", lambda *given: -training_loss(*given))
    options = {"model": siglip, "method": method, "epochs": 1, "learning_rate": 0.02, "flip": False}
    head = vitkit.train(marked(160), tmp_path / "head", model=siglip)
    tuned = vitkit.train(marked(160), tmp_path / "tuned", **options)
    assert "tuning took the accuracy" in caplog.text and (tuned.method, tuned.accuracy) == ("head", head.accuracy)
    assert len(list(tuned.output.glob("checkpoint-*"))) == (method != "blocks")
    torch.testing.assert_close(weights(tuned.output), weights(head.output))
    assert vitkit.train(marked(160), tmp_path / "tuned", resume=True, **options).method == "head"


def test_harm_in_the_closing_phase_counts_too(siglip, tmp_path, monkeypatch):
    def ruin(job, tuned, phase):
        tuned.vit.encoder.embeddings.projection.weight.data.zero_()
        return tuned

    monkeypatch.setattr("vitkit.training.methods.fine_tune._close", ruin)
    options = {"model": siglip, "method": "full", "epochs": 1, "learning_rate": 1e-7, "flip": False}
    options["recipe"] = {"base": "gentle", "head_boost": 1.0}
    assert vitkit.train(marked(80), tmp_path / "tuned", **options).method == "head"


@pytest.mark.parametrize("method", ["full", "lora"])
def test_a_frozen_head_ends_as_the_default_one_of_every_image(method, siglip, tmp_path):
    options = {"method": method, "epochs": 1, "learning_rate": 1e-6, "flip": False}
    head = vitkit.train(marked(120), tmp_path / "head", model=siglip)
    tuned = vitkit.train(marked(120), tmp_path / "tuned", model=siglip, **options)
    assert tuned.method == method
    assert_tuned_under_the_head(tuned, head)


@pytest.mark.parametrize("method", ["blocks", "full", "lora"])
def test_siglip_is_tuned_under_the_default_head(method, siglip, tmp_path):
    data = {"train": marked(120), "validation": marked(40, 1)}
    rows = [(image, label, split) for split, pairs in data.items() for image, label in pairs]
    for number, (image, label, split) in enumerate(rows):
        (folder := tmp_path / "photos" / split / label).mkdir(parents=True, exist_ok=True)
        image.save(folder / f"{number}.png")
    head = vitkit.train(tmp_path / "photos", tmp_path / "head", model=siglip)
    options = {"method": method, "epochs": 2, "learning_rate": 1e-6, "flip": False}
    tuned = vitkit.train(tmp_path / "photos", tmp_path / "tuned", model=siglip, **options)
    assert tuned.method == method and tuned.accuracy >= head.accuracy
    assert_tuned_under_the_head(tuned, head)


def test_a_random_head_is_never_frozen(tmp_path):
    with pytest.raises(ValueError, match="head_boost 0 freezes the head"):
        vitkit.train(marked(20), tmp_path / "model", model="vit-pico-28", recipe="gentle")


@pytest.mark.parametrize(("suffix", "side", "is_small"), [("jpg", 32, True), ("png", 32, False), ("jpg", 64, False)])
def test_jpeg_thumbnails_get_the_small_backbone(suffix, side, is_small, siglip, base, tmp_path, monkeypatch):
    monkeypatch.setattr(backbones, "BACKBONES", [Backbone(str(siglip), Role.DEFAULT), Backbone(str(base), Role.SMALL)])
    for number in range(12):
        (folder := tmp_path / "photos" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        picture((200 * (number % 2), 90, 90), number, (side, side)).save(folder / f"{number}.{suffix}")
    result = vitkit.train(tmp_path / "photos", tmp_path / "model")
    assert json.loads((result.output / "run.json").read_text())["settings"]["model"] == str(
        base if is_small else siglip
    )
