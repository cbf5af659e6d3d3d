"""The bounds on a loss, on arrays."""

import itertools

import numpy as np
import pytest

from vitkit.evaluation.paired import paired_difference
from vitkit.heads.features import unit_gain
from vitkit.heads.ridge import Problem, solve
from vitkit.heads.tasks import MULTI_LABEL, SINGLE_LABEL
from vitkit.optimization.budget import Reference
from vitkit.optimization.scenes import accuracy_elsewhere


def reference_of(logits, classes=None, groups=None):
    labels = None if classes is None else np.eye(logits.shape[1])[classes]
    return Reference(SINGLE_LABEL, logits, labels, np.arange(len(logits)) if groups is None else groups)


def calibrated(count, rng):
    """Each label is drawn by the model's own chances."""
    logits = 3 * rng.normal(size=(count, 5))
    return reference_of(logits, (logits + rng.gumbel(size=logits.shape)).argmax(1))


def test_loss_counts_paired_answers():
    exact, classes = 9 * np.eye(2)[[0] * 90 + [1] * 10], np.zeros(100, int)
    variant = 9 * np.eye(2)[[1] * 6 + [0] * 86 + [1] * 8]  # six lost, two won
    loss = reference_of(exact, classes).loss(variant)
    assert (loss.drop, loss.changed, loss.accuracy) == (4, 8, 0.86)
    assert loss.interval == pytest.approx([-1.8, 9.6], abs=0.1) and loss.most_drop == loss.interval[1]
    assert reference_of(exact).loss(variant).drop == 8

    groups, changes = np.arange(100) // 6, np.array([-1] * 6 + [0] * 84 + [1] * 2 + [0] * 8)
    worst = paired_difference(changes, groups).difference_interval[0]
    assert loss.most_drop < reference_of(exact, classes, groups).loss(variant).most_drop == pytest.approx(-100 * worst)


def test_a_large_gain_on_a_few_images_is_taken_for_luck():
    exact, variant = (9 * np.eye(2)[[1] * wrong + [0] * (40 - wrong)] for wrong in (12, 6))
    loss = reference_of(exact, np.zeros(40, int)).loss(variant)
    assert loss.interval[1] < 0 and 5 < loss.most_drop < 15


def test_a_clear_gain_on_many_images_fits_a_small_budget():
    exact, variant = (9 * np.eye(2)[np.isin(np.arange(800), wrong).astype(int)] for wrong in (range(16), range(16, 21)))
    assert 0 < reference_of(exact, np.zeros(800, int)).loss(variant).most_drop < 1


@pytest.mark.parametrize("has_labels", [True, False])
def test_a_slight_change_needs_few_images_and_a_large_one_many(has_labels):
    rng = np.random.default_rng(0)
    near = calibrated(60, rng)
    classes = near.labels.argmax(1) if has_labels else None
    slight = reference_of(near.logits, classes).rounding_loss(0.005 * rng.normal(size=(60, 5)), are_given=True)
    assert slight.most_drop <= 1
    far = 20 * np.eye(5)[near.logits.argmax(1)]  # No answer is near the boundary, so none shows a loss.
    large = reference_of(far, classes).rounding_loss(-far / 4, are_given=True)
    assert large.drop == 0 and large.most_drop > 1


@pytest.mark.parametrize(("noise", "fits"), [(0.15, True), (2, False)])
def test_slight_rounding_passes_on_training_images_though_some_tip_over(noise, fits):
    rng = np.random.default_rng(0)
    reference, moves = calibrated(120, rng), noise * rng.normal(size=(120, 5))
    reference.logits[:3], moves[:3] = 0.001 * reference.labels[:3], moves[:3] - 0.4 * reference.labels[:3]
    assert reference.rounding_loss(moves, are_given=True).most_drop >= reference.loss(reference.logits + moves).drop > 1
    assert (reference.rounding_loss(moves, are_given=False).most_drop <= 1) == fits


@pytest.mark.parametrize(("count", "max_drop"), [(100, 1), (100, 2), (500, 1), (500, 2)])
@pytest.mark.parametrize("is_rounding", [False, True])
def test_the_budget_holds_nine_times_in_ten(count, max_drop, is_rounding):
    """A calibrated model, and ever noisier candidates. The last that passes on a sample is judged on all."""
    rng = np.random.default_rng(0)
    world, noise, strengths = calibrated(40_000, rng), rng.normal(size=(40_000, 5)), (0.05, 0.2, 0.35, 0.5, 0.65, 1)

    def passing(rows):
        def fits(strength):
            sample, moves = world[rows], strength * noise[rows]
            loss = sample.rounding_loss(moves, True) if is_rounding else sample.loss(sample.logits + moves)
            return loss.most_drop <= max_drop

        return len(list(itertools.takewhile(fits, strengths)))

    true_drops = np.array([world.loss(world.logits + strength * noise).drop for strength in (0, *strengths)])
    chosen = [passing(rows) for rows in rng.integers(40_000, size=(200, count))]
    assert np.mean(true_drops[chosen] <= max_drop) >= 0.9 and true_drops[-1] > max_drop
    assert np.mean(chosen) > 0.4 or (count == 100 and not is_rounding)  # A count of so few can vouch for little.


def test_features_that_know_only_the_scene_lose_elsewhere():
    rng, scenes = np.random.default_rng(0), np.arange(200) // 5
    classes, labels = scenes % 10, np.eye(10, dtype=np.float32)[scenes % 10]
    by_scene = rng.normal(size=(40, 64))[scenes] + 0.3 * rng.normal(size=(200, 64))
    by_class, alike = (by_scene + 2 * rng.normal(size=(10, 64))[classes] for _ in range(2))
    by_scene, by_class, alike = ((each - each.mean(0)) * unit_gain(each) for each in (by_scene, by_class, alike))
    left_out = solve(by_scene, Problem.of(SINGLE_LABEL, SINGLE_LABEL.label_rows(classes, 10))).out_of_fold
    assert (left_out.logits.argmax(1) == classes).all()  # Cross-validation sees nothing.
    for task in SINGLE_LABEL, MULTI_LABEL:
        exact, fragile, sturdy = (accuracy_elsewhere(each, labels, task) for each in (by_class, by_scene, alike))
        assert exact - fragile > 50 and abs(exact - sturdy) < 1
