"""Photos as cameras, drives and clouds leave them: no class comes or goes in silence, and nor does a photo."""

import plistlib

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import counts, picture, put
from PIL import Image

import vitkit
from vitkit.data.preparation import prepare
from vitkit.data.sources import load_data
from vitkit.image_reading import ImageError, read_image

PETS = {"train": {"cat": 1, "dog": 1}}
DICOM = bytes(128) + b"DICM" + bytes(20)


@pytest.fixture
def pets(tmp_path):
    return put(tmp_path, "cat/1.png", "dog/1.png")


@pytest.mark.parametrize("folder", ["good", "train/good"])
def test_a_lone_folder_is_a_class_whatever_its_files_are_called(tmp_path, folder):
    put(tmp_path, *(f"{folder}/{part}_{i}.png" for part in ("bolt", "nut") for i in range(2)))
    found = vitkit.inspect(tmp_path)
    assert found.classes == ["good"] and "--layout file-names" in found.warnings[0]
    assert counts(tmp_path, layout="file-names") == {"train": {"bolt": 2, "nut": 2}}


def test_a_file_servers_folders_are_no_classes(pets):
    put(pets, "#recycle/cat/2.png", "@Recycle/3.png", "cat/#snapshot/1.png", "System Volume Information/4.png")
    found = vitkit.inspect(pets)
    assert found.splits == PETS and not found.warnings and str(pets / "#recycle") in found.ignored


def test_a_folder_that_is_only_marked_as_a_servers_is_a_class_with_a_warning(tmp_path):
    found = vitkit.inspect(put(tmp_path, "#1/a.png", "recycle/b.png", "@Bin/c.png"))
    assert set(found.classes) == {"#1", "recycle", "@Bin"} and "taking @Bin in" in found.warnings[0]


@pytest.mark.parametrize(
    ("name", "content", "says"),
    [
        (".1.HEIC.icloud", plistlib.dumps({"NSURLNameKey": "1.HEIC"}, fmt=plistlib.FMT_BINARY), "download it"),
        ("1.RAF", b"FUJIFILMCCD-RAW 0201", "camera RAW"),
        ("1.orf", b"IIRO" + bytes(40), "camera RAW"),
        ("IM000001", DICOM, "DICOM"),
        ("1.2.840.113619", DICOM, "DICOM"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_photo_that_cannot_be_used_is_named(pets, caplog, name, content, says):
    (pets / "hen").mkdir()
    (pets / "hen" / name).write_bytes(content)
    (pets / "hen/.notes.txt.icloud").touch()
    ((file, fault),) = vitkit.inspect(pets).unreadable.items()
    assert file == str(pets / "hen" / name) and says in fault
    prepare(load_data(pets), skip_unreadable=True)
    assert "no train image of the class hen is readable" in caplog.text


@pytest.mark.parametrize(("name", "tags"), [("1.NEF", {254: 1}), ("1.cr2", {}), ("renamed.tif", {254: 1})])
def test_a_raw_files_thumbnail_is_not_the_photo(tmp_path, name, tags):
    picture((9, 9, 9), 0).save(tmp_path / name, "TIFF", tiffinfo=tags)
    with Image.open(tmp_path / name) as opened:
        for source in tmp_path / name, opened:
            with pytest.raises(ImageError, match="camera RAW"):
                read_image(source)


def test_a_raw_file_beside_its_jpeg_is_the_same_photo(pets):
    put(pets, "cat/2.JPG")
    (pets / "cat/2.CR3").write_bytes(b"raw")
    found = vitkit.inspect(pets)
    assert (found.images, found.unreadable, list(found.ignored)) == ({"train": 3}, {}, [str(pets / "cat/2.CR3")])


def test_a_class_with_no_images_is_named(pets):
    for name in "hen", "annotations":
        (pets / name).mkdir()
        (pets / name / "1.mp4").write_bytes(b"no picture")
    (pets / "owl").symlink_to("/a/drive/that/is/away")
    put(pets, "my-model/config.json", "my-model/model.safetensors")
    (warning,) = vitkit.inspect(pets).warnings
    assert f"no images in {pets / 'hen'}, {pets / 'owl'}, so" in warning


def test_a_pattern_or_an_array_of_paths(pets, caplog):
    (pets / "cat/notes.txt").write_text("no picture")
    put(pets, "#recycle/1.png")
    files = [str(pets / "cat/1.png"), str(pets / "dog/1.png")]
    rows = np.array([files, ["cat", "dog"]]).T
    for data in pets / "*/*.png", pets / "**", np.array(files), pd.Series(files, [7, 3]), rows, np.array([str(pets)]):
        assert counts(data) == PETS
    assert f"as the folder {pets}, with the classes cat, dog" in caplog.text
    with pytest.raises(FileNotFoundError, match="does not exist"):
        counts(pets / "*/*.jpg")


def shard(*labels):
    images = [{"bytes": b"never decoded", "path": None}] * len(labels)
    return pa.table({"image": images, "label": labels})


@pytest.mark.parametrize("stream", [False, True])
def test_empty_shards_and_row_groups_are_passed_over(tmp_path, stream):
    rows = shard("cat", "dog")
    pq.write_table(rows[:0], tmp_path / "0.parquet")
    with pq.ParquetWriter(tmp_path / "1.parquet", rows.schema) as writer:
        writer.write_table(rows[:0])
        writer.write_table(rows)
    assert counts(tmp_path, stream=stream) == counts(sorted(tmp_path.iterdir()), stream=stream) == PETS


def test_photos_that_a_parquet_file_displaces_are_named(tmp_path, caplog):
    pq.write_table(shard("cat", "dog"), put(tmp_path, "1.png") / "all.parquet")
    assert counts(tmp_path) == PETS and f"left out: {tmp_path / '1.png'}" in caplog.text
