"""Outputs are never mixed or destroyed."""

import errno
import json
import os
import shutil
import stat
from pathlib import Path

import pytest
import torch
from helpers import tiny_model, weights
from safetensors.torch import save_file

from vitkit.api.digits import run_demo
from vitkit.support.outputs import output_file, output_folder
from vitkit.support.ownership import owned_in_folder

OLD = {"config.json": "old", "model.safetensors": "old", "only-old.png": "old"}
NEW = {"config.json": "new", "model.safetensors": "new", "only-new.png": "new"}


def write(folder, files):
    with output_folder(folder, overwrite=True) as output, output.replacing() as draft:
        for name, text in files.items():
            (draft / name).write_text(text)


def visible(folder):
    return {file.name: file.read_text() for file in folder.iterdir() if file.is_file() and file.name[0] not in "._"}


def snapshot(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def killed_at(step, work):
    """Whether a process that dies at this change to the disk got so far."""
    if (child := os.fork()) == 0:
        steps = iter(range(step + 1))
        for name in "replace", "rename", "unlink", "symlink", "link", "rmdir":

            def dying(*args, real=getattr(os, name), **options):  # noqa: B008
                return os._exit(9) if next(steps) == step else real(*args, **options)

            setattr(os, name, dying)
        work()
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 9


@pytest.mark.parametrize("links", [True, False])
def test_a_kill_at_any_moment_leaves_the_old_files_or_the_new(tmp_path, monkeypatch, links):
    def refuse(*_, **__):
        raise PermissionError("this file system has no links")

    if not links:
        monkeypatch.setattr(Path, "symlink_to", refuse)
    mine, seen = {"thesis.txt": "mine"}, []
    for step in range(100):
        write(folder := tmp_path / str(step), OLD)
        (folder / "thesis.txt").write_text("mine")
        if not killed_at(step, lambda folder=folder: write(folder, NEW)):
            break
        left = visible(folder)
        assert left in (OLD | mine, NEW | mine) or (not links and "config.json" not in left)
        with output_folder(folder, overwrite=True):  # The next command tidies up.
            seen.append(visible(folder))
        assert seen[-1] in (OLD | mine, NEW | mine) and not any(file.is_symlink() for file in folder.iterdir())
    assert seen[0] == OLD | mine and seen[-1] == visible(folder) == NEW | mine


@pytest.fixture
def windows(monkeypatch):
    """No links, and the files in the returned set are open: neither they nor their folders can be moved or deleted."""
    held = set()

    def guarded(real):
        def change(*paths, **options):
            if any(file.is_relative_to(path) for file in held for path in paths):
                raise PermissionError(errno.EACCES, "The file is being used by another process")
            return real(*paths, **options)

        return change

    def refuse(*_, **__):
        raise PermissionError("a required privilege is not held")

    for name in "replace", "rename", "unlink":
        monkeypatch.setattr(os, name, guarded(getattr(os, name)))
    monkeypatch.setattr(os, "symlink", refuse)
    return held


def test_one_open_file_on_windows_leaves_the_old_model_whole(trained, tmp_path, windows):
    out = shutil.copytree(trained, tmp_path / "out")
    before = snapshot(out)
    assert {out / "config.json", out / "model.safetensors"} < before.keys()
    for file in before:
        windows.add(file)
        with pytest.raises(OSError, match=rf"{file.relative_to(out).parts[0]} is open in another program.* close it"):
            write(out, NEW)
        windows.clear()
        (spare,) = out.glob("new-*")
        assert visible(spare) == NEW
        shutil.rmtree(spare)
        assert snapshot(out) == before
    write(out, NEW)
    assert visible(out) == NEW and not any(entry.is_dir() for entry in out.iterdir())


def test_an_open_table_on_windows_stays(cli, trained, photos, tmp_path, windows):
    (table := tmp_path / "answers.csv").write_text("last week's")
    windows.add(table)
    assert "has it open" in cli("predict", trained, photos / "red", "--csv", table, "--overwrite", fails=True)
    assert snapshot(tmp_path) == {table: b"last week's"}


def test_the_users_unfinished_work_is_not_taken_for_ours(tmp_path):
    for name in "_unfinished", "_unfinished-model", "_unfinished-removal":
        (tmp_path / name).mkdir()
        (tmp_path / name / "notes.txt").write_text("mine")
    before = snapshot(tmp_path)
    with pytest.raises(FileExistsError, match="not empty"), output_folder(tmp_path, overwrite=False):
        pass
    write(tmp_path, NEW)
    assert snapshot(tmp_path).items() > before.items()


def test_a_second_command_on_one_output_is_refused(cli, photos, base, trained, tmp_path):
    with output_folder(tmp_path / "m", overwrite=False), output_file(tmp_path / "v.parquet", overwrite=False) as draft:
        draft.touch()
        for command in ("train", photos, "--model", base), ("export", trained, "--format", "timm"):
            assert "another command is writing" in cli(*command, "--output", tmp_path / "m", "--overwrite", fails=True)
        assert "another command" in cli("embed", base, photos, "--output", tmp_path / "v.parquet", fails=True)
    assert [file.name for file in tmp_path.iterdir()] == ["v.parquet"]


def test_overwrite_refuses_to_replace_the_users_files(cli, photos, base, trained, tmp_path):
    for name in "weights.py", "README.md", "config.json":
        (tmp_path / name).write_text("{}")
    before = snapshot(tmp_path)
    error = cli("train", photos, "--model", base, "--output", tmp_path, "--overwrite", fails=True)
    assert "README.md, config.json, weights.py" in error and snapshot(tmp_path) == before and "encoding" not in cli.err

    edited = shutil.copytree(trained, tmp_path / "edited")
    (edited / "README.md").write_text((edited / "README.md").read_text() + "An afternoon's work")
    assert "holds README.md," in cli("train", photos, "--model", base, "--output", edited, "--overwrite", fails=True)


def test_a_clash_that_arises_during_the_work_loses_neither_side(tmp_path):
    with pytest.raises(FileExistsError, match="The new files are in"), output_folder(tmp_path, False) as output:
        (tmp_path / "config.json").write_text("mine")
        with output.replacing() as draft:
            (draft / "config.json").write_text("new")
    assert sorted(file.read_text() for file in tmp_path.rglob("config.json")) == ["mine", "new"]


@pytest.mark.parametrize("receipt", [True, False])
def test_the_old_models_files_go_with_it(cli, photos, trained, tmp_path, receipt):
    out = shutil.copytree(trained, tmp_path / "out")
    with output_folder(out, True) as output, output.replacing(keep=owned_in_folder(out)) as draft:
        (draft / "model.onnx").touch()
        (draft / "optimized.json").write_text(json.dumps({"precision": "int8", "candidates": []}))
    (out / "mine.png").touch()
    if not receipt:  # As the first release left it.
        (out / ".vitkit.json").unlink()
    cli("train", photos, "--model", out, "--output", out, "--overwrite")
    others = {file.name for file in out.iterdir() if file.suffix not in (".py", ".json")}
    assert others - {".gitignore"} == {
        "README.md",
        "confusion_matrix.png",
        "model.safetensors",
        "training_set.safetensors",
        "mine.png",
    }
    assert not (out / "optimized.json").exists() and not (out / "next-run.json").exists()


def test_an_export_into_the_models_folder_goes_with_the_model(cli, photos, trained, tmp_path, monkeypatch):
    monkeypatch.setattr("vitkit.formats.exporting.write_graph", lambda _, file, card: file.write_text("slow to make"))
    out = shutil.copytree(trained, tmp_path / "out")
    cli("export", out, "--format", "onnx", "--output", out / "model.onnx")
    assert (out / "model.onnx").exists()
    cli("train", photos, "--model", out, "--output", out, "--overwrite")
    assert not (out / "model.onnx").exists()


def test_an_interrupted_run_leaves_the_old_model_and_resumes(cli, photos, trained, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    out = shutil.copytree(trained, tmp_path / "out")
    before, command = snapshot(out), ("train", photos, "--model", out, "--output", out)
    with monkeypatch.context() as patched, pytest.raises(AssertionError, match="interrupted"):
        patched.setattr("vitkit.training.saving.write_card", interrupt)
        cli(*command, "--overwrite")
    assert snapshot(out).items() >= before.items()
    assert cli(*command, "--resume")["method"] == "head"


def test_the_demo_keeps_a_model_that_is_not_its_own(trained, tmp_path):
    out = shutil.copytree(trained, tmp_path / "vitkit-demo")
    (out / "example-digit.png").touch()
    with pytest.raises(FileExistsError, match="--overwrite"):
        run_demo(out, overwrite=False)


def test_an_output_that_is_an_input_is_refused(cli, trained, photos, tmp_path):
    model, folder = shutil.copytree(trained, tmp_path / "m"), shutil.copytree(photos, tmp_path / "photos")
    image, table = folder / "red/0.png", tmp_path / "labels.csv"
    table.write_text(f"file,label\n{image},red\n")
    (tmp_path / "link.png").symlink_to(image)
    before = snapshot(tmp_path)
    for command in [
        ("export", model, "--format", "onnx", "--output", model / "model.safetensors"),
        ("export", model, "--format", "timm", "--output", model),
        ("explain", model, tmp_path / "link.png", "--output", image),
        ("embed", model, folder, "--output", image),
        ("predict", model, image, "--csv", model / "config.json"),
        ("evaluate", model, table, "--report", table),
        ("train", folder, "--model", model, "--output", folder),
    ]:
        assert "also an input" in cli(*command, "--overwrite", fails=True), command
    (checkpoint,) = model.glob("checkpoint-*")
    assert "would delete" in cli("train", folder, "--model", checkpoint, "--output", model, "--overwrite", fails=True)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(("command", "flag"), [("embed", "--output"), ("predict", "--csv")])
def test_a_mistyped_path_leaves_the_old_output(cli, trained, photos, tmp_path, command, flag):
    (out := tmp_path / "out").write_text("last week's")
    for paths in ["phtos"], [photos, "phtos"]:
        cli(command, trained, *paths, flag, out, "--overwrite", fails=True)
        assert visible(tmp_path) == {"out": "last week's"} and list(tmp_path.iterdir()) == [out]


def test_embed_refuses_vectors_that_are_not_finite(cli, base, photos, tmp_path):
    damaged = shutil.copytree(base, tmp_path / "damaged")
    save_file({key: value * torch.nan for key, value in weights(base).items()}, damaged / "model.safetensors")
    assert "not finite" in cli("embed", damaged, photos, "--output", tmp_path / "v.parquet", fails=True)
    assert not (tmp_path / "v.parquet").exists()


def test_the_umask_decides_who_may_read(cli, base, photos, tmp_path):
    before = os.umask(0o027)
    try:
        tiny_model().save_pretrained(tmp_path / "saved")
        cli("train", photos, "--model", base, "--epochs", 1, "--output", tmp_path / "trained")
        cli("export", tmp_path / "trained", "--format", "timm", "--output", tmp_path / "exported")
    finally:
        os.umask(before)
    assert {stat.S_IMODE(file.stat().st_mode) for file in tmp_path.rglob("*") if file.is_file()} == {0o640}
