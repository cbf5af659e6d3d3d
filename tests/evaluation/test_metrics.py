"""The scores and their intervals."""

import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn.metrics import accuracy_score, f1_score, top_k_accuracy_score

from vitkit.evaluation.metrics import Scorecard, f1_interval, wilson_interval
from vitkit.heads.tasks import MULTI_LABEL, SINGLE_LABEL


def scorecard_of(truth, said):
    scorecard = Scorecard("abcdef", SINGLE_LABEL)
    scorecard.add(np.eye(6)[said], np.eye(6)[truth])
    return scorecard


def wilson(right, count):
    return pytest.approx(tuple(binomtest(right, count).proportion_ci(method="wilson")))


def test_metrics_match_scikit_learn_and_scipy():
    rng, scorecard = np.random.default_rng(0), Scorecard("abcdefg", SINGLE_LABEL)
    truth = rng.integers(7, size=300)
    logits = rng.normal(size=(300, 7)) + 2 * np.eye(7)[truth]
    for batch in np.array_split(np.arange(300), 5):
        scorecard.add(logits[batch], np.eye(7)[truth[batch]])
    summary, said = scorecard.summary(), logits.argmax(1)
    assert summary.accuracy == pytest.approx(accuracy_score(truth, said))
    assert summary.top5_accuracy == pytest.approx(top_k_accuracy_score(truth, logits, k=5))
    assert summary.f1 == pytest.approx(f1_score(truth, said, average="macro"))
    assert summary.per_class["c"].recall == pytest.approx((said[truth == 2] == 2).mean())
    assert wilson_interval(40, 50) == wilson(40, 50)
    interval = f1_interval(summary.f1, scorecard, None)
    assert interval == pytest.approx(summary.accuracy_interval, abs=0.02)  # The classes are even.


def test_a_class_with_no_images_is_left_out_of_macro_f1():
    truth, said = [0] * 20 + [1] * 20, [0] * 18 + [2, 3] + [1] * 19 + [0]
    summary = scorecard_of(truth, said).summary()
    assert summary.f1 == pytest.approx(f1_score(truth, said, labels=[0, 1], average="macro"))
    assert summary.per_class["c"].count == 0

    rows, said = np.array([[1, 0, 0], [1, 1, 0], [0, 1, 0]]), np.array([[1, 0, 1], [1, 0, 0], [0, 1, 0]])
    scorecard = Scorecard("abc", MULTI_LABEL)
    scorecard.add(said - 0.5, rows)
    assert scorecard.summary().f1 == pytest.approx(f1_score(rows, said, labels=[0, 1], average="macro"))


def test_a_perfect_f1_is_only_as_certain_as_its_images_are_many():
    even, uneven = [0] * 6 + [1] * 6, [0] * 2 + [1] * 2 + [2] * 8
    assert f1_interval(1, scorecard_of(even, even), None) == wilson(12, 12)
    assert f1_interval(1, scorecard_of(even, even), np.arange(12) // 3) == wilson(4, 4)
    assert f1_interval(1, scorecard_of(uneven, uneven), None) == wilson(8, 8)  # 3 ** 2 / (1 / 2 + 1 / 2 + 1 / 8)


@pytest.mark.parametrize(("sizes", "recalls"), [([10, 10], [0.95, 0.95]), ([100, 3], [0.99, 0.7])])
def test_the_interval_covers_the_true_f1(sizes, recalls):
    rng, truth, covered = np.random.default_rng(0), np.repeat([0, 1], sizes), []
    hits = np.multiply(sizes, recalls)
    true_f1 = np.mean(2 * hits / (2 * hits + sum(sizes) - hits.sum()))
    for _ in range(200):
        said = np.where(rng.random(len(truth)) < np.repeat(recalls, sizes), truth, 1 - truth)
        scorecard = scorecard_of(truth, said)
        low, high = f1_interval(scorecard.summary().f1, scorecard, None)
        covered.append(low <= true_f1 <= high)
    assert np.mean(covered) > 0.9
