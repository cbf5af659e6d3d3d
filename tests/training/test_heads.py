"""The solvers, with scikit-learn and brute force as references."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn import linear_model

from vitkit.architecture import Task
from vitkit.features.calibration import calibrate, fit_temperature
from vitkit.features.ridge import Problem, Ridge, solve
from vitkit.features.selection import OutOfFold, cross_selected
from vitkit.reviewing.labels import judge_labels


@pytest.mark.parametrize("width", [6, 90])
@pytest.mark.parametrize("group_count", [3, 22])
def test_ridge_and_its_left_out_answers_are_scikit_learns(width, group_count):
    torch.manual_seed(0)
    x, y, weights = 3 + torch.randn(40, width), torch.randn(40, 3), 0.5 + torch.rand(40)
    groups = np.random.default_rng(0).integers(group_count, size=40)
    ridge = Ridge(x, groups, weights, scored=np.arange(40))
    condensed = ridge.condense(y.numpy())

    def reference(rows):
        return linear_model.Ridge(2.0).fit(x[rows].numpy(), y[rows].numpy(), weights[rows].numpy())

    weight, bias = ridge.fit(condensed, 2.0)
    np.testing.assert_allclose(x @ weight.T + bias, reference(slice(None)).predict(x), atol=1e-3)
    for group in np.unique(groups):
        expected = reference(groups != group).predict(x[groups == group])
        np.testing.assert_allclose(ridge.left_out(condensed, 2.0)[groups == group], expected, atol=2e-3)


def test_copies_do_not_vouch_for_each_other():
    torch.manual_seed(0)
    x, ids = F.normalize(torch.randn(60, 200)).repeat(2, 1), torch.randint(2, (60,)).repeat(2)
    solution = solve(x, replace(Problem.of(ids.numpy(), 2, Task.SINGLE_LABEL), groups=np.tile(np.arange(60), 2)))
    assert (solution.logits.argmax(1) == ids).float().mean() < 0.7


def test_balancing_finds_the_rare_class():
    torch.manual_seed(0)
    ids = (torch.arange(2000) % 20 == 0).long()
    x, recalls = (torch.randn(2000, 4) + ids[:, None]) / 2, []
    for balance in False, True:
        solution = solve(x, replace(Problem.of(ids.numpy(), 2, Task.SINGLE_LABEL), balance=balance))
        recalls.append(solution.logits.argmax(1)[ids == 1].float().mean())
    assert recalls[0] < 0.55 < 0.75 < recalls[1]


def rare_and_common(counts, seed):
    """Wide features, which ridge regression fits exactly however they are weighted."""
    ids = torch.repeat_interleave(torch.tensor(counts))
    x = torch.randn(len(ids), 1000, generator=torch.Generator().manual_seed(seed))
    x[:, :50] += 1.3 * ids[:, None]
    return x / 1000**0.5, ids


@pytest.mark.parametrize("balance", [False, True])
@pytest.mark.parametrize("task", [Task.SINGLE_LABEL, Task.MULTI_LABEL])
def test_five_images_among_two_hundred_are_enough_to_be_predicted(balance, task):
    (x, ids), (new, new_ids) = rare_and_common([200, 5], 0), rare_and_common([200, 200], 1)
    targets = ids.numpy() if task is Task.SINGLE_LABEL else F.one_hot(ids).numpy()
    solution = solve(x, replace(Problem.of(targets, 2, task), balance=balance))
    right = (new @ solution.weight.T + solution.bias).argmax(1) == new_ids
    assert min(right[new_ids == each].float().mean() for each in (0, 1)) > (0.85 if task is Task.SINGLE_LABEL else 0.7)
    assert (linear_model.RidgeClassifier(class_weight="balanced").fit(x, ids).predict(new) == 0).all()


@pytest.mark.parametrize("counts", [[40, 1], [30, 30, 1], [30, 30, 1, 1]], ids=str)
@pytest.mark.parametrize("task", [Task.SINGLE_LABEL, Task.MULTI_LABEL])
def test_a_class_of_one_image_is_answered(counts, task):
    def draw(counts, seed):
        ids = torch.repeat_interleave(torch.tensor(counts))
        return (
            torch.randn(len(ids), 200, generator=torch.Generator().manual_seed(seed)) + centres[ids]
        ) / 200**0.5, ids

    def are_right(x, ids):
        logits = x @ solution.weight.T + solution.bias
        return (
            logits.argmax(1) == ids
            if task is Task.SINGLE_LABEL
            else ((logits > 0) == F.one_hot(ids))[range(len(ids)), ids]
        )

    centres = 0.7 * torch.randn(len(counts), 200, generator=torch.Generator().manual_seed(9))
    (x, ids), (new, new_ids) = draw(counts, 0), draw([100] * len(counts), 1)
    solution = solve(x, Problem.of((ids if task is Task.SINGLE_LABEL else F.one_hot(ids)).numpy(), len(counts), task))
    assert are_right(x, ids).all()
    recalls = [are_right(new, new_ids)[new_ids == each].float().mean() for each in range(len(counts))]
    assert recalls[-1] > 0.6 and recalls[0] > 0.9


def test_review_trusts_a_rare_class_and_still_finds_a_wrong_label():
    x, ids = rare_and_common([200, 7], 0)
    ids[-1] = 0
    doubts = judge_labels(x, Problem.of(ids.numpy(), 2, Task.SINGLE_LABEL)).chance_wrong
    assert (doubts > 0.5).nonzero().flatten().tolist() == [206]


def test_temperature_is_recovered_and_stays_finite_without_mistakes():
    torch.manual_seed(0)
    logits = 2 * torch.randn(5000, 4)
    rows = F.one_hot(logits.softmax(1).multinomial(1)[:, 0]).float()
    assert fit_temperature(3 * logits, rows) == pytest.approx(3, rel=0.07)
    hot = (logits - 2).sigmoid().bernoulli()
    temperature, shifts = calibrate(3 * logits, hot, Task.MULTI_LABEL, torch.ones(4), torch.ones(5000))
    assert [temperature, *shifts] == pytest.approx([3, -2, -2, -2, -2], rel=0.07)
    rows = torch.eye(4).repeat(2, 1)
    assert (5 * rows / fit_temperature(5 * rows, rows)).softmax(1).max() == pytest.approx(0.9, abs=0.01)


def test_a_search_among_guessers_is_scored_as_a_guess():
    torch.manual_seed(0)
    winners, honest = [], []
    for _ in range(20):
        guesses = [torch.randn(100, 2) for _ in range(30)]  # The first class is always the true one.
        candidates = [OutOfFold(logits, -logits.log_softmax(1)[:, 0]) for logits in guesses]
        winners.append(min(candidates, key=lambda each: each.loss).logits.argmin(1).float().mean())
        honest.append(cross_selected(candidates, np.arange(100)).argmin(1).float().mean())
    assert np.mean(winners) > 0.57 and np.mean(honest) == pytest.approx(0.5, abs=0.04)
