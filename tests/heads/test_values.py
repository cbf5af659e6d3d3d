import numpy as np
import pytest

from vitkit.heads.features import Features
from vitkit.heads.values import ValueHead, chance_of_slip
from vitkit.quantity import Quantity

AMOUNTS = {
    "signed": (lambda x: 5 * x, {"root": 1, "least": None}),
    "an area": (lambda x: (x + 2).clip(0) ** 2, {"root": 2, "least": 0}),
    "over decades": (lambda x: np.exp(1.2 * x), {"root": 4, "least": 0}),
    "tiny": (lambda x: 1e-6 * (x - 9), {"root": 1, "least": None}),
    "grades": (lambda x: (x + 2).round().clip(0, 4), {"snaps": True, "least": 0, "most": 4}),
}


def images(count, seed):
    """Their features, and what those tell of, but for some noise."""
    rng = np.random.default_rng(seed)
    summaries = rng.standard_normal((count, 2, 3, 4), np.float32)
    summaries[:, :, 0] += 3 * (hidden := rng.standard_normal(count))[:, None, None]
    return Features(rng.standard_normal((count, 4), np.float32), summaries), hidden + 0.1 * rng.standard_normal(count)


def fitted(features, values):
    rows = np.arange(len(values))
    return ValueHead().fit(features, values[:, None], rows, rows)


@pytest.mark.parametrize(("amount", "expected"), AMOUNTS.values(), ids=AMOUNTS)
def test_it_finds_the_scale_and_its_interval_holds_nine_in_ten(amount, expected):
    (features, hidden), (new, new_hidden) = images(400, 0), images(2000, 1)
    head, truth = fitted(features, amount(hidden)), amount(new_hidden)
    assert expected.items() <= vars(head.quantity).items()
    said = head.decision_function(new)[:, 0]
    low, high = head.quantity.intervals(said).T
    assert abs(said - truth).mean() < 0.4 * abs(truth - np.median(truth)).mean()
    assert 0.86 < ((low <= truth) & (truth <= high)).mean() < 0.94
    assert (low <= said).all() and (said <= high).all() and (low.min() >= 0) == (truth.min() >= 0)


def test_the_interval_of_hard_grades_is_no_wider_than_it_need_be():
    def graded(count, seed):
        features, hidden = images(count, seed)
        return features, (hidden + 2 + 0.45 * np.random.default_rng(seed + 9).standard_normal(count)).round().clip(0, 4)

    head, (new, truth) = fitted(*graded(400, 0)), graded(2000, 1)
    low, high = head.quantity.intervals(head.decision_function(new)[:, 0]).T
    assert head.quantity.snaps and 0.86 < ((low <= truth) & (truth <= high)).mean() < 0.94


def test_left_out_answers_leave_out_the_whole_group():
    features, _ = images(40, 0)
    noise, rows = np.random.default_rng(5).standard_normal(40).repeat(8)[:, None], np.arange(320)
    assert ValueHead().fit(features[rows // 8], noise, rows // 8, rows).out_of_fold.loss > 0.9


def test_a_slip_stands_out_from_ordinary_errors():
    features, hidden = images(200, 0)
    values = 50 + 10 * hidden
    values[[3, 7]] += 25, -25
    head = fitted(features, values)
    assert np.flatnonzero(chance_of_slip(head.quantity, head.out_of_fold.logits, values[:, None]) > 0.5).tolist() == [
        3,
        7,
    ]


def test_a_negative_slip_stands_out_on_a_scale_of_roots():
    values = np.linspace(1, 100, 50)[:, None]
    left_out, values[7] = 1.02 * values, -40
    assert np.flatnonzero(chance_of_slip(Quantity(root=2, least=0), left_out, values) > 0.5).tolist() == [7]
