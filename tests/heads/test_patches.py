"""The patch head on made-up patches. scripts/inspection.py uses real photos."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from vitkit.heads.patches import PatchHead, Usual

BLOCKS, PATCHES, WIDTH = 2, 40, 12
RNG = np.random.default_rng(0)
TEXTURES, DEFECTS = 3 * RNG.standard_normal((6, BLOCKS, WIDTH)), np.eye(3, WIDTH) * [[0], [1], [1]]


def images(ids, seed, depth=6.0):
    """Each patch is one of a few textures. In an image of class 1 or 2, the first three also have a defect."""
    rng = np.random.default_rng(seed)
    patches = TEXTURES[rng.integers(6, size=(len(ids), PATCHES))] + rng.standard_normal(
        (len(ids), PATCHES, BLOCKS, WIDTH)
    )
    patches[:, :3] += depth * DEFECTS[ids][:, None, None]
    return patches.swapaxes(1, 2).astype(np.float32)


def fitted(ids, seed=0, depth=6.0, change=lambda patches: patches):
    patches = change(images(ids, seed, depth))
    return PatchHead(max(2, ids.max() + 1), 0).fit(patches.__getitem__, ids, np.arange(len(ids)) % 5)


def test_good_images_alone_find_a_defect_and_its_place():
    head, ids = fitted(np.zeros(20, int)), np.arange(100) % 2
    new = images(ids, 1)
    assert roc_auc_score(ids, head.decision_function(new)[:, 1]) > 0.99
    assert all(head.patch_logits(each)[:, 1].argmax() < 3 for each in new[ids == 1])


@pytest.mark.parametrize("count", [8, 20, 60])
def test_false_alarms_are_about_one_in_twenty_however_few_the_images(count):
    new = images(np.zeros(100, int), 99)
    alarms = [fitted(np.zeros(count, int), seed).decision_function(new).argmax(1).mean() for seed in range(12)]
    assert (0.005 if count >= 20 else 0) <= np.mean(alarms) < 0.08


def test_one_overlooked_defect_among_the_good_does_not_set_the_threshold():
    def spoil(patches):
        patches[0, :, :5, -1] += 40
        return patches

    head = fitted(np.zeros(20, int), change=spoil)
    assert head.decision_function(images(np.ones(50, int), 1, depth=9)).argmax(1).mean() > 0.9


def test_defects_teach_what_is_too_faint_to_stand_out_and_tell_their_kinds_apart():
    ids = np.arange(300) % 3
    faint = images(ids, 1, depth=2.2)
    alone, taught = (
        roc_auc_score(ids > 0, fitted(own, depth=2.2).decision_function(faint)[:, 1:].max(1))
        for own in (np.zeros(20, int), np.arange(60) % 3)
    )
    assert taught > alone + 0.03
    assert (fitted(np.arange(60) % 3).decision_function(images(ids, 1)).argmax(1) == ids).mean() > 0.95


def test_no_centroid_is_made_of_one_images_patches():
    sample, owners = np.concatenate(images(np.zeros(10, int), 0), axis=1), np.arange(10).repeat(PATCHES)
    sample[:, owners == 0] += 50
    usual = Usual.fit(sample, owners)
    assert usual.distances(sample[:, owners == 0]).min() > 5 * usual.distances(sample[:, owners > 0]).max()
