"""Repeating and resuming from run.json."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

from helpers import assert_same_weights, picture, weights
from safetensors.torch import load_file

from vitkit.training import recipe, records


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
    monkeypatch.setattr("vitkit.training.run._did_harm", lambda *_: False)  # Its temperature is needed below.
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


def test_an_older_runs_way_of_reading_is_not_for_other_data(cli, base, tmp_path):
    for patient in range(16):
        for shot in range(3):
            picture((15 * patient, 255 - 15 * patient, 90), 10 * patient + shot).save(
                tmp_path / f"{patient}-{shot}.png"
            )
    rows = [f"{p}-{shot}.png,{('Well', 'ill', 'well', 'ill')[p % 4]},{p}" for p in range(16) for shot in range(3)]
    (tmp_path / "new.csv").write_text("\n".join(["file,label,patient_id", *rows]))
    old = Path(__file__).parents[1] / "format_2/model/run.json"
    command = "train", tmp_path / "new.csv", "--model", base, "--seed", 3, "--output"
    repeated, plain = cli(*command, tmp_path / "repeated", "--settings", old), cli(*command, tmp_path / "plain")
    assert repeated["grouped_by"] == plain["grouped_by"] != [] and len(repeated["classes"]) == 2
    settings = [json.loads((tmp_path / name / "run.json").read_text())["settings"] for name in ("repeated", "plain")]
    assert [each | {"recipe": None} for each in settings] == [settings[1] | {"recipe": None}] * 2
    assert len(cli(*command, tmp_path / "exact", "--settings", old, "--exact-labels")["classes"]) == 3


def test_only_a_resumed_run_keeps_its_bicubic_positions(headed):
    record = json.loads((headed / "run.json").read_text())
    del record["settings"]["bicubic_positions"]
    earlier = records.migrated(record)
    repeated = records.repeated_settings(earlier, is_same_data=lambda _: True)
    assert not repeated.bicubic_positions and records.resumed(repeated, earlier).bicubic_positions
