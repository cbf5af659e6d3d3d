import shutil

from helpers import AWKWARD_NAMES, COLOURS, picture, scene

import vitkit
from vitkit.features.encoder import Encoder


def test_it_finds_wrong_labels_with_the_features_that_train_left(cli, hurried, base, tmp_path, monkeypatch):
    trained = cli("train", hurried, "--model", base, "--output", tmp_path / "model")
    monkeypatch.setattr(Encoder, "engine", None)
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
    assert "--classes" in cli("review", fails=True)
    assert "--unlabelled" in cli("review", photos, "--classes", "red,pink", fails=True)
    assert "--unlabelled" in cli("review", photos / "red/0.png", "--classes", "red,pink", fails=True)
    assert "more than once" in cli("review", photos / "red", "--classes", "big cat,Big_Cat", fails=True)
    assert "found no images" in cli("review", photos, "--unlabelled", tmp_path, fails=True)


def test_copies_under_two_labels_come_first(cli, hurried, base):
    first, second, third = (hurried / "train" / name for name in AWKWARD_NAMES)
    for copy in "a.png", "b.png":
        shutil.copy(first / "5.png", first / copy)
    shutil.copy(third / "7.png", second / "copy.png")
    found, pair = cli("review", hurried, "--model", base), [str(second / "copy.png"), str(third / "7.png")]
    assert [sorted(each["path"] for each in group) for group in found["conflicts"]] == [pair]
    assert sorted(found["near_duplicates"][0]) == pair and len(found["near_duplicates"][1]) == 3
    assert [issue["conflict"] for issue in found["label_issues"]] == [True, False, False]
    assert found["labels_to_check"] == 4
