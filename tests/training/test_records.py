"""Repeating and resuming from run.json."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

from helpers import assert_same_weights, weights
from safetensors.torch import load_file

from vitkit.training import recipe


def recipe_of(folder):
    return json.loads((folder / "run.json").read_text())["settings"]["recipe"]


def test_another_method_gets_its_own_recipe(cli, photos, base, tmp_path):
    cli("train", photos, "--model", base, "--balance-classes", "--output", tmp_path / "head")
    full = "--method", "full", "--epochs", 1
    cli("train", "--settings", tmp_path / "head/run.json", *full, "--output", tmp_path / "changed")
    cli("train", photos, "--model", base, "--balance-classes", *full, "--output", tmp_path / "direct")
    assert recipe_of(tmp_path / "changed") == recipe_of(tmp_path / "direct")


def test_a_killed_run_of_format_1_resumes_after_a_setting_is_added(cli, tmp_path, monkeypatch):
    """killed_run_1/ was made by the first release, which also trained unbroken.safetensors. It must never change."""

    @dataclass(frozen=True)
    class LaterRecipe(recipe.Recipe):
        sparkle: float = 0.5

    monkeypatch.setattr(recipe, "Recipe", LaterRecipe)
    monkeypatch.setitem(recipe.RECIPES, "deit", LaterRecipe(**vars(recipe.RECIPES["deit"])))
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("killed_run_1"), tmp_path / "moved"))
    flags = "--recipe", "deit", "--epochs", 4, "--batch-size", 4, "--learning-rate", 0.01
    cli("train", "photos", "--model", "base", *flags, "--output", "run", "--resume")
    assert "resuming from run/checkpoint-6" in cli.err and recipe_of(Path("run"))["sparkle"] == 0.5
    # That release saved the kept checkpoint over its temperature, with no closing phase.
    temperature = json.loads(Path("run/run.json").read_text())["results"]["temperature"]
    (kept,) = Path("run").glob("checkpoint-*")
    resumed = {key: value / temperature if "classifier" in key else value for key, value in weights(kept).items()}
    unbroken = load_file("unbroken.safetensors")
    # Adam blows up the rounding noise in the keys' bias, whose true gradient is zero.
    steady = [{key: value for key, value in each.items() if "qkv.bias" not in key} for each in (resumed, unbroken)]
    assert_same_weights(*steady, tolerance=2e-3)


def test_a_search_of_format_2_keeps_what_it_found(cli, headed, tmp_path):
    record = json.loads((headed / "run.json").read_text()) | {"format_version": 2}
    del record["settings"]["effort"]
    found = {"views": ["whole", "zoomed"], "most_images": 30, "folds": None}
    (tmp_path / "run.json").write_text(json.dumps(record | {"settings": record["settings"] | found}))
    assert cli("train", "--settings", tmp_path / "run.json", "--output", tmp_path / "again")["count"] == 30
    assert json.loads((tmp_path / "again/run.json").read_text())["settings"]["effort"] == found | {"names": False}
