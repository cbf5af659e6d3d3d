"""A saved model has files with everyday names. Saving replaces ours, and never the user's."""

import shutil
from pathlib import Path

import pytest
import torch
import transformers as hf
from helpers import tiny_model

from vitkit.repository import SHIPPED

RELEASED_TITLES = [
    line.split(" ", 1) for line in Path(__file__).with_name("released_titles.txt").read_text().splitlines()
]


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize("name", ["modeling.py", "losses.py", "task.py", "config.json"])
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
    (tmp_path / "losses.py").write_text("mine")
    rows = [{"pixel_values": torch.zeros(3, 16, 16), "labels": 0}] * 2
    trainer = hf.Trainer(tiny_model(), hf.TrainingArguments(tmp_path, max_steps=1, use_cpu=True), train_dataset=rows)
    trainer.train()
    with pytest.raises(FileExistsError, match=r"losses\.py"):
        trainer.save_model()
    assert {file.name for file in tmp_path.iterdir()} == {"losses.py", "checkpoint-1"}
    assert (tmp_path / "losses.py").read_text() == "mine"


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_the_code_of_every_release_is_replaced(tmp_path, newline):
    """When a shipped file's first line changes, `repository._EARLIER_TITLES` must keep the old one."""
    model = tiny_model()
    model.save_pretrained(tmp_path)
    fresh = contents(tmp_path)
    assert {name for name, _ in RELEASED_TITLES} <= set(SHIPPED)
    for titles in dict(RELEASED_TITLES), dict(reversed(RELEASED_TITLES)):
        for name, title in titles.items():
            (tmp_path / name).write_text(f'"""{title}"""\nolder = True\n', newline=newline)
        model.save_pretrained(tmp_path)
        assert contents(tmp_path) == fresh


def test_refresh_changes_nothing_if_a_file_is_the_users(cli, headed, tmp_path):
    folder = shutil.copytree(headed, tmp_path / "model")
    shutil.copytree(headed, folder / "checkpoint-1")
    (folder / "vit.py").unlink()
    (folder / "checkpoint-1/losses.py").write_text("mine")
    assert "losses.py, which vitkit did not write" in cli("refresh", folder, fails=True)
    assert (folder / "checkpoint-1/losses.py").read_text() == "mine" and not (folder / "vit.py").exists()
