"""Images are mirrored only where that keeps their labels."""

import json
import shlex

import numpy as np
import pytest
import torch
from helpers import COLOURS, make_photos, picture, tiny_model
from PIL import Image
from transformers import TrainingArguments

import vitkit
from vitkit.data.splits import Split
from vitkit.heads.tasks import MULTI_LABEL
from vitkit.training import mirroring
from vitkit.training.recipe import RECIPES


def sides(count, seed=0):
    """Bright on the left or on the right, and two classes of colour that a mirror leaves alone."""
    rows = []
    for i in range(count):
        label = ("left", "right", "red", "blue")[i % 4]
        pixels = np.array(picture(COLOURS.get(label, (90, 90, 90)), 1000 * seed + i, (16, 16)))
        if label not in COLOURS:
            pixels[:, :6] = 230
        rows.append((Image.fromarray(pixels[:, ::-1] if label == "right" else pixels), label))
    return rows


def test_left_and_right_are_learnt_with_no_flags(tmp_path):
    result = vitkit.train(sides(96), tmp_path / "auto", model="vit-pico-28", epochs=6)
    forced = vitkit.train(sides(96), tmp_path / "forced", model="vit-pico-28", epochs=1, flip=True)
    assert (result.metrics["mirrored"], forced.metrics["mirrored"]) == (False, True)
    assert vitkit.evaluate(result.output, sides(80, 1)).accuracy > 0.95


def test_colours_are_mirrored(trained):
    assert json.loads((trained / "run.json").read_text())["results"]["mirrored"]


@pytest.mark.parametrize("recipe", [None, *RECIPES])
def test_only_the_published_recipes_mirror_whatever_the_data(recipe, tmp_path):
    args = TrainingArguments(tmp_path, use_cpu=True)
    trainer = vitkit.VitkitTrainer(tiny_model(num_labels=4), args, train_dataset=sides(64), recipe=recipe)
    assert trainer.recipe.flip is (recipe in ("deit", "three-augment"))


def test_the_search_tries_no_harmful_mirror_view(base, tmp_path, monkeypatch):
    monkeypatch.setattr("vitkit.training.time_limit.tuning.Tuning.run", lambda _: None)
    with_twins, without = sides(96), [row for row in sides(96) if row[1] != "right"]
    for name, rows in ("twins", with_twins), ("none", without):
        tried = vitkit.train(rows, tmp_path / name, model=base, time_limit=60).metrics["tried"]
        assert any("mirrored" in trial["name"] for trial in tried) == (name == "none")


@pytest.mark.parametrize(
    ("labels", "per_kind", "signal", "harmless"),
    [
        ([("a",), ("b",), ("c",)], 30, "symmetric", True),
        ([("a",), ("b",), ("c",)], 30, "blind", False),  # The backbone cannot tell a from b, but tuning might.
        ([("a",), ("b",), ("c",)], 3, "symmetric", False),
        ([("a",), ("b",), ("a", "c"), ("c",)], 30, "symmetric", True),
        ([("a",), ("b",), ("a", "c"), ("c",)], 30, "twins", False),
    ],
)
def test_what_counts_as_shown(labels, per_kind, signal, harmless):
    split = Split.of([None] * per_kind * len(labels), labels * per_kind)
    a, b, c = torch.tensor([[float(name in each) for each in split.labels] for name in "abc"])
    direction = 0 * a if signal == "blind" else a - b
    noise = 0.1 * torch.randn(len(split), 1, 3, generator=torch.Generator().manual_seed(0))
    whole = torch.stack([direction, a + b, c], dim=1)[:, None] + noise
    mirrored = whole * torch.tensor([-1 if signal == "twins" else 1, 1, 1])
    targets = split.targets("abc", split.task)
    assert (split.task is MULTI_LABEL) == (len(labels) == 4)
    views = whole.numpy(), mirrored.numpy()
    assert mirroring.is_harmless(split, targets, list("abc"), split.task, lambda _: views) == harmless


def test_a_suggested_command_keeps_the_users_flags(cli, photos, base, tmp_path):
    typed = (
        "train",
        photos,
        "--no-flip",
        "--model",
        base,
        "--seed=0",
        "--image-size",
        24,
        "--output",
        tmp_path / "my model",
    )
    suggested = shlex.split(cli(*typed, text=True).splitlines()[-1])
    assert suggested == ["vitkit", *map(str, typed), "--overwrite", "--time-limit", "3"]


def test_the_suggested_minutes_grow_with_the_photos(cli, base, tmp_path):
    typed = "train", make_photos(tmp_path / "photos", per_class=110), "--model", base, "--output", tmp_path / "model"
    for again in [], ["--resume"]:
        assert cli(*typed, *again, text=True).endswith("--time-limit 4\n")
