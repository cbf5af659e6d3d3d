"""`evaluate --against`."""

import itertools
import json
import shutil

import numpy as np
import pytest
from helpers import COLOURS, make_photos, picture, scene, tiny_model
from scipy.stats import binomtest

import vitkit
from vitkit.evaluation.paired import paired_difference, sign_flip_p_value


def changes_of(mended, broke, count):
    return np.array([1] * mended + [-1] * broke + [0] * (count - mended - broke))


@pytest.mark.parametrize(("mended", "broke"), [(12, 3), (3, 12), (9, 9), (6, 0), (40, 25), (1, 0)])
def test_lone_images_give_mcnemars_test_and_agresti_and_mins_interval(mended, broke):
    found = paired_difference(changes_of(mended, broke, 200), None)
    p_value = binomtest(mended, mended + broke).pvalue
    assert found.p_value == pytest.approx(p_value)
    assert found.verdict == ("unclear" if p_value >= 0.05 else "better" if mended > broke else "worse")
    b, c, n = mended + 0.5, broke + 0.5, 202
    half = 1.959964 * ((b + c) - (b - c) ** 2 / n) ** 0.5 / n
    assert found.difference_interval == pytest.approx([(b - c) / n - half, (b - c) / n + half])


def test_groups_flip_as_a_whole():
    for gains in np.random.default_rng(0).integers(-3, 7, (20, 9)):
        totals = np.array(list(itertools.product((1, -1), repeat=9))) @ gains
        assert sign_flip_p_value(gains) == pytest.approx((abs(totals) >= abs(gains.sum())).mean())


def test_copies_add_no_certainty():
    changes = changes_of(8, 3, 100)
    once, copied = paired_difference(changes, None), paired_difference(changes.repeat(5), np.arange(100).repeat(5))
    assert copied.p_value == pytest.approx(once.p_value)
    assert copied.difference_interval == pytest.approx(once.difference_interval)
    one_video = paired_difference(changes_of(20, 0, 400), np.arange(400).clip(min=19))
    assert one_video.verdict == "unclear"


def test_the_interval_agrees_with_the_verdict_and_covers_the_truth():
    rng, covered = np.random.default_rng(0), []
    for _ in range(300):
        sizes = rng.integers(1, 6, 60)
        found = paired_difference(
            rng.choice([1, -1, 0], 60, p=[0.2, 0.1, 0.7]).repeat(sizes), np.arange(60).repeat(sizes)
        )
        low, high = found.difference_interval
        assert {"better": low >= 0, "worse": high <= 0, "unclear": low <= 0 <= high}[found.verdict]
        covered.append(low <= 0.1 <= high)
    assert np.mean(covered) > 0.92


def saved(folder, names, **changes):
    tiny_model(id2label=dict(enumerate(names)), **changes).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def fresh(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fresh")
    for number, (name, colour) in enumerate(COLOURS.items()):
        (folder / name).mkdir()
        for i in range(8):
            picture(colour, 5000 + 100 * number + i).save(folder / name / f"{i}.png")
    return folder


def right_files(model, photos):
    answers = vitkit.predict(model, photos)
    return {
        each["path"]
        for each, label in zip(answers, answers.labels, strict=True)
        if f"/{label.lower()}/" in each["path"]
    }


def test_mended_and_broke_whatever_the_order_spelling_and_size(cli, headed, fresh, tmp_path):
    old = saved(tmp_path / "old", ["Red", "pink", "Blue", "Green"], image_size=24)
    now, before = right_files(headed, fresh), right_files(old, fresh)
    against = cli("evaluate", headed, fresh, "--against", old)["against"]
    assert {each["file"] for each in against["mended"]} == now - before != set()
    assert (against["accuracy"], against["difference"]) == pytest.approx((len(before) / 24, 1 - len(before) / 24))
    assert (against["verdict"], against["broke"], against["unknown_training"]) == ("better", [], ["old"])

    worse = vitkit.evaluate(old, fresh, against=headed)
    assert {each["file"] for each in worse.against["broke"]} == now - before
    assert all(each["old_predicted"] == each["label"].lower() for each in worse.against["broke"])
    assert "is worse, by more than chance" in repr(worse)
    said = cli("evaluate", old, fresh, "--against", headed, text=True)
    assert all(f"{file}: " in said for file in now - before) and "is worse, by more than chance" in said


def test_a_model_against_itself(headed, fresh):
    against = vitkit.evaluate(headed, fresh, against=headed).against
    assert (against["mended"], against["broke"], against["p_value"], against["verdict"]) == ([], [], 1, "unclear")
    assert against["difference_interval"][0] < 0 < against["difference_interval"][1]


def test_what_either_model_was_trained_on_does_not_count(cli, headed, base, photos, tmp_path):
    old = vitkit.train(make_photos(tmp_path / "more", 20), tmp_path / "old", model=base).output
    every = make_photos(tmp_path / "every", 24)
    assert cli("evaluate", headed, every)["count"] == 30
    for new, other in (headed, old), (old, headed):
        result = cli("evaluate", new, every, "--against", other)
        assert (result["count"], result["against"]["count"], result["trained_on"]) == (12, 12, 60)
    assert "neither has seen" in cli("evaluate", headed, tmp_path / "more", "--against", old, fails=True)


def test_a_model_with_no_hashes_is_taken_to_have_learnt_the_train_split(cli, base, tmp_path):
    for i in range(24):
        file = tmp_path / "data" / ("train" if i < 12 else "test") / "ab"[i % 2] / f"{i}.png"
        file.parent.mkdir(parents=True, exist_ok=True)
        scene(i).save(file)
    shutil.copytree(tmp_path / "data/train", tmp_path / "some", ignore=shutil.ignore_patterns("0.png"))
    new = vitkit.train(tmp_path / "some", tmp_path / "new", model=base).output
    scene(0).save(tmp_path / "data/test/a/copy.jpg")
    assert cli("evaluate", new, tmp_path / "data")["count"] == 13
    assert cli("evaluate", new, tmp_path / "data", "--against", saved(tmp_path / "old", "ab"))["count"] == 12


def test_a_new_class_does_not_hide_the_others(cli, headed, base, fresh, tmp_path):
    old = vitkit.train(make_photos(tmp_path / "two", 8, ["blue", "green"]), tmp_path / "old", model=base).output
    result = vitkit.evaluate(headed, fresh, against=old)
    against, shared = result.against, result.against["shared_classes"]
    assert (against["lacks"], len(against["mended"]), against["verdict"]) == (["red"], 8, "better")
    assert (shared["count"], shared["difference"], shared["verdict"]) == (16, 0, "unclear")
    assert "lacks red" in repr(result)
    assert "knows none" in cli("evaluate", headed, fresh, "--against", saved(tmp_path / "pets", "xy"), fails=True)
    measurer = saved(tmp_path / "measurer", ["red"], problem_type="regression")
    assert "--against names a regression" in cli("evaluate", headed, fresh, "--against", measurer, fails=True)


@pytest.mark.parametrize(
    ("broke", "others", "verdict", "says"),
    [(8, 8, "worse", "is worse"), (2, 8, "unclear", "may be chance"), (0, 0, "unclear", "cannot compare")],
)
def test_a_new_class_makes_up_for_no_loss_on_the_others(headed, base, tmp_path, broke, others, verdict, says):
    """To the old model, red is a shade of green."""
    red, green, blue = (
        [picture(COLOURS[name], 7000 + 100 * row + i) for i in range(50)]
        for row, name in enumerate(["red", "green", "blue"])
    )
    learnt = [(each, "green") for each in red[40:] + green[40:]] + [(each, "blue") for each in blue[40:]]
    old = vitkit.train(learnt, tmp_path / "old", model=base).output
    test = [(each, "red") for each in red[:30]] + [(each, "green") for each in red[30 : 30 + broke] + green[:others]]
    test.append(learnt[-1])  # It is not scored.
    result = vitkit.evaluate(headed, test, against=old, report=tmp_path / "report.html")
    against, page = result.against, result.output.read_text()
    assert against["difference"] > 0 and against["p_value"] < 0.001 and against["verdict"] == verdict
    for said in repr(result), page:
        assert says in said and "is better" not in said and "lacks red" in said
    assert 'class="status sure"' not in page


def test_with_several_labels_all_must_be_right(base, headed, tmp_path):
    colours = {("red",): COLOURS["red"], ("blue",): COLOURS["blue"], ("blue", "red"): (200, 0, 200)}
    pairs = [(picture(colours[names], 9000 + i), list(names)) for i, names in enumerate(list(colours) * 12)]
    new = vitkit.train(pairs[:24], tmp_path / "new", model=base).output
    against = vitkit.evaluate(new, pairs[24:], against=headed).against
    assert [each["label"] for each in against["mended"]] == [["blue", "red"]] * 4 and not against["broke"]
    assert vitkit.evaluate(new, pairs[24:], against=new).against["accuracy"] == 1

    # Every image has a label that the old model lacks. Only the old model, which calls blue "red", gives the other.
    old = vitkit.train(make_photos(tmp_path / "two", 8, ["red", "pink"]), tmp_path / "old", model=base).output
    blue = [(picture(COLOURS["blue"], 9500 + i), ["blue", "red"]) for i in range(8)]
    against = vitkit.evaluate(new, blue, against=old).against
    assert (against["lacks"], against["shared_classes"]["difference"], against["verdict"]) == (["blue"], -1, "worse")


def test_models_on_the_hub(forked, headed, fresh, tmp_path):
    old = saved(tmp_path / "old", COLOURS)
    forked.hub.put("me/new", old)
    forked.hub.put("me/old", headed)
    command = "evaluate", "me/new", fresh, "--against", "me/old", "--report", "report.html", "--train-data", fresh
    against = json.loads(forked("-m", "vitkit", *command, "--json").stdout)["against"]
    assert {each["file"] for each in against["broke"]} == right_files(headed, fresh) - right_files(old, fresh) != set()
    assert "Against the old model, me/old" in (tmp_path / "report.html").read_text()


def test_the_report_replaces_no_file_of_the_old_model(cli, headed, fresh, tmp_path):
    old = saved(tmp_path / "old", COLOURS)
    command = "evaluate", headed, fresh, "--against", old, "--report", old / "config.json", "--overwrite"
    assert "also an input" in cli(*command, fails=True)
