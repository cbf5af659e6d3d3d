"""A score is for new groups, new photos and labels that someone has checked."""

import json
import shutil
from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import pytest
from helpers import COLOURS, assert_same_weights, make_photos, picture, scene, tiny_model, weights
from PIL import ExifTags, Image
from scipy.stats import binomtest

import vitkit
from vitkit.data.group_keys import names_group
from vitkit.data.preparation import prepare
from vitkit.data.sources import load_data

START = datetime(2024, 5, 1, 9)


def shot(group, number):
    """The photos of one group look alike. They are too small to be taken for near-duplicates."""
    look = np.kron(np.random.default_rng(group).integers(40, 200, (2, 2, 3)), np.ones((8, 8, 1)))
    return Image.fromarray((look + np.random.default_rng([group, number]).integers(0, 9, look.shape)).astype("u1"))


def save(image, file, taken=None):
    exif = Image.Exif()
    if taken:
        exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = f"{taken:%Y:%m:%d %H:%M:%S}"
    file.parent.mkdir(parents=True, exist_ok=True)
    image.save(file, exif=exif.tobytes(), quality=95)
    return file


def patients(root, numbers=range(24), shots=range(4)):
    """Each has an arbitrary label, so a model is right by chance on a new one."""
    rows = [(save(shot(p, n), root / f"{p}-{n}.png"), f"p{p}", "ab"[p % 2]) for p in numbers for n in shots]
    return pd.DataFrame([(str(file), *rest) for file, *rest in rows], columns=["file", "Patient ID", "label"])


def width(scores):
    low, high = scores["accuracy_interval"]
    return high - low


def test_the_columns_that_name_a_group():
    names = "patient_id", "PatientID", "subject", "Video", "lesion id", "wafer_id", "StudyInstanceUID", "session-no"
    assert all(map(names_group, names))
    assert not any(map(names_group, ["patient_age", "class_id", "image_id", "id", "valid", "lesion_type", "notes"]))


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_a_patient_column_groups_by_default(cli, base, tmp_path, kind):
    table = patients(tmp_path).rename(columns={"label": "outcome"})
    getattr(table, f"to_{kind}")(tmp_path / f"list.{kind}", index=False)
    said = cli("train", tmp_path / f"list.{kind}", "--model", base, "--output", tmp_path / "model", text=True)
    results = json.loads((tmp_path / "model/run.json").read_text())["results"]
    assert results["accuracy"] < 0.75 and results["grouped_by"] == ["Patient ID"]
    assert "Grouped by Patient ID" in said and "Grouped by Patient ID" in (tmp_path / "model/README.md").read_text()


@pytest.mark.parametrize("key", ["subfolder", "EXIF time"])
def test_dated_folders_and_times_group_by_default(base, tmp_path, key):
    for day in range(24):
        for number in range(4):
            taken = START + timedelta(days=day, minutes=5 * number)
            folder, time = (f"{taken:%Y-%m-%d}", None) if key == "subfolder" else ("", taken)
            save(shot(day, number), tmp_path / "photos" / "ab"[day % 2] / folder / f"{day}-{number}.jpg", time)
    result = vitkit.train(tmp_path / "photos", tmp_path / "model", model=base)
    assert result.accuracy < 0.75 and result.metrics["grouped_by"] == [key] and not result.metrics["one_occasion"]
    assert vitkit.train(tmp_path / "photos", tmp_path / "off", model=base, group_column="none").accuracy > 0.9


def test_a_class_shot_in_one_sitting_is_scored_by_its_bursts(cli, base, tmp_path):
    for day, (name, colour) in enumerate(COLOURS.items()):
        for number in range(12):
            taken = START + timedelta(days=day, minutes=number // 3, seconds=number % 3)
            save(picture(colour, 100 * day + number), tmp_path / "photos" / name / f"{number}.jpg", taken)
    result = vitkit.train(tmp_path / "photos", tmp_path / "model", model=base)
    assert result.accuracy == 1 and result.metrics["one_occasion"] == {"EXIF time": list(COLOURS)}
    assert result.metrics["accuracy_interval"] == pytest.approx(binomtest(12, 12).proportion_ci(method="wilson"))
    assert "the score holds only for that" in repr(result)


@pytest.mark.parametrize("method", ["blocks", "full"])
def test_tuning_scores_every_class_of_a_few_large_groups(base, tmp_path, monkeypatch, method):
    monkeypatch.setattr("vitkit.training.methods.blocks._ENOUGH_SCORED", 8)
    for number in range(36):
        name = list(COLOURS)[number % 3]
        save(picture(COLOURS[name], number), tmp_path / "photos" / name / f"{name}{number % 2}" / f"{number}.png")
    result = vitkit.train(tmp_path / "photos", tmp_path / "model", model=base, method=method, epochs=1).metrics
    counts = [result["per_class"][name]["count"] for name in COLOURS]
    assert result["accuracy"] == 1 and counts == [12 if method == "blocks" else 6] * 3


def test_only_the_class_that_one_patient_holds_is_split_up(tmp_path):
    table = patients(tmp_path, range(6))
    table.loc[:1, "label"], table.loc[22:, "Patient ID"] = "rare", [None, "unknown"]
    found = prepare(load_data(table)).grouping("train")
    assert sorted(np.unique(found.images.groups, return_counts=True)[1]) == [1, 1, 1, 1, 2, 2, 4, 4, 4, 4]
    assert found.only_one == {"Patient ID": ["rare"]}


@pytest.mark.parametrize(
    ("folders", "groups"), [(["poodle", "beagle"], 8), (["40X", "100X"], 8), (["video_1", "video_2"], 2), ("12", 4)]
)
def test_which_subfolders_are_groups(tmp_path, folders, groups):
    for number in range(8):
        save(shot(0, number), tmp_path / "ab"[number % 2] / folders[number // 4] / f"{number}.png")
    assert len(set(prepare(load_data(tmp_path)).grouped("train").groups)) == groups


def test_evaluate_widens_its_interval(base, tmp_path):
    model = vitkit.train(patients(tmp_path), tmp_path / "model", model=base).output
    new = patients(tmp_path, range(30, 50))
    found, off = vitkit.evaluate(model, new).metrics, vitkit.evaluate(model, new, group_column="none").metrics
    named = vitkit.evaluate(model, new.rename(columns={"Patient ID": "who"}), group_column="who").metrics
    assert found["accuracy"] == off["accuracy"] and width(named) == width(found) > 1.8 * width(off)


def test_evaluate_takes_arrays_of_many_bands(tmp_path):
    tiny_model(num_channels=6).save_pretrained(tmp_path)
    bands, classifier = np.random.default_rng(0).integers(0, 256, (5, 16, 16, 6), "u1"), vitkit.Classifier(tmp_path)
    labels = [answer[0]["label"] for answer in classifier.predict(bands)]
    assert vitkit.evaluate(tmp_path, list(zip(bands, labels, strict=True))).accuracy == 1


def test_validation_images_of_training_patients_are_not_scored(base, tmp_path):
    train = patients(tmp_path).assign(split="train")
    same, new = (patients(tmp_path, numbers, [8]).assign(split="val") for numbers in (range(24), range(30, 50)))
    mixed = vitkit.train(pd.concat([train, same, new]), tmp_path / "mixed", model=base).metrics
    assert mixed["accuracy"] == vitkit.evaluate(tmp_path / "mixed", new).accuracy < 0.8
    assert (mixed["count"], mixed["left_out"]["same_occasion"]) == (20, 24)
    assert vitkit.evaluate(tmp_path / "mixed", pd.concat([train, same, new])).accuracy == mixed["accuracy"]

    none_new = vitkit.train(pd.concat([train, same]), tmp_path / "same", model=base)
    assert none_new.metrics["scored_by"] == "cross-validation" and none_new.accuracy < 0.75
    assert vitkit.evaluate(none_new.output, pd.concat([train, same])).metrics["shared_with_training"] == ["Patient ID"]


def test_a_split_by_patient_stands_though_it_shares_its_sites(base, tmp_path):
    table = pd.concat([patients(tmp_path).assign(split="train"), patients(tmp_path, range(30, 36)).assign(split="val")])
    table["site"] = [int(name[1:]) % 3 for name in table["Patient ID"]]
    result = vitkit.train(table, tmp_path / "model", model=base).metrics
    assert (result["scored_by"], result["count"], result["shared_with_training"]) == ("validation", 24, ["site"])


def test_copies_of_training_photos_are_not_scored(cli, base, tmp_path):
    photos, model = tmp_path / "photos", tmp_path / "model"
    for seed in range(24):
        file = save(scene(seed), photos / ("train" if seed < 12 else "val") / "ab"[seed % 2] / f"{seed}.jpg")
        if seed >= 12:
            shutil.copy(file, save(scene(seed), tmp_path / "new" / file.parent.name / file.name))
    for seed in range(6):
        save(scene(seed).resize((100, 100)), photos / "val" / "ab"[seed % 2] / f"small-{seed}.jpg")
    shutil.copy(photos / "train/a/8.jpg", photos / "val/a/same.jpg")
    results = [cli("train", photos, "--model", base, "--output", model)]
    assert "7 copies of training images are not scored" in (model / "README.md").read_text()
    truth = cli("evaluate", model, tmp_path / "new")["accuracy"]
    results.append(cli("calibrate", model, photos))
    (photos / "val").rename(photos / "test")
    (photos / "train/a/broken.jpg").write_bytes(b"")
    results.append(cli("evaluate", model, photos))
    assert [(each["accuracy"], each["count"], each["left_out"]["copies"]) for each in results] == [(truth, 12, 7)] * 3


def test_an_older_run_is_repeated_without_group_keys(cli, base, tmp_path):
    patients(tmp_path).to_csv(tmp_path / "list.csv", index=False)
    old = cli("train", tmp_path / "list.csv", "--model", base, "--group-column", "none", "--output", tmp_path / "old")
    record = json.loads((tmp_path / "old/run.json").read_text())
    del record["settings"]["finds_occasions"]
    record["settings"]["reading"]["group_column"] = None
    (tmp_path / "run.json").write_text(json.dumps(record))
    again = cli("train", "--settings", tmp_path / "run.json", "--output", tmp_path / "again")
    assert again["accuracy"] == old["accuracy"] > 0.9
    assert_same_weights(weights(tmp_path / "old"), weights(tmp_path / "again"))


def test_the_labelling_loop_does_not_score_its_own_guesses(cli, base, tmp_path):
    for number in range(100):
        save(shot(number, 0), tmp_path / ("new" if number >= 20 else f"photos/{'ab'[number % 2]}") / f"{number}.png")
    flags = "--model", base, "--output", tmp_path / "model", "--overwrite"
    first = cli("train", tmp_path / "photos", *flags)
    for _ in range(2):
        cli("predict", tmp_path / "model", tmp_path / "new", "--sort-into", tmp_path / "photos", "--no-abstain")
    photos = (tmp_path / "photos").rename(tmp_path / "moved")
    (photos / "a").rename(photos / "apple")
    second = cli("train", photos, *flags)
    assert (second["accuracy"], second["count"], second["left_out"]["unchecked"]) == (first["accuracy"], 20, 80)
    assert cli("train", photos, *flags, "--labels-checked")["accuracy"] > first["accuracy"] + 0.15

    corrected, confirmed, *_ = (file for file in (photos / "apple").glob("*.png") if int(file.stem) >= 20)
    corrected.rename(photos / "b" / corrected.name)
    (photos / "apple/checked").mkdir()
    confirmed.rename(photos / "apple/checked" / confirmed.name)
    assert cli("train", photos, *flags)["count"] == 22
    assert cli("evaluate", tmp_path / "model", photos)["left_out"]["unchecked"] == 78


def test_guesses_alone_make_no_score_and_no_class(cli, headed, base, photos, tmp_path):
    guessed = tmp_path / "sorted"
    cli("predict", headed, make_photos(tmp_path / "new", 2), "--sort-into", guessed)
    assert "--labels-checked" in cli("evaluate", headed, guessed, fails=True)
    for name in "red", "green":
        shutil.copy(photos / name / "9.png", guessed / name)
    assert "every image of blue" in cli("train", guessed, "--model", base, "--output", tmp_path / "m", fails=True)
