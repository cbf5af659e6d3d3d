"""`--abstain`, and `--sort-into`."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import COLOURS, marked, picture, python, scene, tiny_model

import vitkit
from vitkit import Classifier, ViTForImageClassification
from vitkit.heads.abstainer import least_confidence
from vitkit.inference.sorting import folder_names


def test_strangers_are_unknown_and_its_own_kind_is_not(headed):
    own = [picture(colour, 5000 + i) for i, colour in enumerate([*COLOURS.values()] * 10)]
    strangers = [picture(colour, 0) for colour in ((250, 250, 20), (0, 0, 0), (250, 0, 250))]
    answers = Classifier(headed).predict(own + strangers, abstain=True)
    statuses = [answer["status"] for answer in answers]
    assert statuses[30:] == ["unknown"] * 3 and "unknown" not in statuses[:30] and "sure" in statuses
    assert [answer["predictions"] for answer in answers] == Classifier(headed).predict(own + strangers)


def test_the_threshold_reaches_its_target_on_new_answers():
    rng = np.random.default_rng(0)
    confidences = rng.uniform(0.5, 1, (2, 20_000))
    right = rng.random(confidences.shape) < confidences
    threshold = least_confidence(confidences[0], right[0], 0.9)
    assert threshold == pytest.approx(0.8, abs=0.01)
    assert right[1][confidences[1] >= threshold].mean() == pytest.approx(0.9, abs=0.01)
    assert least_confidence(confidences[0], np.zeros(20_000, bool), 0.9) > 1


def test_a_higher_target_answers_less(base, tmp_path):
    rows = [(image, "clean" if i % 14 == 1 else label) for i, (image, label) in enumerate(marked(120))]
    low, high = (
        vitkit.train(rows, tmp_path / str(target), model=base, target_accuracy=target).metrics["abstention"]
        for target in (0.6, 0.97)
    )
    assert low["answered"] == 1 > high["answered"]
    with pytest.raises(ValueError, match="above 0 and below 1"):
        vitkit.train(rows, tmp_path / "m", model=base, target_accuracy=99)


def test_a_model_without_thresholds_says_what_it_lacks(cli, base, headed, photos, tmp_path):
    error = cli("predict", base, photos, "--abstain", fails=True)
    assert "lacks training_set.safetensors" in error and "vitkit calibrate MODEL DATA" in error
    model = ViTForImageClassification.from_pretrained(shutil.copytree(headed, tmp_path / "m"))
    model.classifier.bias.data += 1
    model.save_pretrained(tmp_path / "m")
    assert "have changed" in cli("predict", tmp_path / "m", photos, "--abstain", fails=True)
    assert len(cli("predict", tmp_path / "m", photos)) == 42


def test_predict_needs_no_transformers_and_gives_its_answer(headed, photos):
    done = python("-X", "importtime", "-m", "vitkit", "predict", headed, photos / "red/0.png", "--abstain")
    model = ViTForImageClassification.from_pretrained(headed)
    score = model(**model.image_processor(photos / "red/0.png", return_tensors="pt")).logits.softmax(1).max().item()
    assert f"red {score:.3f}" in done.stdout and " transformers\n" not in done.stderr


@pytest.mark.parametrize("link", [[], ["--link"]])
def test_the_labelling_loop(cli, headed, base, photos, tmp_path, link):
    new, into = shutil.copytree(photos, tmp_path / "new"), tmp_path / "new/sorted"
    picture((250, 250, 20), 0).save(new / "yellow.png")
    (into / "red").mkdir(parents=True)
    scene(0).save(into / "red/0.png")
    mine = (into / "red/0.png").read_bytes()
    sort = "predict", headed, new, "--sort-into", into, *link
    records = cli(*sort, "--csv", tmp_path / "table.csv", "--top-k", 1)
    assert len(records) == 43 and (into / "red/0.png").read_bytes() == mine
    for record in records:
        (place,), (best,) = map(Path, record["sorted_to"]), record["predictions"]
        assert place.read_bytes() == Path(record["path"]).read_bytes() and place.is_symlink() == bool(link)
        assert place.parent == into / (best["label"] if record["status"] == "sure" else f"_{record['status']}")
    with (tmp_path / "table.csv").open(encoding="utf-8-sig") as table:
        assert [row["status"] for row in csv.DictReader(table)] == [record["status"] for record in records]

    (into / "_unknown/yellow.png").rename(into / "green/yellow.png")
    corrected = sorted(into.rglob("*"))
    cli(*sort)
    assert sorted(into.rglob("*")) == corrected
    again = cli("train", into, "--labels-checked", "--model", base, "--output", tmp_path / "again")
    assert again["classes"] == list(COLOURS)


def test_no_class_name_leads_out_of_the_folder(cli, photos, tmp_path):
    names = ["../up", "/root", "..", "a\\b", "a/b", "A_B", "CON", "_unsure", ".hidden", "x" * 300, "猫", "", "dot."]
    folders = folder_names(names)
    assert len({name.casefold() for name in folders.values()}) == len(names) and folders["猫"] == "猫"
    for name in folders.values():
        (tmp_path / name).mkdir()
        assert (tmp_path / name).resolve().parent == tmp_path and not name.startswith(".")

    tiny_model(id2label={0: "../a", 1: "../b"}).save_pretrained(tmp_path / "model")
    records = cli("predict", tmp_path / "model", photos / "red", "--sort-into", tmp_path / "out")
    assert {Path(record["sorted_to"][0]).resolve().parents[1] for record in records} == {tmp_path / "out"}


def test_a_link_in_place_of_a_class_folder_is_refused(cli, headed, photos, tmp_path):
    for name in "out", "elsewhere":
        (tmp_path / name).mkdir()
    (tmp_path / "out/red").symlink_to(tmp_path / "elsewhere")
    assert "leads out of" in cli("predict", headed, photos / "red", "--sort-into", tmp_path / "out", fails=True)
