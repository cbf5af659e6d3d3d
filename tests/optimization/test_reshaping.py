"""Fewer blocks and pixels, the small student, and the time limit."""

import itertools
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import COLOURS, make_photos, picture, tiny_model
from PIL import Image
from transformers import pipeline

import vitkit
from vitkit import Classifier
from vitkit.data.preparation import prepare
from vitkit.data.sources import load_data
from vitkit.features import backbones
from vitkit.features.encoder import Encoder
from vitkit.inference.engines.pytorch import TorchEngine
from vitkit.inference.training_set import TrainingSet
from vitkit.optimization import reshaping, search
from vitkit.optimization.runner import Runner, Timing
from vitkit.training.time_limit.clock import Clock

RATE = Runner.rate


@pytest.fixture(autouse=True)
def only_shapes(monkeypatch):
    """Fewer weights are faster."""

    def race(runner, exact):
        ratio = exact.model.vit.num_parameters() / runner.model.vit.num_parameters()
        return Timing(100 * ratio, (ratio, ratio), ratio * (1 + (runner.precision == "int8")), ratio > 1)

    monkeypatch.setattr(search, "lower_precisions", lambda *_: [])
    monkeypatch.setattr(search, "race", race)
    monkeypatch.setattr(Runner, "rate", lambda _: 100_000)


@pytest.fixture
def small(monkeypatch, tmp_path):
    """The folder that stands for the small backbone."""
    folder = tmp_path / "secret-small"
    tiny_model(0, hidden_size=16, num_hidden_layers=1).save_pretrained(folder)
    (folder / "README.md").write_text("---\nlicense: apache-2.0\nbase_model: small/origin\n---\n")
    monkeypatch.setattr(backbones, "BACKBONES", [backbones.Backbone(str(folder), backbones.Role.SMALL)])
    monkeypatch.setattr(reshaping, "_STUDENT_FROM", 0)
    monkeypatch.setattr(reshaping, "_SIDE", 1)
    return folder


@pytest.mark.parametrize(("depths", "blocks", "side"), [(reshaping._DEPTHS, 2, 32), ((), 4, 28)])
def test_an_easy_task_gets_a_smaller_model_that_loads_anywhere(cli, tmp_path, monkeypatch, depths, blocks, side):
    monkeypatch.setattr(reshaping, "_DEPTHS", depths)
    unseen = make_photos(tmp_path / "photos", 40)
    tiny_model(0.02, image_size=32, num_hidden_layers=4, pooling="cls_mean").save_pretrained(tmp_path / "base")
    cli("train", unseen, "--model", tmp_path / "base", "--output", tmp_path / "model")
    monkeypatch.setattr(search, "lower_precisions", lambda *_: ["int8"])
    result = cli("optimize", tmp_path / "model", unseen, "--max-drop", 20, "--output", tmp_path / "out")
    assert result["chosen"] == f"{blocks} blocks at {side}x{side}, int8"
    assert (result["blocks"], result["image_size"], result["images"]) == (blocks, [side, side], 120)
    new = picture(COLOURS["red"], 77_777)
    (answer,) = Classifier(tmp_path / "out", precision="fp32").predict(new, abstain=True)
    assert answer["predictions"][0]["label"] == "red" and answer["status"] != "unknown"
    assert Classifier(tmp_path / "out").predict(new)[0][0] == pytest.approx(answer["predictions"][0], abs=0.02)
    stock = pipeline("image-classification", str(tmp_path / "out"), trust_remote_code=True)(new)
    assert stock[0] == pytest.approx(answer["predictions"][0], abs=1e-5)


def test_the_whole_model_in_int8_can_beat_a_cheaper_shape_that_fits_only_in_bf16(
    cli, headed, photos, tmp_path, monkeypatch
):
    def race(runner, exact):
        is_cheaper = runner.model is not exact.model
        speedup = {"fp32": 1, "bf16": 1.8, "int8": 3}[runner.precision] * (1.5 if is_cheaper else 1)
        return Timing(speedup, (speedup, speedup), speedup, speedup > 1)

    def judged(self, candidate, runner):
        fits = not (candidate.shape.name and candidate.precision == "int8")
        return replace(judge(self, candidate, runner), fits=fits)

    judge = search.BudgetSearch._judged
    monkeypatch.setattr(search.BudgetSearch, "_judged", judged)
    monkeypatch.setattr(search, "race", race)
    monkeypatch.setattr(search, "lower_precisions", lambda *_: ["int8", "bf16"])
    result = cli("optimize", headed, photos, "--max-drop", 20, "--output", tmp_path / "out")
    assert result["chosen"] == "int8" and result["candidates"][-2]["name"].endswith(", bf16")


@pytest.mark.parametrize("pooling", ["cls", "cls_mean", "attention"])
def test_fewer_blocks_have_the_features_that_encoding_would_give(photos, pooling):
    images, cpu = prepare(load_data(photos), compared=()).splits["train"], torch.device("cpu")
    whole, cut = (tiny_model(num_hidden_layers=3, pooling=pooling, use_cls_token="cls" in pooling) for _ in range(2))
    cut.config.pooling = pooling.replace("attention", "mean")
    del cut.vit.encoder.blocks[2:]
    cut.config.num_hidden_layers = 2
    derived, encoded = reshaping.first_blocks(Encoder(whole, cpu), 2).encode(images), Encoder(cut, cpu).encode(images)
    torch.testing.assert_close(vars(derived), vars(encoded), atol=1e-3, rtol=0)


def test_the_student_is_a_whole_model_under_its_own_licence(cli, small, headed, photos, tmp_path):
    out = tmp_path / "out"
    result = cli("optimize", headed, photos, "--max-drop", 20, "--output", out)
    assert result["student"] and result["chosen"] == "small student, 1 blocks at 16x16, fp32"
    assert result["shapes"][0]["fits"] and result["shapes"][0]["drop_elsewhere"] <= 20
    assert json.loads((out / "config.json").read_text())["hidden_size"] == 16
    for name, colour in COLOURS.items():
        (answer,) = Classifier(out).predict(picture(colour, 77_777), abstain=True)
        assert answer["predictions"][0]["label"] == name and answer["predictions"][0]["score"] > 0.8
    assert Classifier(out).predict(picture((250, 250, 0), 1), abstain=True)[0]["status"] != "sure"
    assert set(TrainingSet.of_model(out).digests) == set(TrainingSet.of_model(headed).digests)
    card = (out / "README.md").read_text()
    assert "license: apache-2.0" in card and "base_model: small/origin" in card and "some/origin" not in card
    assert not any(b"secret" in file.read_bytes() for file in out.iterdir())


def test_no_student_forgets_a_class(cli, small, headed, tmp_path):
    data = make_photos(tmp_path / "data", 40, names=("blue", "green"))
    result = cli("optimize", headed, data, "--max-drop", 50, "--output", tmp_path / "out")
    assert not result["student"] and not result["shapes"]


def test_no_shape_is_tried_on_images_that_are_too_few_to_vouch_for_it(cli, small, headed, photos, tmp_path):
    result = cli("optimize", headed, photos, "--max-drop", 3, "--output", tmp_path / "out")
    assert result["chosen"] == "exact" and not result["shapes"]


def test_a_backbone_out_of_reach_costs_one_line(cli, small, headed, photos, tmp_path):
    shutil.rmtree(small)
    result = cli("optimize", headed, photos, "--max-drop", 20, "--output", tmp_path / "out")
    assert not result["student"] and cli.err.count("small student is left out") == 1
    assert len(cli("predict", tmp_path / "out", photos)) == 42


def test_a_student_that_knows_only_the_scene_is_turned_down(cli, small, base, tmp_path, monkeypatch):
    """The class is the colour. This student is blind to that, and tells the photos apart by each scene's texture."""
    blind = tiny_model(0, num_hidden_layers=1, pooling="mean")
    weight = blind.vit.encoder.embeddings.projection.weight.data
    weight -= weight.view(32, 3, 16).mean(2, keepdim=True).expand(-1, -1, 16).reshape_as(weight)
    weight *= 20
    blind.save_pretrained(small)
    rng = np.random.default_rng(0)
    for name, colour in COLOURS.items():
        (tmp_path / "photos" / name).mkdir(parents=True)
        for scene in range(4):
            texture = np.tile(rng.normal(0, 14, (4, 4, 3)), (4, 4, 1))
            for i in range(8):
                pixels = colour + texture + rng.normal(0, 14, (16, 16, 3))
                Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(tmp_path / f"photos/{name}/{scene}{i}.png")
    model = vitkit.train(tmp_path / "photos", tmp_path / "model", model=base).output
    monkeypatch.setattr(reshaping, "_DEPTHS", (1,))
    command = "optimize", model, tmp_path / "photos", "--max-drop", 10, "--output", tmp_path / "out", "--overwrite"
    assert not cli(*command)["student"]
    monkeypatch.setattr(reshaping, "accuracy_elsewhere", lambda *_: 0)
    assert cli(*command)["student"]  # The left-out photos alone would have let it through.


@pytest.mark.parametrize(("minutes", "is_partial"), [(1, True), (3, False)])
def test_the_time_limit_holds_with_nothing_in_the_cache(cli, small, base, tmp_path, monkeypatch, minutes, is_partial):
    data = make_photos(tmp_path / "data", 60)
    model = vitkit.train(data, tmp_path / "model", model=base).output
    now, run = [0.0], TorchEngine.__call__

    def slowly(engine, pixels):
        now[0] += 0.25 * len(pixels) * engine.model.config.num_hidden_layers * engine.model.config.hidden_size / 64
        return run(engine, pixels)

    monkeypatch.setenv("VITKIT_CACHE", str(tmp_path / "empty"))
    monkeypatch.setattr(TorchEngine, "__call__", slowly)
    monkeypatch.setattr("vitkit.inference.engines.pytorch.usual_batch_size", lambda *_: 4)
    monkeypatch.setattr("time.monotonic", lambda: now[0])
    monkeypatch.setattr("time.perf_counter", lambda: now[0])
    monkeypatch.setattr(Clock, "solving", lambda *_: 0)
    monkeypatch.setattr(search, "lower_precisions", lambda *_: ["bf16"])
    monkeypatch.setattr(Runner, "rate", RATE)
    speedups = itertools.count(1)
    monkeypatch.setattr(search, "race", lambda *_: Timing(4, (4, 4), next(speedups), faster=True))
    result = cli("optimize", model, data, "--max-drop", 20, "--time-limit", minutes, "--output", tmp_path / "out")
    assert now[0] <= 60 * minutes and result["judged_on"] == "left out" and result["student"] != is_partial
    assert ("and the head stays as it is" in cli.err) == is_partial
