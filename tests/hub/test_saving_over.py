"""A saved model has files with everyday names. Saving replaces ours, and never the user's."""

import shutil
from pathlib import Path

import pytest
import torch
import transformers as hf
from helpers import COLOURS, picture, tiny_model

from vitkit.repository import SHIPPED
from vitkit.support.ownership import RECEIPT, receipt_for

RELEASES = "3f7613a", "1dce8e4"  # Each has a file here with the names and first lines of the code that it shipped.


def with_code_of(release, folder, newline="\n"):
    """A saved model's code as that release left it."""
    for name in SHIPPED:
        (folder / name).unlink()
    for line in Path(__file__).with_name(f"shipped_by_{release}.txt").read_text().splitlines():
        name, first_line = line.split(" ", 1)
        (folder / name).write_text(f"{first_line}\nolder = True\n", newline=newline)
    return folder


def code(names):
    return {name for name in names if name.endswith(".py")}


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize("name", ["modeling.py", "weights.py", "network.py", "config.json"])
@pytest.mark.parametrize("beside_a_model", [False, True])
def test_a_projects_own_file_is_refused_before_anything_is_written(tmp_path, monkeypatch, name, beside_a_model):
    if beside_a_model:
        tiny_model(0.5).save_pretrained(tmp_path)
    (tmp_path / name).write_text('{"mine": 1}')
    monkeypatch.chdir(tmp_path)
    model, before = tiny_model(), contents(tmp_path)
    for part in model, model.config, model.image_processor:
        with pytest.raises(FileExistsError, match=f"holds {name}, which vitkit did not write"):
            part.save_pretrained(".")
    assert contents(tmp_path) == before


def test_trainer_keeps_its_checkpoints_but_does_not_save_over_a_project(tmp_path):
    (tmp_path / "weights.py").write_text("mine")
    rows = [{"pixel_values": torch.zeros(3, 16, 16), "labels": 0}] * 2
    trainer = hf.Trainer(tiny_model(), hf.TrainingArguments(tmp_path, max_steps=1, use_cpu=True), train_dataset=rows)
    trainer.train()
    with pytest.raises(FileExistsError, match=r"weights\.py"):
        trainer.save_model()
    assert {file.name for file in tmp_path.iterdir()} == {"weights.py", "checkpoint-1"}
    assert (tmp_path / "weights.py").read_text() == "mine"


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_the_code_of_every_release_is_replaced(tmp_path, release, newline):
    """When a shipped file's name or first line changes, `repository._EARLIER_MARKS` must keep the old one."""
    model = tiny_model()
    model.save_pretrained(tmp_path)
    fresh = contents(tmp_path)
    model.save_pretrained(with_code_of(release, tmp_path, newline))
    assert contents(tmp_path) == fresh


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("has_receipt", [False, True])
@pytest.mark.parametrize("way", ["save_pretrained", "refresh", "train", "calibrate"])
def test_earlier_code_goes_and_a_users_file_of_such_a_name_stays(
    cli, headed, base, photos, tmp_path, release, has_receipt, way
):
    folder = with_code_of(release, shutil.copytree(headed, tmp_path / "model"))
    (folder / RECEIPT).unlink()
    if has_receipt:
        (folder / RECEIPT).write_bytes(receipt_for(folder.iterdir()))
    (folder / "losses.py").write_text('"""My losses."""')
    if way == "save_pretrained":
        tiny_model().save_pretrained(folder)
    elif way == "train":
        cli("train", photos, "--model", base, "--output", folder, "--overwrite")
    else:
        cli(*{"refresh": [way, folder], "calibrate": [way, folder, make_others(tmp_path / "others")]}[way])
    assert code(contents(folder)) == {*SHIPPED, "losses.py"}
    assert (folder / "losses.py").read_text() == '"""My losses."""'


def make_others(folder):
    for name, colour in COLOURS.items():
        (folder / name).mkdir(parents=True)
        for i in range(14):
            picture(colour, 7000 + i).save(folder / name / f"{i}.png")
    return folder


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("has_receipt", [False, True])
def test_a_push_removes_earlier_code_and_no_file_of_the_users(cli, hub, headed, tmp_path, release, has_receipt):
    old = with_code_of(release, shutil.copytree(headed, tmp_path / "old"))
    (old / RECEIPT).write_bytes(receipt_for(old.iterdir()))
    repo = hub.repos["me/x"] = contents(old) | {"losses.py": b"mine"}
    if not has_receipt:  # As the first release left it, and as `push_to_hub` does.
        del repo[RECEIPT]
    with hub.in_this_process():
        cli("push", old, "me/x", *([] if has_receipt else ["--overwrite"]))
    assert code(repo) == {*SHIPPED, "losses.py"} and repo["losses.py"] == b"mine"


def test_a_checkpoint_leaves_the_older_model_above_it_whole(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    before = contents(with_code_of(RELEASES[1], tmp_path))
    tiny_model().save_pretrained(tmp_path / "checkpoint-1")
    assert {name: (tmp_path / name).read_bytes() for name in before} == before


def test_refresh_changes_nothing_if_a_file_is_the_users(cli, headed, tmp_path):
    folder = shutil.copytree(headed, tmp_path / "model")
    shutil.copytree(headed, folder / "checkpoint-1")
    (folder / "vit.py").unlink()
    (folder / "checkpoint-1/weights.py").write_text("mine")
    assert "weights.py, which vitkit did not write" in cli("refresh", folder, fails=True)
    assert (folder / "checkpoint-1/weights.py").read_text() == "mine" and not (folder / "vit.py").exists()
