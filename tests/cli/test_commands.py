import json
import re

import pytest
from helpers import python

import vitkit
from vitkit.cli import main
from vitkit.cli.parser import build_parser
from vitkit.features.backbones import default_backbone, small_backbone


@pytest.mark.parametrize("arguments", [["--help"], ["train", "--help"], ["tokens"]])
def test_starts_without_torch(arguments):
    done = python("-X", "importtime", "-m", "vitkit", *arguments)
    assert done.stdout and " torch\n" not in done.stderr and " numpy\n" not in done.stderr


def test_the_version_is_that_of_the_changelogs_top_section(pytestconfig):
    versions = re.findall(r"(?m)^## (\S+)", (pytestconfig.rootpath / "CHANGELOG.md").read_text())
    numbers = [tuple(map(int, version.split("."))) for version in versions]
    assert versions[0] == vitkit.__version__ and numbers == sorted(set(numbers), reverse=True)


def test_trains_help_starts_with_an_example_and_five_flags(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    with pytest.raises(SystemExit):
        main(["train", "--help"])
    start = capsys.readouterr().out.partition("\nwhat to train")[0]
    assert build_parser().parse_args(re.search(r"(?m)^  vitkit (.*)", start)[1].split()).output == "my-model"
    assert re.findall(r"(?m)^  (-\S+)", start) == ["--output", "--model", "--time-limit", "--epochs", "--push-to-hub"]
    assert default_backbone() in start and small_backbone() in start and "the backbone too" in " ".join(start.split())


@pytest.mark.parametrize(
    "flags", ["--unlabelled a --unlabelled=b", "--seed 0 --seed 1", "--image-size 8 --image-size 9"]
)
def test_a_flag_with_a_value_is_given_once(capsys, flags):
    with pytest.raises(SystemExit, match="2"):
        main(["train", "photos", "--output", "x", *flags.split()])
    (line,) = capsys.readouterr().err.splitlines()
    assert f"{flags.split()[0]} is given twice" in line


def test_switches_and_lists_may_be_repeated():
    flags = "--overwrite --overwrite --report-to wandb --report-to mlflow"
    args = build_parser().parse_args(["train", "photos", "--output", "x", *flags.split()])
    assert args.overwrite and args.report_to == ["wandb", "mlflow"]


def test_tokens(cli):
    base = cli("tokens", "--image-size", 224, "--patch-size", 16)
    assert (base["seq_len"], base["proj_params"], base["total_params"]) == (197, 590_592, 86_567_656)
    wide = cli("tokens", "--image-size", "224x320", "--frames", 8)
    assert (wide["grid_h"], wide["grid_w"], wide["context_tokens"]) == (14, 20, 2240)
    assert cli("tokens", "--model", "deit-tiny")["total_params"] == 5_910_800
    assert "such as 224x224" in cli("tokens", "--image-size", 225, fails=True)


def test_a_bad_flag_is_one_line(capsys):
    assert main(["train", "photos", "--output", "x", "--epochs", "0"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "--epochs" in line


def test_mistakes_name_their_cure(cli, photos, tmp_path):
    train = "train", "--output", tmp_path / "out"
    assert "does not exist" in cli(*train, tmp_path / "nothing", fails=True)
    assert "vit-tiny" in cli(*train, photos, "--model", "vit-tinny", fails=True)
    assert "small-data" in cli(*train, photos, "--recipe", "best", fails=True)
    assert "patch size" in cli(*train, photos, "--model", "vit-tiny", "--image-size", 30, fails=True)
    assert "no config.json" in cli("predict", photos, photos, fails=True)
    assert not (tmp_path / "out").exists()


def test_demo_reaches_95_percent_offline(tmp_path):
    done = python("-m", "vitkit", "demo", "--json", cwd=tmp_path, env={"HF_HUB_OFFLINE": "1"})
    result = json.loads(done.stdout)
    assert result["accuracy"] >= 0.95 and result["count"] == 360 and (tmp_path / result["example"]).exists()


def test_inspect_starts_without_torch(photos):
    code = "import sys, vitkit; print(vitkit.inspect(sys.argv[1]).classes); assert 'torch' not in sys.modules"
    assert python("-c", code, photos).stdout.strip() == "['blue', 'green', 'red']"


def test_a_tilde_is_the_home_folder(cli, headed, photos, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model").symlink_to(headed)
    (tmp_path / "photos").symlink_to(photos)
    cli("train", "~/photos", "--model=~/model", "--output=~/again")
    assert cli("predict", "~/again", "~/photos/red/0.png")[0]["predictions"][0]["label"] == "red"
    assert vitkit.evaluate("~/again", "~/photos").accuracy == 1
    assert vitkit.train("~/photos", "~/third", model="~/model").accuracy == 1
    assert vitkit.Classifier("~/third").labels == ["blue", "green", "red"] and not (tmp_path / "~").exists()
