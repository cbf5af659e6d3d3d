"""The commands on a pretend accelerator, which catches tensors on the wrong device."""

import json
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from helpers import make_photos, python


def test_every_command_runs_there_and_agrees_with_the_cpu(cli, base, headed, photos, tmp_path):
    image, train = photos / "red/0.png", ("train", photos, "--model", base, "--output")
    commands = {
        "head": [*train, tmp_path / "head"],
        "blocks": [*train, tmp_path / "blocks", "--method", "blocks", "--epochs", 1],
        "lora": [*train, tmp_path / "lora", "--method", "lora", "--epochs", 1],
        "full": [*train, tmp_path / "full", "--recipe", "small-data", "--epochs", 2, "--teacher", headed],
        "predict": ["predict", headed, image, "--abstain", "--device", "pretend"],
        "evaluate": ["evaluate", headed, photos],
        "review": ["review", photos, "--model", base],
        "embed": ["embed", headed, image, "--output", tmp_path / "there.parquet"],
        "explain": ["explain", headed, image, "--output", tmp_path / "there.png"],
        "optimize": [
            "optimize",
            headed,
            make_photos(tmp_path / "more", 24),
            "--max-drop",
            9,
            "--output",
            tmp_path / "fast",
        ],
    }
    listed = json.dumps([list(map(str, command)) for command in commands.values()])
    env = {"VITKIT_CACHE_GIB": "0", "VITKIT_DEBUG": "1"}
    lines = python(Path(__file__).with_name("on_pretend_accelerator.py"), listed, env=env).stdout.splitlines()
    results = dict(zip(commands, map(json.loads, lines[::2]), strict=True))
    assert all(json.loads(line)["operations"] > 50 for line in lines[1::2])

    assert results["head"]["accuracy"] == results["blocks"]["accuracy"] == results["evaluate"]["accuracy"] == 1
    for method in "lora", "full":
        assert cli("evaluate", tmp_path / method, photos)["accuracy"] > 0.6
    assert results["predict"]["predictions"][0] == pytest.approx(
        cli(*commands["predict"][:-2])[0]["predictions"][0], abs=1e-5
    )
    heat = cli("explain", headed, image, "--output", tmp_path / "here.png")["heat"]
    assert results["explain"]["heat"][0] == pytest.approx(heat[0], rel=1e-3)
    cli("embed", headed, image, "--output", tmp_path / "here.parquet")
    there, here = (pq.read_table(tmp_path / f"{name}.parquet")["embedding"][0].as_py() for name in ("there", "here"))
    assert there == pytest.approx(here, abs=1e-5) and results["optimize"]["device"] == "pretend"
