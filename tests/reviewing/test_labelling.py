import shutil
from pathlib import Path

import numpy as np
from helpers import COLOURS, make_photos, picture, save_towers

import vitkit
from vitkit import Classifier
from vitkit.reviewing import ranking
from vitkit.reviewing.ranking import most_useful_first


def colour_of(entry):
    return Path(entry["path"]).stem.split("-")[0]


def test_new_photos_get_their_class_and_known_ones_are_left_out(cli, new_photos, base, tmp_path):
    data = make_photos(tmp_path / "data/train", 3).parent
    (data / "test/red").mkdir(parents=True)
    shutil.copy(new_photos / "red-0.png", data / "test/red/seen.png")
    shutil.copy(data / "train/blue/0.png", new_photos / "labelled.png")
    shutil.copy(new_photos / "red-1.png", new_photos / "red-1-copy.png")
    new = cli("review", data, "--unlabelled", new_photos, "--model", base)["unlabelled"]
    assert len(new) == 29 and all(entry["suggested"] == colour_of(entry) for entry in new)
    (new_photos / "broken.jpg").write_text("no")
    assert "--skip-unreadable" in cli("review", data, "--unlabelled", new_photos, "--model", base, fails=True)
    inside = new_photos.rename(data / "train/inbox")
    found = vitkit.review(data, unlabelled=inside, model=base, skip_unreadable=True)
    assert (found["count"], len(found.unlabelled), found["skipped"]) == (9, 29, [str(inside / "broken.jpg")])


def test_names_suggest_as_a_zero_shot_model_does_and_codes_suggest_nothing(new_photos, base, tmp_path):
    towers = save_towers(tmp_path / "towers", "siglip")
    new = vitkit.review(new_photos, classes=list(COLOURS), model=towers).unlabelled
    model = vitkit.train(classes=list(COLOURS), model=towers, output=tmp_path / "model").output
    answers = Classifier(model).predict([entry["path"] for entry in new])
    assert [entry["suggested"] for entry in new] == [answer[0]["label"] for answer in answers]
    for classes, backbone in ("a1,b2,c3", towers), ("red,green,blue", base):
        new = vitkit.review(new_photos, classes=classes, model=backbone).unlabelled
        assert {entry["suggested"] for entry in new} == {None}
        assert {colour_of(entry) for entry in new[:3]} == set(COLOURS)


def test_a_round_after_only_a_label_or_two(new_photos, base):
    rows = [(picture(COLOURS[name], 1), name) for name in ("red", "blue")]
    options = {"unlabelled": new_photos, "classes": list(COLOURS), "model": base}
    assert {entry["suggested"] for entry in vitkit.review(rows[:1], **options).unlabelled} == {None}
    new = vitkit.review(rows, **options).unlabelled
    assert all(entry["suggested"] == colour_of(entry) for entry in new if colour_of(entry) != "green")
    assert colour_of(new[0]) == "green"


def test_the_order_reaches_a_rare_kind_before_it_repeats_a_common_one(monkeypatch):
    kinds = np.array([0] * 60 + [1] * 30 + [2] * 5 + [3] * 5)
    features = np.eye(16)[kinds] + 0.02 * np.random.default_rng(0).standard_normal((100, 16))
    monkeypatch.setattr(ranking, "MOST_RANKED", 10)
    order = most_useful_first(features, 0, np.ones(100))
    assert sorted(order) == list(range(100)) and sorted(kinds[order[:4]].tolist()) == [0, 1, 2, 3]
    assert 0 not in kinds[2:][most_useful_first(features, 2, np.ones(98))[:3]]
    assert kinds[most_useful_first(features, 0, np.where(kinds == 3, 1.0, 0.01))[0]] == 3
