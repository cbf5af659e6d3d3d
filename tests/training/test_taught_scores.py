"""With random labels, a score above chance is a leak through the teacher."""

import shutil

import numpy as np
import pytest
from helpers import scene, tiny_model

import vitkit


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """The unlabelled photos are much like the labelled ones, and the models are wide enough to learn those by heart."""
    root, rng = tmp_path_factory.mktemp("taught"), np.random.default_rng(0)
    for name in "photos/a", "photos/b", "new":
        (root / name).mkdir(parents=True)
    for seed in range(60):
        scene(seed, 32).save(root / "photos" / "ab"[seed % 2] / f"{seed}.png")
        for shift in rng.integers(-3, 4, 3):
            scene(seed, 32).point(lambda value, shift=int(shift): value + shift).save(root / f"new/{seed}_{shift}.png")
    tiny_model(hidden_size=128).save_pretrained(root / "base")
    vitkit.train(root / "photos", root / "teacher", model=root / "base")
    return root


def taught(root, teacher, output, **options):
    return vitkit.train(
        root / "photos", output, model=root / "base", teacher=teacher, unlabelled=root / "new", **options
    )


@pytest.mark.parametrize("teacher", ["teacher", "base"])  # with a head of its own, and with one that is made for it
def test_the_teacher_is_fitted_without_the_scored_photos(root, teacher, tmp_path):
    scores = taught(root, root / teacher, tmp_path).metrics
    assert scores["accuracy"] < 0.67 and scores["abstention"]["answered"] < 0.2 and "teacher_caveat" not in scores


def test_a_teacher_that_cannot_tell_is_left_out_of_the_score(root, tmp_path):
    pulled = shutil.copytree(root / "teacher", tmp_path / "pulled", ignore=shutil.ignore_patterns("training_set*"))
    result, alone = (
        taught(root, pulled, tmp_path / "student"),
        vitkit.train(root / "photos", tmp_path / "alone", model=root / "base"),
    )
    assert result.accuracy == alone.accuracy and "the score without it" in repr(result)


def test_tuning_gets_a_teacher_that_has_not_learnt_the_held_out_photos(root, tmp_path, monkeypatch):
    from vitkit.training import teacher

    fitted, fit = [], teacher._ridge_head
    monkeypatch.setattr(
        teacher, "_ridge_head", lambda features, *rest: fitted.append(len(features)) or fit(features, *rest)
    )
    monkeypatch.setattr("vitkit.training.run._did_harm", lambda *_: False)  # With these labels it is chance.
    scores = taught(root, root / "teacher", tmp_path / "student", method="full", epochs=1).metrics
    assert fitted == [60 - scores["count"]] and "teacher_caveat" not in scores
    assert taught(root, tmp_path / "student", tmp_path / "again", method="full", epochs=1).metrics["teacher_caveat"]
