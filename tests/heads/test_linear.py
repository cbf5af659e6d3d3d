"""The default head, on made-up features."""

import numpy as np
import pytest

from vitkit.heads.features import Features, ScaledFeatures
from vitkit.heads.linear import LinearHead
from vitkit.heads.ridge import Linear
from vitkit.heads.tasks import SINGLE_LABEL

CLASSES, WIDTH, BLOCKS = 3, 12, 4


def draw(count, seed, telling, strength=3):
    """The class shows in the pooled vector, or in the summaries of one block."""
    rng, ids = np.random.default_rng(seed), np.arange(count) % CLASSES
    features = Features(
        *(5 + rng.standard_normal((count, *shape), np.float32) for shape in ([WIDTH], [BLOCKS, 2, WIDTH]))
    )
    (features.pooled if telling == "pooled" else features.summaries[:, telling, 0])[range(count), ids] += strength
    return features, SINGLE_LABEL.label_rows(ids, CLASSES), np.arange(count)


def accuracy(head, telling, strength=3):
    features, labels, _ = draw(900, 1, telling, strength)
    return SINGLE_LABEL.accuracy(head.decision_function(features), labels)


def test_the_pooled_vector_is_enough_where_it_makes_no_mistake():
    head = LinearHead(SINGLE_LABEL).fit(*draw(60, 0, "pooled", 9))
    assert head.summary is None and accuracy(head, "pooled", 9) == 1


@pytest.mark.parametrize("block", [0, BLOCKS - 1])
def test_any_block_is_read_if_need_be_and_the_left_out_score_holds(block):
    features, labels, groups = draw(300, 0, block)
    head = LinearHead(SINGLE_LABEL).fit(features, labels, groups)
    assert (
        0.9 < accuracy(head, block) == pytest.approx(SINGLE_LABEL.accuracy(head.out_of_fold.logits, labels), abs=0.04)
    )


def test_projected_features_give_a_head_on_whole_ones():
    features, labels, groups = draw(300, 0, BLOCKS - 1)
    batches = (features[start : start + 64] for start in range(0, 300, 64))
    head = LinearHead(SINGLE_LABEL).fit(ScaledFeatures.projected(batches, 300, features[:60]), labels, groups)
    assert accuracy(head, BLOCKS - 1) > 0.85


@pytest.mark.parametrize("telling", ["pooled", BLOCKS - 1])
def test_a_prior_is_part_of_the_head(telling):
    """Leaving an image out is fitting without it, so with many images the two answers nearly agree."""
    prior = Linear(np.eye(CLASSES, WIDTH, dtype=np.float32), np.arange(CLASSES, dtype=np.float32))
    features, labels, groups = draw(3000, 0, telling, 2)
    head = LinearHead(SINGLE_LABEL, prior=prior).fit(features, labels, groups)
    assert abs(head.decision_function(features) - head.out_of_fold.logits).mean() < 0.05
    few = draw(6, 0, "pooled")
    scores = [
        accuracy(LinearHead(SINGLE_LABEL, prior=each).fit(*few), "pooled")
        for each in (None, prior._replace(bias=0 * prior.bias))
    ]
    assert scores[1] > scores[0] + 0.05
