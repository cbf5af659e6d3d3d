"""The patch scorer, on arrays."""

import numpy as np
import torch

from vitkit.head import PatchScorer as Module
from vitkit.heads.features import Features
from vitkit.heads.linear import LinearHead
from vitkit.heads.patch_scorer import FOLDS, PatchScorer, can_learn
from vitkit.heads.tasks import SINGLE_LABEL as TASK

CLASSES, PATCHES, WIDTH = 3, 64, 48
MARKS = np.linalg.qr(np.random.default_rng(0).normal(size=(WIDTH, CLASSES))).Q.T


def images(count, seed, strength=5):
    """Four patches of each bear its class's mark. All share a light, which drowns that in their mean."""
    rng, ids = np.random.default_rng(seed), np.arange(count) % CLASSES
    patches = rng.normal(size=(count, 1, PATCHES, WIDTH)) + 0.4 * rng.normal(size=(count, 1, 1, WIDTH)) + 3
    for image, mark in zip(patches, MARKS[ids], strict=True):
        image[0, rng.permutation(PATCHES)[:4]] += strength * mark
    summaries = np.stack([patches.mean(2), patches.std(2)], axis=2).astype(np.float32)
    return Features(summaries[:, 0, 0], summaries, patches.astype(np.float16)), ids


def head_for(features, ids, with_patches):
    rows = np.arange(len(ids))
    patches = (features.patches, rows % FOLDS) if with_patches else None
    return LinearHead(TASK).fit(features, TASK.label_rows(ids, CLASSES), rows, patches=patches)


def test_it_finds_marks_that_pooling_loses_and_its_score_holds():
    (known, ids), (new, truth) = images(96, 1), images(600, 2)
    heads = [head_for(known, ids, with_patches) for with_patches in (False, True)]
    pooling, scoring = (np.mean(head.decision_function(new).argmax(1) == truth) for head in heads)
    assert scoring > pooling + 0.1
    assert np.mean(heads[1].out_of_fold.logits.argmax(1) == ids) < scoring + 0.05


def test_left_out_scores_know_nothing_of_random_labels():
    features, ids = images(120, 3, strength=0)
    scorer = PatchScorer.fit(features.patches, np.eye(CLASSES, dtype=np.float32)[ids], np.arange(120) % FOLDS)
    assert np.mean(scorer(features.patches).argmax(1) == ids) > 0.6
    assert np.mean(scorer.left_out.argmax(1) == ids) < 0.45


def test_the_models_scores_are_the_mean_of_the_four_highest():
    features, ids = images(24, 4)
    scorer = PatchScorer.fit(features.patches, np.eye(CLASSES, dtype=np.float32)[ids], np.arange(24) % FOLDS)
    module = Module(1, WIDTH, CLASSES)
    module.load_state_dict({"weight": torch.tensor(scorer.weight), "bias": torch.tensor(scorer.bias)})
    by_patch = features.patches[:, 0].astype(float) @ scorer.weight[0] + scorer.bias
    expected = np.sort(by_patch, axis=1)[:, -4:].mean(1)
    for found in scorer(features.patches), module(torch.from_numpy(features.patches)):
        np.testing.assert_allclose(found, expected, atol=1e-3)


def test_a_class_that_a_fold_lacks_rules_it_out():
    labels, folds = np.eye(2)[[0] * 8 + [1] * 4], np.arange(12) % FOLDS
    assert can_learn(labels, folds) and not can_learn(labels[:-1], folds[:-1])
