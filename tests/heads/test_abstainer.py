"""`sure` under a change of scene and for a class left out, and drift. scripts/shifts.py uses real photos."""

import numpy as np
import pytest

from vitkit.heads.abstainer import Abstainer, least_confidence
from vitkit.heads.class_means import ClassMeans
from vitkit.heads.features import unit_length
from vitkit.heads.out_of_distribution import Drift
from vitkit.heads.ridge import Problem, solve
from vitkit.heads.tasks import SINGLE_LABEL as TASK

CLASSES, WIDTH = 8, 200


class World:
    """Features of classes that were each photographed in one scene, and of one class more."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.things, self.scenes = 0.5 * self.noise(CLASSES + 1), self.noise(CLASSES + 1)
        ids = np.tile(np.arange(CLASSES), 15)
        x, labels, groups = self.features(ids), TASK.label_rows(ids, CLASSES), np.arange(len(ids))
        self.head, means = solve(x, Problem.of(TASK, labels)), ClassMeans.fit(x, ids, groups)
        distances = means.left_out_distances(x, groups)
        self.abstainer = Abstainer.fit(TASK, means.region(), self.head.out_of_fold.logits, labels, distances, 0.95)

    def noise(self, count):
        return self.rng.standard_normal((count, WIDTH), np.float32)

    def features(self, ids, scenes=None):
        return unit_length(self.things[ids] + self.scenes[ids if scenes is None else scenes] + self.noise(len(ids)) + 1)

    def answers(self, ids, scenes=None):
        x = self.features(ids, scenes)
        return self.head.linear(x), x

    def share_sure(self, logits, x):
        return self.abstainer.statuses(logits, x).count("sure") / len(x)

    def drifts(self, ids, scenes=None):
        self.abstainer.statuses(*self.answers(ids, scenes), drift := Drift())
        return drift.is_found


def test_a_saturated_score_is_not_enough_to_be_sure():
    world, ids = World(0), np.tile(np.arange(CLASSES), 50)
    assert 0.75 < world.share_sure(*world.answers(ids)) < 0.92
    for logits, x in world.answers(ids, scenes=np.roll(ids, 1)), world.answers(np.full_like(ids, CLASSES), scenes=ids):
        assert (TASK.confidence(logits) >= world.abstainer.least_confidence[logits.argmax(1)]).mean() > 0.5
        assert world.share_sure(logits, x) < 0.05


def test_unrelated_vectors_are_unknown_where_all_share_a_part():
    """As SigLIP's do, for a model of varied photos."""
    rng, ids = np.random.default_rng(0), np.arange(200) % 4
    common, things = rng.normal(size=WIDTH), rng.normal(size=(4, WIDTH))
    own = common + 0.6 * things[ids] + 0.8 * rng.normal(size=(200, WIDTH))
    strangers = common + rng.normal(size=(200, WIDTH))
    regions = [ClassMeans.fit(own[:100], ids[:100], np.arange(100), unrelated).region() for unrelated in (1, 0.5)]
    assert regions[0].holds(strangers).mean() > 0.3 and regions[1].holds(strangers).mean() < 0.1
    assert regions[1].holds(own[100:]).mean() > 0.98


def test_the_share_that_is_sure_can_be_capped():
    world = World(0)
    logits = world.head.out_of_fold.logits
    shares = [world.abstainer.sure_of_at_most(share, logits).is_sure(logits, None).mean() for share in (0, 0.25)]
    assert shares == pytest.approx([0, 0.25], abs=0.01)


def test_an_unrelated_vector_is_unknown():
    world = World(0)
    x = world.noise(50)
    assert set(world.abstainer.statuses(world.head.linear(x), x)) == {"unknown"}
    assert "unknown" not in world.abstainer.statuses(*world.answers(np.arange(400) % CLASSES))


def test_drift_is_seldom_a_false_alarm_even_for_one_class():
    mixed, alone, changed = [], [], []
    for world in map(World, range(10)):
        for name in range(CLASSES):
            ids = world.rng.integers(CLASSES, size=30)
            mixed.append(world.drifts(ids))
            alone.append(world.drifts(np.full(100, name)))
            changed.append(world.drifts(ids, scenes=np.full_like(ids, CLASSES)))
    assert np.mean(mixed) <= 0.05 and np.mean(alone) <= 0.05 and all(changed)


def test_the_distance_to_a_mean_leaves_out_the_images_group():
    x = unit_length(np.random.default_rng(0).standard_normal((24, 6)) + 1)
    ids, groups = np.arange(24) % 2, np.arange(24) // 6
    expected = [
        1 - max(x[i] @ unit_length(x[(ids == name) & (groups != groups[i])].mean(0)) for name in (0, 1))
        for i in range(24)
    ]
    np.testing.assert_allclose(ClassMeans.fit(x, ids, groups).left_out_distances(x, groups), expected)


@pytest.mark.parametrize("rare", [[0], [0, 1], [0] * 8], ids=["one photo", "two photos", "copies of one"])
def test_a_rare_class_gives_no_photo_away(rare):
    noise = np.random.default_rng(0).standard_normal((3, 10, 32))
    photos = unit_length(np.eye(3, 32)[:, None] + 0.1 * noise)  # (classes, photos, width)
    vectors = np.concatenate([photos[0], photos[1], photos[2, rare]])
    means = ClassMeans.fit(vectors, vectors.argmax(1), np.arange(len(vectors))).region().means
    assert len(means) == 2 and (means @ unit_length(photos[2, rare].mean(0))).max() < 0.6
    assert ClassMeans.fit(photos[2, rare], [2] * len(rare), np.arange(len(rare))) is None


def test_a_high_score_is_sure_unless_such_scores_proved_wrong():
    confidences = np.array([0.6, 0.7, 0.8, 0.92])
    assert least_confidence(confidences, np.array([0, 1, 1, 1], bool), 0.95) == pytest.approx(0.9)
    assert least_confidence(confidences, np.array([1, 1, 1, 0], bool), 0.95) > 1
