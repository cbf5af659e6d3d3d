"""`vitkit train`, from flags to the folder."""

import json
import os
import shutil
import signal
import time

import pytest
import torch
from forking import Program
from helpers import COLOURS, assert_same_weights, make_photos, picture, python, tiny_model, weights

from vitkit import ViTForImageClassification
from vitkit.training.loop.evaluation import RunningScores
from vitkit.training.plan import plan
from vitkit.training.settings import Settings

ON_A_SMALL_DISK = """
import resource, sys
from vitkit.cli import main

resource.setrlimit(resource.RLIMIT_FSIZE, (150_000,) * 2)
sys.exit(main(sys.argv[1:]))
"""


@pytest.mark.parametrize("method", ["head", "blocks", "lora", "full"])
def test_methods_learn_and_change_only_what_they_should(cli, photos, base, tmp_path, method):
    result = cli("train", photos, "--model", base, "--method", method, "--output", tmp_path, "--learning-rate", 2e-3)
    assert (result["accuracy"], result["count"]) == (
        1,
        6 if method in ("lora", "full") else 42,
    ) and f"method {method}" in cli.err
    before, after = weights(base), weights(tmp_path)
    changed = {key for key in before if not torch.equal(before[key], after[key])}
    assert before.keys() == {key for key in after if not key.startswith(("summary_scaler", "plain_head"))}
    assert ("vit.encoder.blocks.0.fc1.weight" in changed) == (method in ("lora", "full"))
    assert ("vit.encoder.blocks.1.fc1.weight" in changed) == (method != "head")
    assert ("vit.norm.weight" in changed) == (method == "full")
    assert cli("evaluate", tmp_path, photos)["accuracy"] == 1


def test_with_a_validation_split_the_model_is_the_best_checkpoint_over_its_temperature(cli, base, tmp_path):
    make_photos(tmp_path / "data/train", 6)
    for name, colour in COLOURS.items():
        (tmp_path / "data/validation" / name).mkdir(parents=True)
        picture(colour, 500).save(tmp_path / "data/validation" / name / "0.png")
    cli("train", tmp_path / "data", "--model", base, "--epochs", 2, "--output", trained := tmp_path / "model")
    (best,) = trained.glob("checkpoint-*")
    temperature, x = json.loads((trained / "run.json").read_text())["results"]["temperature"], torch.randn(2, 3, 16, 16)
    final, raw = (ViTForImageClassification.from_pretrained(folder)(x).logits for folder in (trained, best))
    torch.testing.assert_close(final * temperature, raw)


@pytest.mark.parametrize(("scores", "kept_epoch"), [([0.5, 1.0, 0.83], 3), ([0.5, 1.0, 0.5], 2)])
def test_an_early_epoch_is_kept_only_if_clearly_better(cli, photos, base, tmp_path, monkeypatch, scores, kept_epoch):
    """Of 6 images, all right gives a 95% interval from 61%."""
    measured, scripted = RunningScores.metrics, iter([*scores, 0])
    monkeypatch.setattr(RunningScores, "metrics", lambda self: measured(self) | {"score": next(scripted)})
    cli("train", photos, "--model", base, "--epochs", 3, "--output", tmp_path)
    (kept,) = tmp_path.glob("checkpoint-*")
    assert json.loads((kept / "trainer_state.json").read_text())["epoch"] == kept_epoch


def test_automatic_choices(base, tmp_path):
    def method(images, device, changes=(), **settings):
        return plan(Settings("data", **settings), dict(changes), images, device).method

    assert {method(images, device) for images in (300, 50_000) for device in ("cpu", "cuda")} == {"head"}
    assert method(300, "cpu", model="vit-tiny") == method(3000, "cpu", {"epochs": 2}) == "full"
    assert method(300, "cpu", {"epochs": 2}, model=str(base)) == "full"
    tiny_model(pooling="attention", use_cls_token=False).save_pretrained(tmp_path)
    assert {method(300, device, {"epochs": 2}, model=str(tmp_path)) for device in ("cpu", "cuda")} == {"blocks"}
    with pytest.raises(ValueError, match="needs pretrained weights"):
        method(300, "cpu", model="vit-tiny", method="head")


@pytest.mark.parametrize("method", ["head", "full"])
def test_multi_label_through_train_evaluate_and_predict(cli, base, tmp_path, method):
    rows = {"red": (200, 0, 0), "blue": (0, 0, 200), "red;blue": (200, 0, 200)}
    lines = ["file,labels"]
    for i, label in enumerate(list(rows) * 14):
        picture(rows[label], i).save(tmp_path / f"{i}.png")
        lines.append(f"{i}.png,{label}")
    (data := tmp_path / "list.csv").write_text("\n".join(lines))
    cli(
        "train",
        data,
        "--model",
        base,
        "--method",
        method,
        "--learning-rate",
        3e-3,
        "--balance-classes",
        "--output",
        tmp_path / "m",
    )
    assert cli("evaluate", tmp_path / "m", data, "--report", tmp_path / "report.html")["f1"] == 1
    assert [each["score"] > 0.5 for each in cli("predict", tmp_path / "m", tmp_path / "2.png")[0]["predictions"]] == [
        True
    ] * 2


def test_unreadable_files_stop_the_run_or_are_recorded(cli, base, tmp_path):
    photos, out = make_photos(tmp_path / "photos", 4), tmp_path / "out"
    (photos / "red/cut.png").write_bytes((photos / "red/0.png").read_bytes()[:200])
    (photos / "blue/empty.jpg").touch()
    error = cli("train", photos, "--model", base, "--output", out, fails=True)
    assert "cut.png" in error and "empty.jpg" in error and "--skip-unreadable" in error and not out.exists()
    cli("train", photos, "--model", base, "--output", out, "--skip-unreadable")
    assert set(json.loads((out / "run.json").read_text())["skipped"]) == {
        str(photos / "red/cut.png"),
        str(photos / "blue/empty.jpg"),
    }


def test_a_validation_label_that_train_lacks_is_named(cli, base, tmp_path):
    make_photos(tmp_path / "train", 2, ["cat", "dog"])
    make_photos(tmp_path / "val", 1, ["cat", "fox"])
    assert "fox/0.png has the label 'fox'" in cli(
        "train", tmp_path, "--model", base, "--output", tmp_path / "o", fails=True
    )


def test_an_output_with_other_things_needs_a_flag_and_keeps_them(cli, photos, base, tmp_path):
    (tmp_path / "thesis.txt").write_text("years of work")
    for flags in [], ["--resume"]:
        assert "--overwrite" in cli("train", photos, "--model", base, "--output", tmp_path, *flags, fails=True)
    cli("train", photos, "--model", base, "--output", tmp_path, "--overwrite")
    assert (tmp_path / "thesis.txt").read_text() == "years of work"


def test_a_run_repeats_from_its_file_and_resumes_only_unchanged(cli, trained, photos, base, tmp_path):
    out = tmp_path / "out"
    cli("train", "--settings", trained / "run.json", "--output", out, "--report-to", "tensorboard")
    assert_same_weights(weights(out), weights(trained))
    assert list(out.rglob("events.out.tfevents.*"))
    moved, again = (
        shutil.copytree(photos, tmp_path / "moved"),
        ("--settings", out / "run.json", "--output", out, "--resume"),
    )
    assert cli("train", moved, *again)["accuracy"] == 1
    assert "epochs was 3 and is now 4" in cli("train", *again, "--epochs", 4, fails=True)
    picture((1, 2, 3), 0).save(moved / "red/0.png")
    assert "train data has other images or labels" in cli("train", moved, *again, fails=True)


def test_resume_passes_over_a_damaged_checkpoint(cli, trained, tmp_path):
    out = shutil.copytree(trained, tmp_path / "out")
    (out / "config.json").unlink()
    damaged = shutil.copytree(next(out.glob("checkpoint-*")), out / "checkpoint-999")
    (damaged / "optimizer.pt").write_bytes(b"PK")
    cli("train", "--settings", out / "run.json", "--output", out, "--resume")
    assert "checkpoint-999, which is damaged" in cli.err
    assert_same_weights(weights(out), weights(trained))


def test_kills_an_interrupt_and_a_full_disk_end_in_the_weights_of_an_unbroken_run(
    photos, base, trained, forked, tmp_path
):
    flags = photos, "--model", base, "--teacher", trained, "--recipe", "deit", "--epochs", 24, "--batch-size", 8
    command, out = ["-m", "vitkit", "train", *map(str, flags), "--output"], tmp_path / "out"

    def newest():
        return max((int(path.name.split("-")[1]) for path in out.glob("checkpoint-*")), default=0)

    def stop(how, when):
        program = Program([*command, out, "--resume"], tmp_path, forked.hub.env)
        while not when():
            assert program.process.is_alive()
            time.sleep(0.001)
        os.kill(program.process.pid, how)
        return program.finish(check=False).returncode

    stop(signal.SIGKILL, (out / "run.json").exists)
    stop(signal.SIGKILL, lambda: newest() >= 10 and any(out.glob("_unfinished-vitkit/checkpoint-*/config.json")))
    assert stop(signal.SIGINT, lambda: newest() >= 35) == 130
    reached = newest()
    full = forked("-c", ON_A_SMALL_DISK, *command[2:], out, "--resume", check=False)
    assert "free space" in full.stderr.splitlines()[-1] and "Traceback" not in full.stderr and newest() == reached
    assert not (out / "config.json").exists()
    assert f"checkpoint-{reached}" in forked(*command, out, "--resume").stderr
    forked(*command, tmp_path / "unbroken")
    assert_same_weights(weights(out), weights(tmp_path / "unbroken"))


def test_the_same_command_runs_under_torchrun(trained, tmp_path):
    launch = "-m", "torch.distributed.run", "--nproc-per-node", 2, "--standalone", "--local-addr", "127.0.0.1", "-m"
    command = "vitkit", "train", "--settings", trained / "run.json", "--output", tmp_path / "out", "--json"
    (line,) = python(*launch, *command, env={"GLOO_SOCKET_IFNAME": "lo"}).stdout.splitlines()
    assert json.loads(line)["count"] == 6
    ours, single = weights(tmp_path / "out"), weights(trained)
    # Adam blows up the rounding noise in the keys' bias, whose true gradient is zero.
    assert_same_weights(*({k: v for k, v in each.items() if "qkv.bias" not in k} for each in (ours, single)), 1e-3)


def test_a_test_row_with_several_labels_does_not_change_the_task(cli, photos, base, tmp_path):
    rows = [f"{file},{file.parent.name},train" for file in photos.glob("*/*.png")]
    (tmp_path / "list.csv").write_text("\n".join(["file,label,split", *rows, f"{photos}/red/0.png,red;blue,test"]))
    cli("train", tmp_path / "list.csv", "--model", base, "--output", tmp_path / "out")
    assert json.loads((tmp_path / "out/config.json").read_text())["problem_type"] == "single_label_classification"


def test_a_lora_run_saved_without_its_alpha_repeats_with_16(cli, photos, base, tmp_path):
    def repeat(name, **recipe):
        (tmp_path / f"{name}.json").write_text(
            json.dumps(record | {"settings": settings | {"recipe": others | recipe}})
        )
        cli("train", "--settings", tmp_path / f"{name}.json", "--output", tmp_path / name)
        return weights(tmp_path / name)

    cli("train", photos, "--model", base, "--method", "lora", "--epochs", 1, "--output", tmp_path / "new")
    record = json.loads((tmp_path / "new" / "run.json").read_text())
    settings = record["settings"]
    others = {name: value for name, value in settings["recipe"].items() if name != "lora_alpha"}
    old, adapted = repeat("old"), "vit.encoder.blocks.0.fc1.weight"
    assert_same_weights(old, repeat("stated", lora_alpha=16))
    assert not torch.allclose(old[adapted], weights(tmp_path / "new")[adapted])
