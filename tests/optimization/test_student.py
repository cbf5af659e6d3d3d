"""The small student, the guard against a change of scene, and the time limit."""

import itertools
import json
import shutil
import time
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import COLOURS, make_photos, picture, tiny_model
from PIL import Image
from vitkit.features.ridge import Problem, solve, unit_gain

import vitkit
from vitkit import Classifier
from vitkit.architecture import Task
from vitkit.data.options import ReadOptions
from vitkit.features import backbones
from vitkit.inference.engines.pytorch import TorchEngine
from vitkit.inference.training_set import TrainingSet
from vitkit.optimization import candidates, original, reshaping, search, student
from vitkit.optimization.comparison import Reference
from vitkit.optimization.scenes import distant_answers, loss_elsewhere
from vitkit.optimization.validation import ValidationOptions, choose_validation_set
from vitkit.training.time_limit.clock import Clock

CPU = torch.device("cpu")


@pytest.fixture
def small(monkeypatch, tmp_path):
    """The folder that stands for the small backbone. Only shapes are tried, and fewer weights are faster."""
    folder = tmp_path / "secret-small"
    tiny_model(0, hidden_size=16, num_hidden_layers=1).save_pretrained(folder)
    (folder / "README.md").write_text("---\nlicense: apache-2.0\nbase_model: small/origin\n---\n")
    monkeypatch.setattr(backbones, "BACKBONES", [backbones.Backbone(str(folder), backbones.Role.SMALL)])
    monkeypatch.setattr(student, "_LEAST_COST", 0)
    monkeypatch.setattr(search, "_precisions", lambda _: [])

    def race(variant, exact):
        ratio = exact.engine.model.num_parameters() / variant.engine.model.num_parameters()
        return {"images_per_second": 100 * ratio, "speedup": ratio, "faster": ratio > 1}

    monkeypatch.setattr(candidates, "race", race)
    return folder


def noise_photos(folder, seeds):
    folder.mkdir(parents=True)
    for seed in seeds:
        picture((99, 99, 99), seed).save(folder / f"{seed}.png")
    return folder


def test_the_student_is_a_whole_model_under_its_own_licence(cli, small, headed, photos, tmp_path):
    more, out = make_photos(tmp_path / "secret-more", 20), tmp_path / "out"  # 42 of them are the labelled ones
    result = cli("optimize", headed, photos, "--max-drop", 20, "--unlabelled", more, "--output", out)
    assert result["student"] and result["chosen"] == "small student, 1 blocks at 16x16, fp32"
    assert "on 18 of 18 unlabelled images" in cli.err
    assert json.loads((out / "config.json").read_text())["hidden_size"] == 16
    for name, colour in COLOURS.items():
        (answer,) = Classifier(out).predict(picture(colour, 77_777), abstain=True)
        assert answer["predictions"][0]["label"] == name and answer["predictions"][0]["score"] > 0.8
    assert Classifier(out).predict(picture((250, 250, 0), 1), abstain=True)[0]["status"] != "sure"
    assert set(TrainingSet.of_model(out).digests) == set(TrainingSet.of_model(headed).digests)
    card = (out / "README.md").read_text()
    assert "license: apache-2.0" in card and "base_model: small/origin" in card and "some/origin" not in card
    assert not any(b"secret" in file.read_bytes() for file in out.iterdir())


@pytest.mark.parametrize("knows_images", [True, False])
def test_a_tuned_model_gets_a_student_too(cli, small, trained, tmp_path, knows_images):
    model, data = shutil.copytree(trained, tmp_path / "model"), make_photos(tmp_path / "data", 30)
    if not knows_images:
        (model / "training_set.safetensors").unlink()
    more = noise_photos(tmp_path / "more", range(9000, 9005))
    result = cli("optimize", model, data, "--max-drop", 20, "--unlabelled", more, "--output", tmp_path / "out")
    assert result["student"] and ("would pass them on" in cli.err) != knows_images
    assert cli("predict", tmp_path / "out", data / "red/20.png", "--abstain")[0]["status"] != "unknown"


def test_no_student_forgets_a_class(cli, small, headed, tmp_path):
    data = make_photos(tmp_path / "data", 40, names=("blue", "green"))
    result = cli("optimize", headed, data, "--max-drop", 50, "--output", tmp_path / "out")
    assert not result["student"] and "each of the model's 3 classes" in cli.err


def test_a_backbone_out_of_reach_costs_one_line(cli, small, headed, photos, tmp_path):
    shutil.rmtree(small)
    result = cli("optimize", headed, photos, "--max-drop", 20, "--output", tmp_path / "out")
    assert not result["student"] and cli.err.count("small student is left out") == 1
    assert len(cli("predict", tmp_path / "out", photos)) == 42


@torch.no_grad()
def test_no_label_reaches_the_student_through_its_teacher(small, base, tmp_path, monkeypatch):
    """So the answer that judges an image is the same whatever its label."""
    shutil.copytree(base, small, dirs_exist_ok=True)
    monkeypatch.setattr(student, "_FOLDS", 2)
    for label in 0, 1:
        noise_photos(tmp_path / f"photos/{label}", range(label, 48, 2))
    model = vitkit.train(tmp_path / "photos", tmp_path / "model", model=base).output
    more = noise_photos(tmp_path / "more", range(1000, 1100))
    options = ValidationOptions(str(tmp_path / "photos"), ReadOptions(), unlabelled=more)
    clock = Clock(9, time.monotonic(), CPU)

    def answers_after(change):
        found = original.prepare(str(model), options, 1, clock)
        found = replace(found, shape=replace(found.shape, logits=torch.zeros_like(found.shape.logits)))
        labelled = change(found.validation.labelled)
        teacher = replace(found.trunk, data=replace(found.trunk.data, train=labelled))
        reader = teacher.probe(2).reader
        found = replace(found, trunk=teacher, reader=reader, validation=replace(found.validation, labelled=labelled))
        lessons = student.Lessons.within(500, student.open_student(found, clock), found, clock)
        probe = lessons.trunk.probe(2)
        shape = lessons.trunk.shape(probe, probe.reader, found.baseline.images, None)
        return shape.logits[0], lessons.unspoilt(shape).logits[0]

    as_given = answers_after(lambda split: split)
    relabelled = answers_after(lambda split: replace(split, labels=[("1",), *split.labels[1:]]))
    assert not torch.equal(as_given[0], relabelled[0])
    assert torch.equal(as_given[1], relabelled[1])


def test_the_student_learns_from_no_copy_of_an_image_that_judges_it(headed, photos, tmp_path):
    shutil.copytree(photos, tmp_path / "data/train")
    shutil.copytree(photos, tmp_path / "data/validation", ignore=shutil.ignore_patterns("1?.png"))
    options = ValidationOptions(str(tmp_path / "data"), ReadOptions(), unlabelled=make_photos(tmp_path / "more", 16))
    found = choose_validation_set(options, "", tiny_model().config, None)
    assert (len(found.images), len(found.labelled), len(found.unlabelled)) == (30, 12, 6)


def test_features_that_know_only_the_scene_lose_elsewhere():
    torch.manual_seed(0)
    scenes = torch.arange(400) // 10
    targets, noise = scenes % 10, 0.3 * torch.randn(400, 64)
    by_scene = torch.randn(40, 64)[scenes] + noise
    by_class, alike = (by_scene + 2 * torch.randn(10, 64)[targets] for _ in range(2))
    left_out = solve(by_scene * unit_gain(by_scene), Problem.of(targets.numpy(), 10, Task.SINGLE_LABEL)).logits
    assert (left_out.argmax(1) == targets).all()  # Cross-validation sees nothing.
    labels = Reference(left_out, targets, Task.SINGLE_LABEL)
    exact, fragile, sturdy = (distant_answers(each, labels) for each in (by_class, by_scene, alike))
    assert loss_elsewhere(exact, fragile, labels)["drop"] > 50 and loss_elsewhere(exact, sturdy, labels)["drop"] == 0
    several = Reference(left_out, torch.eye(10)[targets], Task.MULTI_LABEL)
    exact, fragile = (distant_answers(each, several) for each in (by_class, by_scene))
    assert loss_elsewhere(exact, fragile, several)["drop"] > 50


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
    monkeypatch.setattr(student, "_MOST_FOR_CLOSE_VIEW", 0)
    command = "optimize", model, tmp_path / "photos", "--max-drop", 10, "--output", tmp_path / "out", "--overwrite"
    assert not cli(*command)["student"]
    monkeypatch.setattr(reshaping, "loss_elsewhere", lambda exact, _, labels: loss_elsewhere(exact, exact, labels))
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
    monkeypatch.setattr(search, "_precisions", lambda _: ["bf16"])
    speedups = itertools.count(1)
    monkeypatch.setattr(
        candidates, "race", lambda *_: {"images_per_second": 4, "speedup": next(speedups), "faster": True}
    )
    result = cli("optimize", model, data, "--max-drop", 20, "--time-limit", minutes, "--output", tmp_path / "out")
    assert now[0] <= 60 * minutes and result["judged_on"] == "left out" and result["student"] != is_partial
    assert ("so the head stays as it is" in cli.err) == is_partial
