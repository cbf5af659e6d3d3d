"""`predict` and `embed` take whatever DATA is, and give the answers that the same images get as files."""

import csv
import json
import shutil
import tarfile

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import put, python
from PIL import Image

import vitkit
from vitkit.data.files import natural_order, walk_images
from vitkit.data.inputs.sources import Inputs
from vitkit.data.options import InputOptions


@pytest.fixture(scope="module")
def files(photos):
    return [photos / colour / f"{i}.png" for colour in ("blue", "green", "red") for i in range(4)]


@pytest.fixture(scope="module")
def scores(headed, files):
    return pytest.approx([each[0]["score"] for each in vitkit.Classifier(headed).predict(files)], abs=1e-5)


def table(files, **columns):
    return pa.table({"picture": [{"bytes": file.read_bytes(), "path": None} for file in files], **columns})


def copied(files, folder):
    folder.mkdir(parents=True)
    for i, file in enumerate(files):
        shutil.copy(file, folder / f"{i}.png")
    return folder


def listed(data, **options):
    return list(Inputs(data, InputOptions(**options), is_strict=True))


def make(kind, files, root):
    """The data, and the ids that it should get."""
    numbers, names = list(range(100, 112)), [f"{i}.png" for i in range(12)]
    dataset = datasets.Dataset(table(files, id=numbers)).cast_column("picture", datasets.Image())
    folder = copied(files, root / "images")
    if kind in ("zip", "gztar"):
        archive = shutil.make_archive(root / "all", kind, folder)
        return archive, [f"{archive}/{name}" for name in names]
    if kind == "tar shards":
        archive = shutil.make_archive(root / "shards/0", "tar", folder)
        return root / "shards", [f"{archive}/{name}" for name in names]
    if kind == "parquet":
        pq.write_table(table(files, id=numbers), root / "all.parquet", row_group_size=5)
        return root / "all.parquet", numbers
    if kind in ("parquet folder", "parquet pattern"):
        (root / "set").mkdir()
        for i in 0, 1:
            pq.write_table(table(files[6 * i : 6 * i + 6]), root / f"set/{i}.parquet")
        ids = [f"{root}/set/{i}.parquet#{row}" for i in (0, 1) for row in range(6)]
        return root / ("set" if kind == "parquet folder" else "set/*.parquet"), ids
    if kind == "parquet of paths":
        pq.write_table(pa.table({"file": names, "image_id": numbers}), folder / "list.parquet")
        return folder / "list.parquet", numbers
    if kind == "csv":
        (root / "list.csv").write_text("\n".join(["file", *names]))
        return root / "list.csv", names
    if kind == "saved dataset":
        dataset.save_to_disk(root / "saved", num_shards=2)
        return root / "saved", numbers
    if kind == "arrays":
        return (np.asarray(Image.open(file)) for file in files), [f"image {i + 1}" for i in range(12)]
    if kind == "frame":
        return pd.DataFrame({"path": files, "id": numbers}), numbers
    return dataset, numbers


@pytest.mark.parametrize(
    "kind",
    [
        *("zip", "gztar", "tar shards", "parquet", "parquet folder", "parquet pattern", "parquet of paths"),
        *("csv", "saved dataset", "arrays", "frame", "dataset"),
    ],
)
def test_every_kind_of_data(kind, headed, files, scores, tmp_path):
    data, ids = make(kind, files, tmp_path)
    stored = vitkit.predict(headed, data, output=tmp_path / "out")
    rows = pq.read_table(tmp_path / "out").to_pydict()
    assert rows["id"] == ids and rows["score"] == scores and stored.labels == rows["label"]
    if kind != "arrays":
        answers = vitkit.predict(headed, data)
        assert [each.get("id", each["path"]) for each in answers] == ids
        assert [each["predictions"][0]["score"] for each in answers] == scores


def test_a_hub_dataset_is_read_where_it_is(forked, headed, files, scores, tmp_path):
    pq.write_table(table(files, id=range(12)), tmp_path / "all.parquet", row_group_size=5)
    content = (tmp_path / "all.parquet").read_bytes()
    forked.hub.repos["me/colours"] = {"train.parquet": content, "test.parquet": content}
    forked("-m", "vitkit", "predict", headed, "me/colours", "--split", "test", "--output", tmp_path / "out")
    rows = pq.read_table(tmp_path / "out").to_pydict()
    assert (rows["id"], rows["score"], set(rows["source"])) == ([*range(12)], scores, {"me/colours/test.parquet"})


def test_repeated_ids_stay_and_their_rows_tell_them_apart(cli, headed, files, tmp_path):
    data = tmp_path / "all.parquet"
    pq.write_table(table(files[:3], id=[1, 2, 3], patient=["007", "007", None]), data)
    records = cli("predict", headed, data, "--id-column", "patient", "--top-k", 1, "--csv", tmp_path / "answers.csv")
    assert [(each["id"], each["row"]) for each in records] == [("007", 0), ("007", 1), (None, 2)]
    with (tmp_path / "answers.csv").open(encoding="utf-8-sig") as file:
        assert [row["id"] for row in csv.DictReader(file)] == ["007", "007", ""]
    cli("embed", headed, data, "--output", tmp_path / "v.parquet")
    assert pq.read_table(tmp_path / "v.parquet")["id"].to_pylist() == ["1", "2", "3"]
    assert "--id-column with one of" in cli("predict", headed, data, "--id-column", "patent", fails=True)
    assert "in a table" in cli("predict", headed, data, "--sort-into", tmp_path / "sorted", fails=True)


def test_one_split(headed, files, tmp_path):
    root = put(tmp_path / "set", "train/cat/1.png", "train/dog/2.png", "valid/cat/3.png", "test/4.png")
    assert [each.id for each in listed(root, split="validation")] == [str(root / "valid/cat/3.png")]
    (root / "labels.csv").write_text("file,split\n1.png,test\n2.png,train\n")
    assert [each.image for each in listed(root, split="test")] == [str(root / "train/cat/1.png")]
    assert len(listed(root)) == 4
    pq.write_table(table(files[:4], split=["train", "val", "val", "train"]), tmp_path / "all.parquet")
    for resume in False, True:
        vitkit.predict(headed, tmp_path / "all.parquet", split="validation", output=tmp_path / "out", resume=resume)
        assert pq.read_table(tmp_path / "out")["row"].to_pylist() == [1, 2]
    with pytest.raises(ValueError, match="no split 'test'"):
        listed(tmp_path / "all.parquet", split="test")


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_a_long_manifest_is_read_in_pieces(suffix, tmp_path, monkeypatch):
    monkeypatch.setattr("vitkit.data.tables.text_tables._PIECE_LENGTH", 100)
    put(tmp_path, *(f"images/{i}.png" for i in range(40) if i != 30))
    frame = pd.DataFrame({"file": [f"{i}.png" for i in range(40)], "note": 'one, "two"\nthree', "id": range(40)})
    (manifest := tmp_path / f"lists/all.{suffix}").parent.mkdir()
    frame.to_csv(manifest, index=False) if suffix == "csv" else frame.to_json(manifest, orient="records", lines=True)
    found = listed(manifest)
    assert [(each.id, each.row) for each in found] == [(str(i), i) for i in range(40)]
    assert [each.image for each in found] == [None if i == 30 else f"{tmp_path}/images/{i}.png" for i in range(40)]
    assert f"line {62 if suffix == 'csv' else 31}: there is no file 30.png" in found[30].error


def test_a_large_folder_is_sorted_on_the_disk(tmp_path, monkeypatch):
    monkeypatch.setattr("vitkit.data.files._NAMES_IN_MEMORY", 7)
    names = [f"{start}{i}.png" for start in ("a", "A", "a0", "") for i in range(12)]
    for name in names:
        (tmp_path / name).touch()
    assert list(walk_images(str(tmp_path), {})) == [str(tmp_path / name) for name in natural_order(names)]


def test_an_archive_is_sorted_by_copying(cli, headed, files, tmp_path):
    archive, _ = make("zip", files, tmp_path)
    assert "drop --link" in cli("predict", headed, archive, "--sort-into", tmp_path / "s", "--link", fails=True)
    cli("predict", headed, archive, "--sort-into", tmp_path / "s", "--no-abstain")
    assert (tmp_path / "s/red/11.png").read_bytes() == files[11].read_bytes()


def test_outputs_are_checked_before_the_model_is_opened(cli, photos, tmp_path):
    (taken := tmp_path / "taken").touch()
    (model := tmp_path / "no-model").mkdir()
    for flag, says in ("--csv", "exists"), ("--sort-into", "is a file"), ("--output", "is a file"):
        assert says in cli("predict", model, photos, flag, taken, fails=True)


def test_one_photo_needs_no_library_for_tables(headed, files):
    code = "import sys, json, vitkit.cli; vitkit.cli.main(sys.argv[1:]); print(json.dumps(list(sys.modules)))"
    loaded = json.loads(python("-c", code, "predict", headed, files[0]).stdout.splitlines()[-1])
    assert not {"pyarrow", "datasets", "pandas", "ray", "transformers", "sqlite3"} & set(loaded)


@pytest.mark.parametrize("count", [2, 101])
def test_a_parquet_file_hides_no_photos_beside_it(files, tmp_path, count):
    names = [f"{i}.png" for i in range(count)]
    root = put(tmp_path / "photos", *names)
    loose = [str(root / name) for name in names]
    pq.write_table(pa.table({"file": names, "md5": [b"no picture"] * count}), root / "notes.parquet")
    (root / "broken.parquet").write_text("cut short")
    assert [each.id for each in listed(root)] == loose
    pq.write_table(table(files[:2], id=[7, 8]), root / "more.parquet")
    with pytest.raises(ValueError, match=r"broken\.parquet is not a whole"):
        listed(root)
    (root / "broken.parquet").unlink()
    assert [each.id for each in listed(root)] == [each.id for each in listed(root, split="train")]
    assert [each.id for each in listed(root)] == [*loose, 7, 8]


def test_what_describes_a_photo_gives_it_no_second_answer(tmp_path):
    album = put(tmp_path / "album", "a.jpg", "b.png")
    (album / "a.jpg.supplemental-metadata.json").write_text('{"title": "a.jpg"}')
    (album / "b.txt").write_text("a caption")
    (album / "b.xmp").write_text("<x:xmpmeta/>")
    photos = [str(album / "a.jpg"), str(album / "b.png")]
    assert sorted(each.image for each in listed(album.iterdir())) == photos
    with pytest.raises(ValueError, match="holds no images"):
        list(Inputs([album / "b.txt", album / "b.xmp"], InputOptions()))
    put(tmp_path, "c.png")
    (album / "labels.csv").write_text("file,label\na.jpg,cat\n../c.png,dog\n")
    for data in sorted(album.iterdir()), album / "*", [album, album / "labels.csv"]:
        assert [each.image for each in listed(data)] == [*photos, f"{album}/../c.png"]
    for names in sorted(album.iterdir()), sorted(album.iterdir(), reverse=True):
        assert sorted(each.image for each in listed(iter(names))) == [f"{album}/../c.png", *photos]


def test_empty_shards_are_passed_over(files, tmp_path):
    archive, ids = make("tar shards", files, tmp_path)
    tarfile.open(archive / "1.tar", "w").close()
    assert [each.id for each in listed(archive)] == ids
    dataset = datasets.Dataset(table(files))
    splits = datasets.DatasetDict(train=dataset, test=dataset.select([]))
    splits.save_to_disk(tmp_path / "saved")
    assert len(listed(splits)) == len(listed(tmp_path / "saved")) == 12


def test_patterns(tmp_path):
    root = put(tmp_path / "photos [2024]", "cat/2.png", "cat/10.png", "cat/old/1.png", "#recycle/3.png", "a[1].png")

    def found(pattern):
        return [each.id.removeprefix(f"{root}/") for each in listed(root / pattern)]

    assert found("*/*.png") == ["cat/2.png", "cat/10.png"]
    assert found("**") == found("*") == ["a[1].png", "cat/2.png", "cat/10.png", "cat/old/1.png"]
    assert found("a[1].png") == ["a[1].png"]
    with pytest.raises(FileNotFoundError, match=r"\*\.jpg does not exist"):
        found("*.jpg")


@pytest.mark.parametrize("column", [np.array, pd.Index, pa.array, lambda paths: pd.Series(paths, range(5, 17))])
def test_an_array_of_paths_is_a_list(headed, files, scores, column):
    paths = list(map(str, files))
    assert [each.id for each in listed(column(paths))] == paths
    assert [each[0]["score"] for each in vitkit.Classifier(headed).predict(column(paths))] == scores


def test_an_output_may_have_a_colon_but_is_no_url(cli, headed, files, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        assert len(vitkit.predict(headed, files, output="run-12:30", resume=True).labels) == 12
    assert vitkit.embed(headed, files, output="run-12:30/v.parquet").count == 12
    assert "is a URL" in cli("predict", headed, files[0], "--output", "https://127.0.0.1:9/answers", fails=True)
