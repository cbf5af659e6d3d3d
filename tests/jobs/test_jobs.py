"""`--output DIR`: every image has exactly one row, whatever happens on the way."""

import errno
import os
import shutil
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import picture

import vitkit
from vitkit.data.inputs.shards import ShardReader
from vitkit.data.inputs.sources import Inputs
from vitkit.data.options import InputOptions
from vitkit.inference.engines import pytorch
from vitkit.jobs import parts
from vitkit.jobs.folder import claimed

# Dies, with no chance to tidy up, just before the Nth rename.
KILLED = """
import os, signal, sys
from vitkit.cli import main
from vitkit.jobs import parts
parts._FEWEST_ROWS, parts.SAVE_SECONDS = 10, 0
left, replace = int(sys.argv[1]), os.replace

def dying(*paths):
    global left
    if not (left := left - 1):
        os.kill(os.getpid(), signal.SIGKILL)
    replace(*paths)

os.replace = dying
main([*sys.argv[2:], "--batch-size", "5"])
"""


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(pytorch, "usual_batch_size", lambda tokens, device: 5)
    monkeypatch.setattr(parts, "_FEWEST_ROWS", 10)


@pytest.fixture
def folder(photos, tmp_path):
    return shutil.copytree(photos, tmp_path / "photos")


@pytest.fixture
def reads(monkeypatch):
    """What the reader is asked for."""
    read, pixels = [], vitkit.preprocessor.Preprocessor.pixels
    monkeypatch.setattr(
        vitkit.preprocessor.Preprocessor, "pixels", lambda self, file: read.append(file) or pixels(self, file)
    )
    return read


def ids(output):
    return sorted(pq.read_table(output)["id"].to_pylist())


def names(folder):
    return sorted(map(str, folder.rglob("*.png")))


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_the_parts_are_one_table(cli, headed, folder, tmp_path, small_parts, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    (folder / "bad.png").write_text("no picture")
    out = folder / "answers"
    assert "1 images have no answer" in cli("predict", headed, folder, "--top-k", 2, "--output", out, fails=True)
    assert len(list(out.glob("*.parquet"))) == 4 and (out / ".complete").exists()
    bad, *rows = pq.read_table(out).to_pylist()
    assert (bad["id"], bad["label"], bad["predictions"]) == (str(folder / "bad.png"), None, None) and bad["error"]
    for row, answer in zip(rows, vitkit.predict(headed, folder, top_k=2).answers[1:], strict=True):
        assert (row["id"], row["status"], row["error"]) == (answer["path"], answer["status"], None)
        assert row["predictions"] == [pytest.approx(each, abs=1e-5) for each in answer["predictions"]]
        assert row["predictions"][0] == {"label": row["label"], "score": row["score"]}
    loaded = datasets.load_dataset("parquet", data_dir=str(out), split="train", cache_dir=tmp_path)
    assert sorted(loaded["id"]) == sorted(pd.read_parquet(out)["id"]) == names(folder)
    assert list(vitkit.predict(headed, folder, top_k=2, output=out, resume=True).unreadable) == [bad["id"]]


def test_embed_writes_the_same_vectors_to_a_file_and_to_parts(headed, folder, tmp_path):
    (folder / "z.png").touch()
    whole, job = (vitkit.embed(headed, folder, output=tmp_path / name) for name in ("v.parquet", "v"))
    assert whole.unreadable == job.unreadable == [str(folder / "z.png")] and whole.width == job.width
    expected, found = (pq.read_table(each.output)["embedding"].to_pylist() for each in (whole, job))
    assert found.pop() is None
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_kills_lose_and_repeat_nothing(forked, cli, headed, photos, tmp_path):
    command = "predict", headed, photos, "--output", (out := tmp_path / "out"), "--resume"
    for renames in 1, 2, 6, 5:
        assert forked("-c", KILLED, renames, *command, check=False).returncode == -9
        assert not (out / ".complete").exists()
    before = {file: file.read_bytes() for file in out.glob("*.parquet")}
    assert len(ids(out)) == len(set(ids(out))) == 25
    assert cli(*command)[0]["kept"] == 25 and ids(out) == names(photos)
    assert all(file.read_bytes() == content for file, content in before.items())
    assert not list(out.glob("*unfinished*"))


def test_resume_computes_only_what_is_missing(headed, folder, tmp_path, small_parts, reads):
    vitkit.predict(headed, folder, output=(out := tmp_path / "out"))
    missing = ids(out / "part-000001.parquet")
    (out / "part-000001.parquet").unlink()
    shutil.copy(folder / "red/0.png", folder / "z.png")
    reads.clear()
    vitkit.predict(headed, folder, output=out, resume=True, batch_size=3)
    assert sorted(reads) == [*missing, str(folder / "z.png")] and ids(out) == names(folder)


def test_resume_refuses_another_job(cli, headed, trained, folder, tmp_path):
    cli("predict", headed, folder, "--output", (out := tmp_path / "out"))
    before = contents(out)

    def refusal(*options, command="predict", model=headed):
        return cli(command, model, folder, "--output", out, "--resume", *options, fails=True)

    assert "another model" in refusal(model=trained)
    assert "--top-k 5, not 2" in refusal("--top-k", 2)
    assert "--abstain True, not False" in refusal("--no-abstain")
    assert "--precision fp32, not bf16" in refusal("--precision", "bf16")
    assert "predict, not embed" in refusal(command="embed")
    assert "one of them" in refusal("--overwrite")
    (folder / "red/13.png").unlink()
    assert "red/13.png is gone" in refusal()
    os.utime(folder / "green/3.png", (1, 1))
    assert "green/3.png has been modified" in refusal()
    shutil.copy(folder / "red/0.png", folder / "a.png")
    assert "a.png now comes where" in refusal()
    assert contents(out) == before
    shutil.copy(out / "part-000000.parquet", out / "part-000007.parquet")
    assert "same images" in refusal()
    (out / "part-000007.parquet").write_text("cut short")
    assert "part-000007.parquet is damaged" in refusal()


def test_only_a_job_is_replaced(cli, headed, folder, tmp_path):
    def refusal(output, *options, data=folder):
        return cli("predict", headed, data, "--output", output, *options, fails=True)

    cli("predict", headed, folder, "--output", (out := tmp_path / "out"))
    (out / "_notes.txt").write_text("mine")
    before = contents(out)
    assert "--resume" in refusal(out)
    assert "does not exist" in refusal(out, "--overwrite", data=tmp_path / "phtos")
    assert "GPU" in refusal(out, "--overwrite", "--gpu-decode", "--device", "cpu")
    assert "also an input" in refusal(tmp_path, "--overwrite")
    assert "not the output of a job" in refusal(folder / "red", "--overwrite", data=folder / "blue")
    with claimed(out, [], resume=True, overwrite=False):
        assert "another command" in refusal(out, "--resume")
    assert contents(out) == before
    cli("predict", headed, folder / "red", "--output", out, "--overwrite")
    assert ids(out) == names(folder / "red") and (out / "_notes.txt").exists()
    assert "goes with --output DIR" in cli("predict", headed, folder, "--resume", fails=True)


def test_drift_is_kept_across_a_resume(headed, photos, tmp_path, small_parts):
    strange = [picture((128, 128, 128), i) for i in range(40)]
    assert vitkit.predict(headed, strange).drift and vitkit.predict(headed, strange, output=tmp_path / "a").drift
    (tmp_path / "a/part-000000.parquet").unlink()
    assert vitkit.predict(headed, strange, output=tmp_path / "a", resume=True).drift
    assert not vitkit.predict(headed, photos, output=tmp_path / "b").drift


def test_a_part_counts_for_drift_just_the_images_that_it_holds(headed, photos, tmp_path, small_parts):
    vitkit.predict(headed, photos, output=tmp_path, batch_size=7)
    for part in parts.part_files(tmp_path):
        answers = parts.Tally([part]).drift.take_sums()["answers"]
        assert sum(count for _, count, _ in answers) == len(ids(part)) < 42


def test_a_slow_job_saves_often_into_few_files(tmp_path, monkeypatch):
    writer, no_drift = parts.PartWriter(tmp_path, 0, lambda: None), {"strangeness": 0, "answers": []}
    for second in range(60):
        monkeypatch.setattr(parts.time, "monotonic", lambda second=second: second)
        rows = pa.table({"id": range(4 * second, 4 * second + 4), "error": pa.nulls(4, pa.string())})
        writer.add(parts.Chunk([(4 * second, 4 * second + 4)], rows, no_drift))
        assert len(ids(tmp_path)) > 4 * (second - 5)
    assert len(list(tmp_path.iterdir())) == 1


def test_a_huge_row_group_is_never_held_whole(tmp_path):
    images = [os.urandom(1000) for _ in range(40_000)]
    pq.write_table(pa.table({"image": images}), tmp_path / "all.parquet", row_group_size=39_000)
    (shard,) = Inputs(tmp_path / "all.parquet", InputOptions()).entries()
    reader, before = ShardReader(shard), pa.total_allocated_bytes()
    for start in 5, 50, 20_000, 38_990, 39_900, 7:
        assert [each.image for each in reader.inputs(start, start + 45)] == images[start : start + 45]
        assert pa.total_allocated_bytes() - before < 15e6


@pytest.mark.parametrize("code", [errno.ENOENT, errno.EIO])
def test_a_drive_that_goes_away_leaves_the_job_to_be_resumed(cli, headed, folder, tmp_path, monkeypatch, code):
    def opened(path, *args, open=Path.open, **options):
        if path.parent.name == "green":
            raise OSError(code, os.strerror(code))
        return open(path, *args, **options)

    command = "predict", headed, folder, "--output", (out := tmp_path / "out"), "--resume"
    with monkeypatch.context() as away:
        away.setattr(Path, "open", opened)
        assert f"14 images, such as {folder / 'green/0.png'}, were out of reach" in cli(*command, fails=True)
    assert len(ids(out)) == 28 and not (out / ".complete").exists()
    assert cli(*command)[0]["kept"] == 28 and ids(out) == names(folder) and (out / ".complete").exists()


def test_resume_tries_errors_again_whatever_became_of_their_files(headed, folder, tmp_path, small_parts, reads, caplog):
    def resume():
        reads.clear()
        job = vitkit.predict(headed, folder, output=tmp_path / "day=1", resume=True)
        assert ids(job.output) == names(folder) and job.metrics["unreadable"] == len(job.unreadable)
        return sorted(job.unreadable)

    restored, removed, renamed, damaged = files = [folder / f"blue/{i}.png" for i in (1, 3, 5, 7)]
    good = restored.read_bytes()
    for file in files:
        file.write_bytes(b"damaged")
    assert resume() == list(map(str, files))
    restored.write_bytes(good)
    removed.unlink()
    renamed.unlink()
    (renamed := renamed.with_name("5b.png")).write_bytes(good)
    assert resume() == [str(damaged)] and reads == list(map(str, [restored, renamed, damaged]))
    assert "1 inputs that had no answer are gone" in caplog.text
    removed.write_bytes(good)
    damaged.unlink()
    assert resume() == [] and reads == [str(removed)]
    assert resume() == reads == []


def test_the_errors_of_tables_are_tried_again(headed, photos, tmp_path, reads):
    good, late = photos / "red/0.png", tmp_path / "late.png"
    (tmp_path / "list.csv").write_text(f"file,id\nlate.png,a\n{good},a\n")
    cells = [{"bytes": good.read_bytes(), "path": None}, {"bytes": None, "path": str(late)}]
    pq.write_table(pa.table({"image": cells * 2}), tmp_path / "all.parquet")
    data, out = [tmp_path / "list.csv", tmp_path / "all.parquet"], tmp_path / "out"
    assert vitkit.embed(headed, data, output=out).metrics["unreadable"] == 3
    shutil.copy(good, late)
    reads.clear()
    job = vitkit.embed(headed, data, output=out, resume=True)
    assert (job.count, job.unreadable, len(reads)) == (6, [], 3)
    assert sorted(pq.read_table(out)["row"].to_pylist()) == [0, 0, 1, 1, 2, 3]


def test_a_part_of_errors_alone_is_done_again(headed, tmp_path):
    pq.write_table(pa.table({"image": [b"damaged"] * 2, "split": ["train", "test"]}), tmp_path / "all.parquet")
    for _ in range(2):
        job = vitkit.predict(headed, tmp_path / "all.parquet", split="test", output=tmp_path / "out", resume=True)
        assert [each["row"] for each in job] == [1] and job.metrics["kept"] == 0


def test_a_job_of_an_earlier_release_resumes(tmp_path, monkeypatch):
    """It was stopped after four of its six files. One of those was empty."""
    monkeypatch.chdir(tmp_path)
    here = Path(__file__).parent
    out = shutil.copytree(here / "killed_job_1", Path("answers"))
    photos = shutil.copytree(here.parent / "format_2/images", Path("photos"))
    for file in photos.iterdir():
        os.utime(file, (1, 1))
    shutil.copy(photos / "1.png", photos / "1b.png")
    job = vitkit.predict(here.parent / "format_2/model", photos, output=out, resume=True, abstain=False)
    assert (job.metrics["kept"], job.unreadable, ids(out)) == (3, {}, names(photos))


def test_overwrite_keeps_the_old_answers_until_it_has_new_ones(cli, headed, folder, tmp_path, small_parts, monkeypatch):
    cli("predict", headed, folder, "--output", (out := tmp_path / "out"))
    before = contents(out)
    command = "predict", headed, (new := tmp_path / "new"), "--output", out, "--overwrite"
    new.mkdir()
    for i in range(7):
        (new / f"{i}.png").write_text("no picture")
    assert "left as it was" in cli(*command, fails=True) and contents(out) == before
    shutil.copy(folder / "red/0.png", new / "7.png")

    def full(*args, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as disk:
        disk.setattr(pq, "ParquetWriter", full)
        assert "free space" in cli(*command, fails=True) and contents(out) == before
    assert "7 images have no answer" in cli(*command, fails=True) and ids(out) == names(new)


@pytest.mark.parametrize(("renames", "survivor"), [(3, "."), (5, "red")])
def test_a_killed_overwrite_leaves_one_job_or_the_other(forked, cli, headed, photos, tmp_path, renames, survivor):
    cli("predict", headed, photos, "--output", (out := tmp_path / "out"))
    command = "predict", headed, photos / "red", "--output", out, "--overwrite"
    assert forked("-c", KILLED, renames, *command, check=False).returncode == -9
    assert cli("predict", headed, photos / survivor, "--output", out, "--resume")[0]["kept"]
    assert ids(out) == names(photos / survivor) and not list(out.glob("*unfinished*"))
