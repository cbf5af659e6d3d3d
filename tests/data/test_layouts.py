"""Data as it is published."""

import io
import json
import shutil
import tarfile
import zipfile

import openpyxl
import pytest
from helpers import counts, put

from vitkit.data import archives
from vitkit.data.sources import load_data
from vitkit.heads.tasks import MULTI_LABEL, SINGLE_LABEL

PETS = {"cat": 2, "dog": 1}
FILES = "a.png b.png c.png"


def tree(root, images, **texts):
    """In a keyword, "__" stands for a slash and the last "_" for a dot."""
    put(root, *images.split())
    for name, text in texts.items():
        file = root / ".".join(name.replace("__", "/").rsplit("_", 1))
        file.parent.mkdir(exist_ok=True)
        file.write_text(text)
    return root


@pytest.mark.parametrize(
    ("images", "texts", "layout", "expected"),
    [
        (FILES, {"_classes_csv": "filename, cat, dog\na.png, 1, 0\nb.png, 1, 0\nc.png, 0, 1"}, "manifests", {}),
        (FILES, {"train_csv": "id,cat,dog\na,1.0,0.0\nb,1.00E+00,False\nc,0.0,1.0"}, "manifests", {}),
        (FILES, {"list_txt": "a.png cat\nb.png  cat\nc.png dog\n"}, "other-manifests", {}),
        (FILES, {"labels_csv": "image,x,y,animal\na.png,1,2,cat\nb.png,3,4,cat\nc.png,5,6,dog"}, "manifests", {}),
        ("archive/pets/cat/a.png archive/pets/cat/b.png archive/pets/dog/c.png", {}, "class-folders", {}),
        ("cat/images/a.png cat/images/b.png cat/masks/a.png dog/images/c.png", {}, "class-folders", {}),
        ("cat/a.png cat/b.png dog/c.png _unsure/d.png _unknown/e.png", {}, "class-folders", {}),
        ("cat/a.png cat/b.png dog/c.png", {"state_json": "{}"}, "class-folders", {}),
        (
            "pets_train_aug/cat/a.png pets_train_aug/cat/b.png pets_train_aug/dog/c.png pets_test/cat/d.png",
            {},
            "split-folders",
            {"test": {"cat": 1}},
        ),
        ("cat.0.jpg cat.1.jpg dog.0.jpg dog.1.jpg", {}, "file-names", {"train": {"cat": 2, "dog": 2}}),
        (
            "Train_2023/cat/a.png Train_2023/cat/b.png Train_2023/dog/c.png Test_2024/cat/d.png",
            {},
            "split-folders",
            {"test": {"cat": 1}},
        ),
        (
            "cat/train/a.png cat/train/b.png dog/train/c.png dog/val/d.png",
            {},
            "splits-in-classes",
            {"validation": {"dog": 1}},
        ),
        (
            "train/cat/a.png train/cat/b.png train/dog/c.png val/d.png",
            {"val_csv": "file,label\nd.png,dog"},
            "manifests",
            {"validation": {"dog": 1}},
        ),
        (
            "train/1.png train/2.png train/3.png test/1.png",
            {"train_csv": "id,label\n1,cat\n2,cat\n3,dog", "test_csv": "id\n1"},
            "manifests",
            {},
        ),
    ],
)
def test_layouts(cli, tmp_path, images, texts, layout, expected):
    found = cli("inspect", tree(tmp_path, images, **texts))
    assert (found["layout"], found["splits"]) == (layout, {"train": PETS} | expected)


@pytest.mark.parametrize("inner", [["a.png", "b.png"], ["2024/a.png", "2024/b.png"]])
@pytest.mark.parametrize("classes", [["test tube", "train car"], ["beaker", "test tube", "train car"]])
def test_classes_that_mention_splits(tmp_path, classes, inner):
    put(tmp_path, *(f"train/{name}/{file}" for name in classes for file in inner), f"val/test tube/{inner[0]}")
    assert counts(tmp_path / "train") == {"train": dict.fromkeys(classes, 2)}
    assert counts(tmp_path)["validation"] == {"test tube": 1}


def test_the_same_ids_in_two_splits_are_each_splits_own(tmp_path):
    tree(tmp_path, "train/1.png test/1.png", train_csv="id,label\n1,cat", test_csv="id,label\n1,dog")
    files = {name: list(split) for name, split in load_data(tmp_path).splits.items()}
    assert files == {name: [str(tmp_path / name / "1.png")] for name in ("train", "test")}


@pytest.mark.parametrize(
    ("text", "expected", "task"),
    [
        ('file,label\na.png,"[0, 1, 0]"\nb.png,"[0, 0, 1]"\nc.png,"[0, 0, 1]"', {"1": 1, "2": 2}, SINGLE_LABEL),
        ("file,cat,dog\na.png,1,1\nb.png,0,1\nc.png,0,0", {"cat": 1, "dog": 2}, MULTI_LABEL),
        ("a.png 1.0\nb.png 2.0\nc.png 2.0", {"1.0": 1, "2.0": 2}, SINGLE_LABEL),
    ],
)
def test_numbers_as_labels(tmp_path, text, expected, task):
    data = load_data(tree(tmp_path, FILES, labels_csv=text))
    assert (data.splits["train"].counts(), data.task) == (expected, task)


@pytest.mark.parametrize(
    ("images", "texts", "says"),
    [
        (FILES, {"labels_csv": "file,label\na.png,cat\nb.png,#N/A"}, "line 3 has a spreadsheet's error"),
        (FILES, {"labels_csv": "file,cat,dog\na.png,1,0\nb.png,?,1\nc.png,0,1"}, "line 3 has '?'"),
        (FILES, {"labels_csv": "file,kind,old,wet\na.png,cat,1,1\nb.png,dog,0,1"}, "or --label-column one-hot"),
        (FILES, {"labels_csv": "file,label\nhttps://example.invalid/z.png,cat"}, "names a URL"),
        ("images/a.png masks/a.png", {}, "segmentation"),
        ("cat/a.png dog/b.png test/c.png", {}, "named as a split"),
        ("train_x/cat/a.png train_x/dog/a.png test_y/cat/a.png test_y/dog/a.png", {}, "could be splits or classes"),
        ("train/cat/a.png train/dog/a.png test_y/a.png", {}, "could be splits or classes"),
        ("train/cat/a.png train/dog/b.png extra/cat/c.png", {}, "--layout split-folders"),
        ("images/a.png", {"labels__a_txt": "0 0.5 0.5 0.2 0.2"}, "detection set, in YOLO"),
        ("JPEGImages/a.png", {"Annotations__a_xml": "<object><bndbox></bndbox></object>"}, "detection set, in Pascal"),
        ("a.png", {"coco_json": json.dumps({"images": [], "annotations": [{"bbox": []}]})}, "detection set, in COCO"),
    ],
)
def test_refusals_name_their_cause(cli, tmp_path, images, texts, says):
    assert says in cli("inspect", tree(tmp_path, images, **texts), fails=True)


@pytest.mark.parametrize(
    ("rows", "says"),
    [
        ("a.png,1\nb.png,1.0\nc.png,2\nd.png,2", "reading the label '1.0' as '1'"),
        ("a.png,red big\nb.png,red small\nc.png,blue big\nd.png,blue small", "--label-separator"),
    ],
)
def test_doubtful_cells_get_a_warning(cli, tmp_path, rows, says):
    found = cli("inspect", tree(tmp_path, f"{FILES} d.png", labels_csv=f"file,label\n{rows}"))
    assert says in found["warnings"][0] and "label from 'label'" in cli.err
    assert list(found["columns"].values()) == [{"image": ["file"], "label": ["label"]}]


def test_flags_choose_between_two_readings(tmp_path):
    tree(tmp_path / "one", "train/cat/a.png train/dog/b.png extra/cat/c.png")
    assert counts(tmp_path / "one", layout="split-folders") == {"train": {"cat": 1, "dog": 1}}
    assert counts(tmp_path / "one", layout="class-folders") == {"train": {"extra": 1, "train": 2}}
    tree(tmp_path / "two", "a.png b.png", labels_csv="file,kind,old,wet\na.png,cat,1,1\nb.png,dog,0,1")
    assert counts(tmp_path / "two", label_column="one-hot") == {"train": {"old": 1, "wet": 2}}
    with pytest.raises(ValueError, match="pass --layout with one of"):
        counts(tmp_path, layout="best")


def test_a_url_is_not_fetched():
    with pytest.raises(ValueError, match="give the dataset's id, some/pets"):
        load_data("https://huggingface.co/datasets/some/pets")


def test_a_workbook(tmp_path):
    book = openpyxl.Workbook()
    for row in ("Survey",), (), ("File", "Label"), ("a.png", 1.0), ("b.png", 1), ("c.png", "007"):
        book.active.append(row)
    book.save(tree(tmp_path, FILES) / "labels.xlsx")
    assert counts(tmp_path / "labels.xlsx") == counts(tmp_path) == {"train": {"1": 2, "007": 1}}


def test_a_workbook_with_merged_and_stray_cells(tmp_path):
    sheet = openpyxl.Workbook().active
    for row in ("Survey",), ("File", "Label_x000D_"), ("a.png_x000D_", "cat_x000D_\n"), ("b.png",), ("c.png", "dog"):
        sheet.append(row)
    sheet.merge_cells("A1:B1")
    sheet.merge_cells("B3:B4")
    sheet["XFD1048576"].font = sheet["XFD4"].font = openpyxl.styles.Font(bold=True)
    sheet.parent.save(tree(tmp_path, FILES) / "labels.xlsx")
    assert counts(tmp_path / "labels.xlsx") == {"train": PETS}


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_an_archive_is_read_as_its_folder_until_the_cache_is_cleared(cli, tmp_path, monkeypatch, kind):
    monkeypatch.setenv("VITKIT_CACHE", str(tmp_path / "cache"))
    tree(tmp_path / "data/pets", FILES, labels_csv="file,label\na.png,cat\nb.png,cat\nc.png,dog")
    assert counts(shutil.make_archive(tmp_path / "pets", kind, tmp_path / "data")) == {"train": PETS}
    assert cli("cache")["archive_bytes"] > cli("cache", "--clear")["archive_bytes"] == 0


def test_several_sources_are_joined_split_by_split(tmp_path):
    put(tmp_path, "january/cat/a.png", "january/dog/b.png", "february/train/Cat/c.png", "february/test/dog/d.png")
    put(tmp_path, "march/bird/e.png")
    months = [tmp_path / name for name in ("january", "february", "march")]
    assert counts(months) == {"train": {"bird": 1, "cat": 2, "dog": 1}, "test": {"dog": 1}}
    with pytest.raises(OSError, match="april"):
        load_data([*months, tmp_path / "april"])
    with pytest.raises(ValueError, match="has no label"):
        load_data([months[0] / "cat/a.png"])


def test_an_absolute_name_is_unpacked_inside(tmp_path, monkeypatch):
    monkeypatch.setenv("VITKIT_CACHE", str(tmp_path / "cache"))
    with zipfile.ZipFile(tmp_path / "pets.zip", "w") as archive:
        for name in tmp_path / "out.png", "C:/out.png":
            archive.writestr(str(name), b"x")
    folder = archives.unpacked(tmp_path / "pets.zip")
    assert [file.is_relative_to(folder) for file in tmp_path.rglob("out.png")] == [True, True]


@pytest.mark.parametrize("name", ["../out.png", "cat/../../out.png", "..\\out.png"])
def test_no_member_lands_outside(tmp_path, monkeypatch, name):
    monkeypatch.setenv("VITKIT_CACHE", str(tmp_path / "cache"))
    with zipfile.ZipFile(tmp_path / "pets.zip", "w") as archive:
        archive.writestr(name, b"x")
    with pytest.raises(ValueError, match="outside the destination"):
        load_data(tmp_path / "pets.zip")
    assert not list(tmp_path.rglob("*out.png"))


def test_links_and_bombs_are_refused(tmp_path, monkeypatch):
    link = tarfile.TarInfo("cat")
    link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path)
    with tarfile.open(tmp_path / "link.tar.gz", "w:gz") as archive:
        archive.addfile(link, io.BytesIO())
    with pytest.raises(ValueError, match="is a link"):
        load_data(tmp_path / "link.tar.gz")
    monkeypatch.setattr(archives, "_ALWAYS_ALLOWED_BYTES", 2**10)
    with zipfile.ZipFile(tmp_path / "bomb.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("cat/a.png", bytes(2**22))
    with pytest.raises(ValueError, match="more than its limit"):
        load_data(tmp_path / "bomb.zip")
