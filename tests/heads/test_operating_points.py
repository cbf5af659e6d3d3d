import numpy as np
import pytest
from scipy.stats import norm
from sklearn.metrics import roc_auc_score, roc_curve

from vitkit.evaluation.curves import Curve
from vitkit.heads.abstainer import Abstainer
from vitkit.heads.class_means import KnownRegion
from vitkit.heads.operating_points import fit_shifts
from vitkit.heads.tasks import MULTI_LABEL, SINGLE_LABEL
from vitkit.results.scores import examples_needed

CLASSES = ["a", "b", "c"]


def answers(ids, seed, height=1.0):
    labels = np.eye(3)[ids]
    return height * labels + np.random.default_rng(seed).standard_normal(labels.shape), labels


@pytest.mark.parametrize(("count", "recall"), [(3, 0.9), (10, 0.95), (20, 0.95), (59, 0.95), (200, 0.95), (50, 0.8)])
def test_the_recall_on_new_images_is_what_was_asked_and_not_far_more(count, recall):
    """With several labels an image, the true recall is known: the logit is normal, with a mean of 1."""
    draws = (answers(np.zeros(count, int), seed) for seed in range(300))
    found = np.array([norm.cdf(1 + fit_shifts(MULTI_LABEL, *each, CLASSES, {"a": recall})[0]) for each in draws])
    assert recall <= found.mean() < 1 - (1 - recall) / 8
    assert count < examples_needed(recall) or (found >= recall).mean() > 0.75


def test_several_classes_each_get_theirs_unless_they_cannot():
    ids = np.arange(900) % 3
    (logits, labels), (new, _) = answers(ids, 0, height=3.0), answers(ids, 1, height=3.0)
    said = (new + fit_shifts(SINGLE_LABEL, logits, labels, CLASSES, {"a": 0.96, "b": 0.93})).argmax(1)
    assert (said[ids == 0] == 0).mean() > 0.95 and (said[ids == 1] == 1).mean() > 0.92
    assert not fit_shifts(SINGLE_LABEL, logits, labels, CLASSES, {"a": 0.5}).any()
    with pytest.raises(ValueError, match="taken for each other"):
        fit_shifts(SINGLE_LABEL, *answers(ids, 0), CLASSES, {"a": 0.95, "b": 0.95})
    with pytest.raises(ValueError, match="names c, of which no image"):
        fit_shifts(SINGLE_LABEL, *answers(ids % 2, 0), CLASSES, {"c": 0.9})


@pytest.mark.parametrize("task", [SINGLE_LABEL, MULTI_LABEL])
def test_a_common_class_hides_no_rare_one_among_the_sure_answers(task):
    def true_logits(seed):
        is_rare = np.arange(4000) % 25 == 0
        evidence = 2 * is_rare + np.random.default_rng(seed).standard_normal(4000)
        other = np.full(4000, -9.0 if task.is_multi_label else 0.0)
        labels = np.stack([~is_rare & (not task.is_multi_label), is_rare], 1).astype(float)
        return np.stack([other, 2 * evidence - 2 - np.log(24)], 1), labels

    (logits, labels), (new, new_labels) = true_logits(0), true_logits(1)
    assert task.accuracy(logits, labels) > 0.95  # So by that alone, every answer would be sure.
    is_sure = Abstainer.fit(task, KnownRegion(np.eye(2), 1), logits, labels, None, 0.95).is_sure(new, None)
    assert task.is_right(new, new_labels)[is_sure & (new_labels[:, 1] > 0)].sum() >= 0.85 * is_sure[::25].sum()
    assert is_sure.mean() > 0.1 or task.is_multi_label


def test_the_curve_is_scikit_learns():
    rng = np.random.default_rng(0)
    truth = rng.random(200) < 0.3
    curve = Curve("x", truth, (truth + rng.standard_normal(200)).round(1))
    np.testing.assert_allclose(curve.points(), roc_curve(truth, curve.leads, drop_intermediate=False)[:2])
    assert curve.area == pytest.approx(roc_auc_score(truth, curve.leads))
