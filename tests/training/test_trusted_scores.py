"""Near-duplicates and groups must not flatter a score."""

import numpy as np
import pytest
from helpers import COLOURS, make_photos, picture, scene
from PIL import Image

import vitkit
from vitkit.data.holdout import hold_out
from vitkit.training.inputs import read_inputs
from vitkit.training.settings import Settings


def bursts(root, scenes, frames=4):
    """Each scene has an arbitrary label, so nothing can be learnt."""
    for seed in scenes:
        folder = root / "ab"[seed % 2]
        folder.mkdir(parents=True, exist_ok=True)
        for frame in range(frames):
            scene(seed).crop((frame, frame, 124 + frame, 124)).save(folder / f"{seed}-{frame}.jpg", quality=90 - frame)
    return root


def test_bursts_stay_together(cli, base, tmp_path):
    photos = bursts(tmp_path / "photos", range(30))
    result = cli("train", photos, "--model", base, "--output", tmp_path / "model")
    assert result["accuracy"] < 0.75 and "120 training images are near-duplicates, in 30 groups" in cli.err
    low, high = result["accuracy_interval"]
    assert high - low > 0.25  # as for 30 images, not 120
    train = read_inputs(photos, Settings(str(photos))).data.splits["train"]
    scenes = [{file.rpartition("-")[0] for file in side} for side in hold_out(train, train.groups, seed=0)]
    assert scenes[1] and not scenes[0] & scenes[1]


def test_a_group_column_keeps_a_patient_on_one_side(base, tmp_path):
    rng, rows = np.random.default_rng(0), ["file,patient,label"]
    for patient in range(24):
        look = np.kron(rng.integers(40, 200, (2, 2, 3)), np.ones((8, 8, 1)))
        for shot in range(4):
            Image.fromarray((look + rng.integers(0, 9, look.shape)).astype(np.uint8)).save(
                tmp_path / f"{patient}-{shot}.png"
            )
            rows.append(f"{patient}-{shot}.png,p{patient},{'ab'[patient % 2]}")
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    mixed, apart = (
        vitkit.train(tmp_path / "labels.csv", tmp_path / str(column), model=base, group_column=column).accuracy
        for column in ("none", "patient")
    )
    assert apart < 0.75 < 0.9 < mixed


def test_a_group_column_needs_a_table(photos, tmp_path):
    with pytest.raises(ValueError, match="--group-column needs a table"):
        vitkit.train(photos, tmp_path, group_column="patient")


def test_a_validation_split_that_leaks_or_lacks_a_class_is_named(cli, base, tmp_path):
    bursts(tmp_path / "photos/train", range(8), frames=1)
    (tmp_path / "photos/val/a").mkdir(parents=True)
    scene(0).resize((100, 100)).save(tmp_path / "photos/val/a/copy.jpg")
    cli("train", tmp_path / "photos", "--model", base, "--output", tmp_path / "model")
    assert "of the 1 validation images, 1 are copies" in cli.err and "validation split has no b" in cli.err


def test_every_score_comes_with_its_context(cli, base, photos, tmp_path):
    said = cli("train", photos, "--model", base, "--output", tmp_path / "model", text=True)
    assert "accuracy 100.0% on 42 images (95% interval 91.6% to 100.0%; the largest class is 33.3%)" in said
    assert "only for photos taken like these" in said and "0 of 42 labels look doubtful" in said
    more = cli("evaluate", tmp_path / "model", make_photos(tmp_path / "more", 16))
    assert (more["trained_on"], more["left_out"]["copies"], more["count"]) == (42, 42, 6)
    assert cli("evaluate", tmp_path / "model", photos)["count"] == 42 and "trained on 42 of these 42" in cli.err


def test_the_weakest_class_is_named_and_balancing_is_advised_once(cli, base, tmp_path):
    for i, name in enumerate(["good"] * 40 + ["cracked"] * 8):
        (tmp_path / "parts" / name).mkdir(parents=True, exist_ok=True)
        picture(COLOURS["red" if i >= 43 else "blue"], i).save(tmp_path / "parts" / name / f"{i}.png")
    command = "train", tmp_path / "parts", "--model", base, "--output", tmp_path / "model", "--overwrite"
    assert "The weakest class is cracked, with a recall of 62.5%: 5 of 8" in cli(*command, text=True)
    assert "consider --balance-classes" in cli.err
    cli(*command, "--balance-classes")
    assert "consider" not in cli.err
