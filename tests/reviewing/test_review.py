import shutil

import pytest
from helpers import AWKWARD_NAMES, COLOURS, make_photos, picture, scene

import vitkit
from vitkit.data.sources import load_data
from vitkit.features.reader import FeatureReader


@pytest.fixture
def hurried(tmp_path):
    """Two photos are in the wrong folder."""
    photos = make_photos(tmp_path / "photos/train", 20, AWKWARD_NAMES)
    first, second, third = (photos / name for name in AWKWARD_NAMES)
    (first / "0.png").rename(second / "<img src=x onerror=alert(1)> 照片.png")
    (second / "1.png").rename(third / "wrong.png")
    make_photos(tmp_path / "photos/test", 1, AWKWARD_NAMES)
    return photos.parent


def test_it_finds_wrong_labels_with_the_features_that_train_left(cli, hurried, base, tmp_path, monkeypatch):
    trained = cli("train", hurried, "--model", base, "--output", tmp_path / "model")
    monkeypatch.setattr(FeatureReader, "encode", None)
    found = cli("review", hurried, "--model", base)
    assert sorted((each["label"], each["suggested"]) for each in found["label_issues"]) == [
        (AWKWARD_NAMES[1], AWKWARD_NAMES[0]),
        (AWKWARD_NAMES[2], AWKWARD_NAMES[1]),
    ]
    assert trained["doubtful_labels"] == found["doubtful_labels"] == 2 and found["count"] == 60
    assert found["near_duplicates"] == found["outliers"] == found["confused_classes"] == []
    assert vitkit.review(hurried, model=tmp_path / "model").label_issues == found["label_issues"]
    assert "wrong.png is labelled 猫的照片" in cli("review", hurried, "--model", base, text=True)


def test_it_finds_copies_strays_and_classes_that_are_one(photos, base, tmp_path):
    data = shutil.copytree(photos, tmp_path / "photos")
    (data / "crimson").mkdir()
    for i in range(14):
        picture(COLOURS["red"], 9000 + i).save(data / f"crimson/{i}.png")
    scene(0).save(data / "blue/stray.png")
    scene(0).crop((2, 2, 126, 126)).resize((90, 90)).save(data / "green/stray.jpg")
    found, strays = vitkit.review(data, model=base), [str(data / "blue/stray.png"), str(data / "green/stray.jpg")]
    assert found.near_duplicates == [strays] and sorted(each["path"] for each in found.outliers) == strays
    assert [pair["classes"] for pair in found["confused_classes"]] == [["crimson", "red"]]


def test_several_labels_an_image_and_a_class_of_one(base):
    rows = [(picture(COLOURS["red"], i), ["red", "warm"]) for i in range(20)]
    rows += [(picture(COLOURS["blue"], i), ["blue"]) for i in range(20)]
    (issue,) = vitkit.review([*rows, (picture(COLOURS["red"], 99), ["red"])], model=base).label_issues
    assert (issue["path"], issue["label"], issue["suggested"]) == ("row 41 of the dataset", ["red"], ["red", "warm"])
    rows = [(image, names[0]) for image, names in rows]
    assert vitkit.review([*rows, (picture(COLOURS["green"], 0), "green")], model=base).label_issues == []


def test_mistakes_name_their_cure(cli, photos, base, tmp_path):
    assert "no split 'test'" in cli("review", photos, "--split", "test", fails=True)
    assert "pretrained weights" in cli("review", photos, "--model", "vit-tiny", fails=True)
    assert "also an input" in cli("review", photos, "--report", photos / "red/0.png", "--overwrite", fails=True)


def test_the_page_saves_a_manifest_that_train_reads(cli, page, hurried, base, tmp_path):
    before = {file: file.read_bytes() for file in hurried.rglob("*.png")}
    issues = cli("review", hurried, "--model", base, "--report", tmp_path / "review.html")["label_issues"]
    expected = {str(file): (file.parts[-3], file.parent.name) for file in before}
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto((tmp_path / "review.html").as_uri())
    assert page.locator("#cards .name").all_inner_texts() == [issue["path"] for issue in issues]
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True, True]
    assert page.evaluate("document.documentElement.scrollWidth") <= 390

    page.keyboard.type("ad")
    expected[issues[0]["path"]] = "train", issues[0]["suggested"]
    del expected[issues[1]["path"]]
    page.click("text=All images (60)")
    page.click("#next")
    card = page.locator("#cards figure").first
    card.locator("select").select_option(AWKWARD_NAMES[0])
    expected[card.locator(".name").inner_text()] = "train", AWKWARD_NAMES[0]
    page.locator("#cards [data-choice=keep]").nth(1).click()
    assert page.inner_text("#tally") == "2 changed, 1 dropped, 1 kept"
    with page.expect_download() as download:
        page.click("#save")
    download.value.save_as(manifest := tmp_path / "downloads/reviewed.jsonl")

    splits = load_data(manifest).splits.items()
    saved = {file: (name, *labels) for name, split in splits for file, labels in zip(split, split.labels, strict=True)}
    assert saved == expected and page.outside == []
    assert before == {file: file.read_bytes() for file in hurried.rglob("*.png")}
