"""The solvers, with scikit-learn and brute force as references."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit, log_softmax, softmax
from sklearn import linear_model

from vitkit.heads.calibration import fit_temperature, fit_temperature_and_shifts
from vitkit.heads.features import unit_length
from vitkit.heads.label_noise import judge_labels
from vitkit.heads.ridge import Problem, Ridge, solve
from vitkit.heads.selection import OutOfFold, cross_selected
from vitkit.heads.tasks import MULTI_LABEL, SINGLE_LABEL

each_task = pytest.mark.parametrize("task", [SINGLE_LABEL, MULTI_LABEL], ids=["single-label", "multi-label"])


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def problem_of(ids, task=SINGLE_LABEL, **changes):
    return replace(Problem.of(task, task.label_rows(ids, ids.max() + 1)), **changes)


@pytest.mark.parametrize("width", [6, 90])
@pytest.mark.parametrize("group_count", [3, 22])
def test_ridge_and_its_left_out_answers_are_scikit_learns(width, group_count):
    rng = np.random.default_rng(0)
    x, y, weights = 3 + normal(1, 40, width), normal(2, 40, 3), 0.5 + rng.random(40, np.float32)
    groups = rng.integers(group_count, size=40)
    ridge = Ridge(x, groups, weights, scored=np.arange(40))
    condensed = ridge.condense(y)

    def reference(rows):
        return linear_model.Ridge(2.0).fit(x[rows], y[rows], weights[rows])

    np.testing.assert_allclose(ridge.fit(condensed, 2.0)(x), reference(slice(None)).predict(x), atol=1e-3)
    for group in np.unique(groups):
        expected = reference(groups != group).predict(x[groups == group])
        np.testing.assert_allclose(ridge.left_out(condensed, 2.0)[groups == group], expected, atol=2e-3)


def test_many_rows_are_taken_in_pieces_and_never_copied_whole():
    x, ids, groups = 3 + normal(1, 40_000, 100), np.arange(40_000) % 3, np.arange(40_000) // 2
    x[:, 0] += ids
    y, scored = SINGLE_LABEL.label_rows(ids, 3), np.array([4, 39_998])
    tracemalloc.start()
    ridge = Ridge(x, groups, np.ones(len(x), np.float32), scored)
    condensed, peak = ridge.condense(y), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.8 * x.nbytes
    for row, found in zip(scored, ridge.left_out(condensed, 2.0), strict=True):
        reference = linear_model.Ridge(2.0).fit(x[others := groups != groups[row]], y[others].toarray())
        np.testing.assert_allclose(found, reference.predict(x[[row]])[0], atol=1e-3)
    np.testing.assert_allclose(ridge.fit(condensed, 2.0).weight, reference.coef_, atol=1e-3)


def test_copies_do_not_vouch_for_each_other():
    x, ids = np.tile(unit_length(normal(0, 60, 200)), (2, 1)), np.tile(np.arange(60) % 2, 2)
    solution = solve(x, problem_of(ids, groups=np.tile(np.arange(60), 2)))
    assert (solution.out_of_fold.logits.argmax(1) == ids).mean() < 0.7


def test_balancing_finds_the_rare_class():
    ids = (np.arange(2000) % 20 == 0).astype(int)
    x, recalls = (normal(0, 2000, 4) + ids[:, None]) / 2, []
    for balance in False, True:
        recalls.append(solve(x, problem_of(ids, balance=balance)).out_of_fold.logits.argmax(1)[ids == 1].mean())
    assert recalls[0] < 0.55 < 0.75 < recalls[1]


def rare_and_common(counts, seed):
    """Wide features, which ridge regression fits exactly however they are weighted."""
    ids = np.repeat([0, 1], counts)
    x = normal(seed, len(ids), 1000)
    x[:, :50] += 1.3 * ids[:, None]
    return x / 1000**0.5, ids


@pytest.mark.parametrize("balance", [False, True])
@each_task
def test_five_images_among_two_hundred_are_enough_to_be_predicted(balance, task):
    (x, ids), (new, new_ids) = rare_and_common([200, 5], 0), rare_and_common([200, 200], 1)
    right = solve(x, problem_of(ids, task, balance=balance)).linear(new).argmax(1) == new_ids
    assert min(right[new_ids == each].mean() for each in (0, 1)) > (0.85 if task is SINGLE_LABEL else 0.7)
    assert (linear_model.RidgeClassifier(class_weight="balanced").fit(x, ids).predict(new) == 0).all()


@pytest.mark.parametrize("counts", [[40, 1], [30, 30, 1], [30, 30, 1, 1]], ids=str)
@each_task
def test_a_class_of_one_image_is_answered(counts, task):
    def draw(counts, seed):
        ids = np.repeat(np.arange(len(counts)), counts)
        return (normal(seed, len(ids), 200) + centres[ids]) / 200**0.5, ids

    def are_found(x, ids):
        return task.decide(solution.linear(x))[range(len(ids)), ids]

    centres = 0.7 * normal(9, len(counts), 200)
    (x, ids), (new, new_ids) = draw(counts, 0), draw([100] * len(counts), 1)
    solution = solve(x, problem_of(ids, task))
    assert are_found(x, ids).all()
    recalls = [are_found(new, new_ids)[new_ids == each].mean() for each in range(len(counts))]
    assert recalls[-1] > 0.6 and recalls[0] > 0.9


def test_review_trusts_a_rare_class_and_still_finds_a_wrong_label():
    x, ids = rare_and_common([200, 7], 0)
    ids[-1] = 0
    _, doubts = judge_labels(x, problem_of(ids))
    assert np.flatnonzero(doubts > 0.5).tolist() == [206]


def test_temperature_is_recovered_and_stays_finite_without_mistakes():
    rng, logits = np.random.default_rng(0), 2 * normal(1, 5000, 4).astype(float)
    labels = rng.multinomial(1, softmax(logits, 1))
    assert fit_temperature(3 * logits, labels, SINGLE_LABEL) == pytest.approx(3, rel=0.07)
    hot = rng.binomial(1, expit(logits - 2))
    temperature, shifts = fit_temperature_and_shifts(3 * logits, hot, MULTI_LABEL, np.ones(4), np.ones(5000))
    assert [temperature, *shifts] == pytest.approx([3, -2, -2, -2, -2], rel=0.07)
    labels = np.tile(np.eye(4), (2, 1))
    temperature = fit_temperature(5 * labels, labels, SINGLE_LABEL)
    assert softmax(5 * labels / temperature, 1).max() == pytest.approx(0.9, abs=0.01)


def test_a_search_among_guessers_is_scored_as_a_guess():
    winners, honest = [], []
    for guesses in normal(0, 20, 30, 100, 2):  # The first class is always the true one.
        candidates = [OutOfFold(logits, -log_softmax(logits, 1)[:, 0]) for logits in guesses]
        winners.append(min(candidates, key=lambda each: each.loss).logits.argmin(1).mean())
        honest.append(cross_selected(candidates, np.arange(100)).argmin(1).mean())
    assert np.mean(winners) > 0.57 and np.mean(honest) == pytest.approx(0.5, abs=0.04)
