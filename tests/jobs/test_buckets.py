"""Jobs whose inputs and output are on a real S3 server."""

import io
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import vitkit
from vitkit.jobs import parts
from vitkit.support.buckets import BucketPath


def answers(bucket, key):
    return pq.read_table(f"{bucket.name}/{key}", filesystem=bucket.system).to_pylist()


def as_parquet(**columns):
    pq.write_table(pa.table(columns), content := io.BytesIO(), row_group_size=8)
    return content.getvalue()


def test_a_job_reads_and_writes_a_bucket_and_nothing_else(cli, bucket, headed, photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bucket.put_folder("my photos", photos)
    for key in "notes.txt", ".hidden.png", "red/50% off #1.png":
        bucket.put(f"my photos/{key}", b"no picture")
    command = "predict", headed, f"{bucket.url}/my photos/", "--output", f"{bucket.url}/my photos/out"
    assert "1 images have no answer" in cli(*command, fails=True)
    here = {each["path"].removeprefix(f"{photos}/"): each["predictions"] for each in vitkit.predict(headed, photos)}
    there = {row["id"].removeprefix(f"{bucket.url}/my photos/"): row for row in answers(bucket, "my photos/out")}
    assert there.pop("red/50% off #1.png")["error"].startswith("not an image")
    assert {name: row["score"] for name, row in there.items()} == pytest.approx(
        {name: best["score"] for name, (best, *_) in here.items()}, abs=1e-5
    )
    assert bucket.names("my photos/out") == [".complete", ".vitkit-inputs", ".vitkit-job.json", "part-000000.parquet"]
    assert not list(tmp_path.iterdir())

    assert "pass --resume" in cli(*command, fails=True)
    bucket.put("my photos/red/50% off #1.png", (photos / "red/0.png").read_bytes())
    assert cli(*command, "--resume")[0]["kept"] == 42 and len(answers(bucket, "my photos/out")) == 43
    bucket.put("my photos/red/0.png", b"changed")
    assert "0.png has been modified" in cli(*command, "--resume", fails=True)
    job = vitkit.predict(headed, f"{bucket.url}/my photos/*/1?.png", output=command[-1], overwrite=True)
    assert sorted(job.labels) == ["blue"] * 4 + ["green"] * 4 + ["red"] * 4
    assert job.metrics["output"] == command[-1] and len(bucket.names("my photos/out")) == 4


def test_tables_and_archives_in_a_bucket(bucket, headed, photos, tmp_path):
    files = sorted(photos.glob("*/[01].png"))
    bucket.put_folder("set", photos)
    bucket.put("set/list.csv", "\n".join(["file", *(str(each.relative_to(photos)) for each in files)]).encode())
    bucket.put("set/list.parquet", as_parquet(file=[f"{bucket.url}/set/{each.relative_to(photos)}" for each in files]))
    for split in "train", "test":
        bucket.put(f"shards/{split}-0.parquet", as_parquet(image=[each.read_bytes() for each in files]))
    with open(shutil.make_archive(tmp_path / "red", "tar", photos, "red"), "rb") as archive:  # noqa: PTH123
        bucket.put("red.tar", archive.read())

    def labels(key, **options):
        return vitkit.predict(headed, f"{bucket.url}/{key}", output=tmp_path / "out", overwrite=True, **options).labels

    expected = [each.parent.name for each in files]
    assert labels("set/list.csv") == labels("set/list.parquet") == labels("shards", split="test") == expected
    assert labels("shards/*.parquet") == expected * 2 and labels("red.tar") == ["red"] * 14
    assert len(labels("set")) == 42 and vitkit.predict(headed, f"{bucket.url}/set/red/0.png").labels == ["red"]


def test_faults_name_the_address(cli, bucket, headed, photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bucket.put("theirs/notes.txt", b"mine")
    assert f"no files at {bucket.url}/typo" in cli("predict", headed, f"{bucket.url}/typo", fails=True)
    assert "is not empty" in cli("predict", headed, photos, "--output", f"{bucket.url}/theirs", fails=True)
    assert "only a job" in cli("predict", headed, photos, "--csv", f"{bucket.url}/a.csv", fails=True)
    assert "is a URL" in cli("train", f"{bucket.url}/theirs", "--output", "model", fails=True)
    assert "hush" not in cli("predict", headed, "s3://me:hush@bucket/photos", fails=True)
    assert bucket.names("") == ["theirs"] and bucket.names("theirs") == ["notes.txt"] and not list(tmp_path.iterdir())


def test_a_second_command_stops_the_first(bucket, headed, photos, monkeypatch):
    monkeypatch.setattr(parts, "SAVE_SECONDS", 0)
    output, save, resumed = f"{bucket.url}/out", parts.PartWriter.save, []

    def interrupted(writer):
        save(writer)
        if not resumed:
            resumed.append(True)
            assert vitkit.predict(headed, photos, output=output, resume=True).metrics["kept"] == 5

    monkeypatch.setattr(parts.PartWriter, "save", interrupted)
    with pytest.raises(FileExistsError, match="another command has taken over"):
        vitkit.predict(headed, photos, output=output, batch_size=5)
    ids = [row["id"] for row in answers(bucket, "out")]
    assert len(ids) == len(set(ids)) == 42 and ".complete" in bucket.names("out")


@pytest.mark.parametrize(("step", "top_k"), [("rmdir", 1), ("replace", 2)])
def test_a_broken_overwrite_leaves_one_job_or_the_other(bucket, headed, photos, monkeypatch, step, top_k):
    output = f"{bucket.url}/out"
    vitkit.predict(headed, photos, output=output, top_k=1)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(BucketPath, step, lambda *_: 1 / 0)
        vitkit.predict(headed, photos, output=output, top_k=2, overwrite=True, batch_size=5)
    assert vitkit.predict(headed, photos, output=output, top_k=top_k, resume=True).metrics["kept"] > 0
    assert [len(row["predictions"]) for row in answers(bucket, "out")] == [top_k] * 42
