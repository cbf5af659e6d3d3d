"""`--time-limit`, on a clock that only work moves. scripts/transfer.py times it on a real one."""

import json
import logging
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import COLOURS, assert_same_weights, marked, save_towers, tiny_model, weights
from PIL import Image

import vitkit
from vitkit import VitkitImageProcessor
from vitkit.features import backbones
from vitkit.features.encoder import Encoder
from vitkit.features.variant import Variant
from vitkit.heads.ridge import Ridge
from vitkit.heads.selection import FEW_MISTAKES
from vitkit.inference.engines.pytorch import TorchEngine
from vitkit.support.costs import BlockCosts
from vitkit.training.time_limit import search, trials, tuning


@pytest.fixture
def clock(monkeypatch, tmp_path, base):
    """An image of 16 px takes the default model a tenth of a second, and a step of tuning `clock.step`.

    That image stands for `clock.dearer` times its arithmetic, and the solver computes at the same rate.
    """

    class Clock:
        now, image, step, dearer = 0.0, 0.1, 0.05, 20_000  # about DINOv2-small

    def encode(engine, pixels):
        Clock.now += Clock.image * pixels[:, 0].size / 256
        return run(engine, pixels)

    def step(optimiser):
        Clock.now += Clock.step
        return update(optimiser)

    def decompose(ridge, features, *rest):
        """A Gram matrix, of features as wide as a real backbone's, and its eigenvectors."""
        rows, width = features.shape
        Clock.now += 0.1 * rows**2 * (64 * width + 20 * rows) / usual.cost
        solve(ridge, features, *rest)

    run, update, solve = TorchEngine.__call__, torch.optim.AdamW.step, Ridge.__init__
    usual, count = Variant.usual(str(base)), BlockCosts.multiply_adds
    monkeypatch.setattr(BlockCosts, "multiply_adds", lambda *args: Clock.dearer * count(*args))
    monkeypatch.setattr(Ridge, "__init__", decompose)
    monkeypatch.setattr(TorchEngine, "__call__", encode)
    monkeypatch.setattr(torch.optim.AdamW, "step", step)
    monkeypatch.setattr("time.monotonic", lambda: Clock.now)
    monkeypatch.setattr(trials, "FEW_MISTAKES", 0)
    monkeypatch.setenv("VITKIT_CACHE", str(tmp_path / "cache"))
    # Only the first two have a model in their folder.
    folders = [base, tmp_path / "weak", tmp_path / "large", tmp_path / "fine", tmp_path / "wide"]
    for folder in folders[2:]:
        folder.mkdir()
    rows = zip(backbones.BACKBONES, folders, strict=True)
    monkeypatch.setattr(backbones, "BACKBONES", [replace(row, id=str(folder), least_gib=0) for row, folder in rows])
    weak = tiny_model(0)
    weak.vit.encoder.embeddings.projection.weight.data.zero_()
    weak.save_pretrained(tmp_path / "weak")
    return Clock


@pytest.mark.parametrize(("minutes", "dearer"), [(0.35, 20_000), (0.8, 20_000), (12, 20_000), (1.6, 2)])
def test_it_ends_in_time_and_its_record_repeats_the_winner(clock, base, tmp_path, minutes, dearer):
    clock.dearer = dearer  # At 2, solving takes longer than encoding, and decides how many views fit.
    result = vitkit.train(marked(60), tmp_path / "m", time_limit=minutes)
    names = [trial["name"] for trial in result.metrics["tried"]]
    assert clock.now <= 60 * minutes and result.metrics["model"] == str(base) and result.accuracy > 0.8
    assert (len(names) == 1) == (minutes == 0.35) and any("tuned" in name for name in names) == (minutes == 12)
    again = vitkit.train(marked(60), tmp_path / "again", settings=result.output / "run.json")
    assert "tried" not in again.metrics
    assert_same_weights(weights(again.output), weights(result.output), 1e-3)
    assert vitkit.train(marked(60), tmp_path / "m", time_limit=minutes, resume=True).metrics["tried"]


def test_a_new_row_is_tried_and_the_first_is_the_default(clock, base, tmp_path):
    added = shutil.copytree(base, tmp_path / "added")
    backbones.BACKBONES.append(backbones.Backbone(str(added), backbones.Role.SMALL, robustness=0.5))
    assert vitkit.train(marked(60), tmp_path / "m", time_limit=1.5).metrics["model"] == str(added)
    assert vitkit.train(marked(60), tmp_path / "plain").metrics["model"] == str(base)


def test_a_tuned_winner_repeats_too(clock, tmp_path, monkeypatch):
    monkeypatch.setattr(tuning.Tuning, "_has_paid", lambda *_: True)
    monkeypatch.setattr("vitkit.training.run._did_harm", lambda *_: False)
    result = vitkit.train(marked(60), tmp_path / "m", time_limit=12)
    again = vitkit.train(marked(60), tmp_path / "again", settings=result.output / "run.json")
    assert result.metrics["method"] == "blocks"
    assert_same_weights(weights(again.output), weights(result.output))


def test_tuning_that_overruns_is_stopped(clock, tmp_path, caplog):
    clock.step = 30
    assert vitkit.train(marked(60), tmp_path / "m", time_limit=12).metrics["method"] == "head"
    assert clock.now <= 1.1 * 720 and "was stopped" in caplog.text


def test_too_little_time_for_all_the_images_is_said(clock, base, tmp_path, caplog):
    result = vitkit.train(marked(900), tmp_path / "m", model=base, time_limit=1)
    used = json.loads((result.output / "run.json").read_text())["settings"]["effort"]["most_images"]
    assert clock.now <= 60 and f"time for only {used} of the 900 images" in caplog.text
    assert result.metrics["count"] == used
    repeat = {"settings": result.output / "run.json", "overwrite": True}
    assert vitkit.train(marked(900), tmp_path / "again", **repeat).metrics["count"] == used
    assert vitkit.train(marked(700, 1), tmp_path / "again", **repeat).metrics["count"] == 700


def test_a_quicker_encoder_has_time_for_more_images(clock, base, tmp_path, monkeypatch):
    def quicker(encoder, images):
        clock.image = 0.04
        return Encoder(encoder.backbone, encoder.device)

    monkeypatch.setattr(Encoder, "suited_to", quicker)
    assert vitkit.train(marked(900), tmp_path / "m", model=base, time_limit=1).metrics["count"] > 750
    assert clock.now <= 60  # At the first rate, that is only 600 images.


def names_tried(rows, folder, minutes):
    shutil.rmtree(folder.parent / "cache", ignore_errors=True)
    return [trial["name"] for trial in vitkit.train(rows, folder, time_limit=minutes).metrics["tried"]]


def test_more_time_tries_all_that_less_time_does_and_more_images_keep_the_backbone(clock, base, tmp_path):
    short, long = (names_tried(marked(60), tmp_path / str(minutes), minutes) for minutes in (0.6, 12))
    assert len(short) > 1 and long[: len(short)] == short
    assert names_tried(marked(900), tmp_path / "many", 0.6) == short[:1] == [f"{base} at 16x16, whole"]


def test_nothing_less_sturdy_is_tried_where_there_are_few_mistakes(clock, photos, tmp_path, monkeypatch):
    monkeypatch.setattr(trials, "FEW_MISTAKES", FEW_MISTAKES)
    result = vitkit.train(photos, tmp_path / "m", time_limit=30)
    assert not any("weak" in trial["name"] or "tuned" in trial["name"] for trial in result.metrics["tried"])
    assert "close" in json.loads((result.output / "run.json").read_text())["settings"]["effort"]["views"]


@pytest.mark.parametrize(("robustness", "wins"), [(0.0, False), (0.5, True)])
def test_a_slower_model_must_earn_its_time_and_is_named_as_slower(
    clock, base, tmp_path, caplog, monkeypatch, robustness, wins
):
    monkeypatch.setattr(search, "_MORE_PIXELS", 1)
    slow = tiny_model(0, intermediate_size=640)  # The same function, with idle units.
    for name, tensor in weights(base).items():
        own = slow.get_parameter(name).data.zero_()
        own[tuple(map(slice, tensor.shape))] = tensor
    slow.save_pretrained(tmp_path / "large")
    backbones.BACKBONES[2] = replace(backbones.BACKBONES[2], robustness=robustness)
    with caplog.at_level(logging.INFO, "vitkit"):
        result = vitkit.train(marked(20), tmp_path / "m", time_limit=12)
    assert result.metrics["model"] == str(tmp_path / "large" if wins else base)
    assert (f"--model {base} --image-size 16 16 keeps to that speed" in caplog.text) == wins
    rates = {trial["name"].split(" at ")[0]: trial["images_per_second"] for trial in result.metrics["tried"]}
    assert rates[str(base)] == pytest.approx(10, rel=0.05)


@pytest.mark.parametrize("are_telling", [False, True])
def test_names_that_tell_the_classes_apart_become_the_prior(clock, photos, tmp_path, monkeypatch, are_telling):
    def directions(towers, tokenizer, classes):
        images = [next((photos / name).iterdir()) for name in classes]
        pooled = towers.get_image_features(VitkitImageProcessor(16)(images, "pt").pixel_values).pooler_output
        return F.normalize(pooled).roll(0 if are_telling else 1, 0)

    monkeypatch.setattr("vitkit.training.names._text_directions", directions)
    result = vitkit.train(photos, tmp_path / "m", model=save_towers(tmp_path / "towers", "siglip"), time_limit=12)
    assert json.loads((result.output / "run.json").read_text())["settings"]["effort"]["names"] == are_telling
    again = vitkit.train(photos, tmp_path / "again", settings=result.output / "run.json")
    assert_same_weights(weights(again.output), weights(result.output), 1e-3)
    assert result.classes == list(COLOURS) and result.accuracy == 1


def test_it_resumes_from_the_cache_after_a_kill(clock, tmp_path, monkeypatch):
    def kill(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(tuning.Tuning, "run", kill)
        vitkit.train(marked(60), tmp_path / "m", time_limit=12)
    tried = vitkit.train(marked(60), tmp_path / "m", time_limit=12, resume=True).metrics["tried"]
    assert [trial["seconds"] for trial in tried[:4]] == pytest.approx([0] * 4, abs=0.1)  # less than one image


@pytest.mark.parametrize("minutes", [1.5, 2, 3])
def test_one_larger_backbone_is_tried_and_waits_for_a_long_limit(clock, tmp_path, minutes):
    for name in "large", "fine":
        tiny_model(0, num_hidden_layers=3).save_pretrained(tmp_path / name)
    tried = vitkit.train(marked(60), tmp_path / "m", time_limit=minutes).metrics["tried"]
    larger = {Path(trial["name"].split(" at ")[0]).name for trial in tried} & {"large", "fine"}
    assert larger == {1.5: set(), 2: {"fine"}, 3: {"large"}}[minutes]


def painted(count):
    """Sound ones have one of a few colours, and the others any colour, which no linear head can tell."""
    rng = np.random.default_rng(0)
    palette = rng.integers(60, 200, (6, 3))
    colours = [rng.integers(60, 200, 3) if i % 2 else palette[i // 2 % 6] for i in range(count)]
    images = (Image.fromarray(rng.normal(colour, 2, (16, 16, 3)).astype(np.uint8)) for colour in colours)
    return list(zip(images, ["sound", "off"] * count, strict=False))


@pytest.mark.parametrize("options", [{}, {"balance_classes": True}])
def test_of_two_classes_one_may_win_as_the_normal_one(clock, base, tmp_path, options):
    shutil.copytree(base, tmp_path / "weak", dirs_exist_ok=True)
    result = vitkit.train(painted(80), tmp_path / "m", time_limit=5, **options)
    assert json.loads((result.output / "config.json").read_text()).get("normal_label") == (None if options else "sound")
    again = vitkit.train(painted(80), tmp_path / "again", settings=result.output / "run.json")
    assert_same_weights(weights(again.output), weights(result.output), 1e-3)
    assert vitkit.train(painted(80), tmp_path / "m", time_limit=5, resume=True, **options).method == result.method
