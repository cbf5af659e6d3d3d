"""Adapting a head with no labels, and noticing a move along its own direction."""

import numpy as np
import pytest

from vitkit.heads.abstainer import Abstainer
from vitkit.heads.adaptation import Adaptation, Seen
from vitkit.heads.class_means import ClassMeans
from vitkit.heads.out_of_distribution import Drift
from vitkit.heads.ridge import Problem, solve
from vitkit.heads.tasks import SINGLE_LABEL as TASK

WIDTH = 300


class World:
    def __init__(self, classes=4, seed=0, apart=3.0):
        self.rng, self.classes = np.random.default_rng(seed), classes
        self.things = apart * np.linalg.qr(self.rng.normal(size=(WIDTH, classes + 2))).Q.T  # The last is a scene's.
        ids = np.arange(40 * classes) % classes
        self.problem, self.x = Problem.of(TASK, TASK.label_rows(ids, classes)), self.photos(ids)
        self.head = solve(self.x, self.problem)

    def photos(self, ids, towards_first=0.0, away=0.0):
        move = towards_first * (self.things[0] - self.things[1 : self.classes].mean(0)) + away * self.things[-1]
        x = self.things[ids] - self.things[: self.classes].mean(0) + self.rng.normal(size=(len(ids), WIDTH)) + move
        return (x / WIDTH**0.5).astype(np.float32)

    def adapted(self, new):
        return Adaptation.fit(
            Seen(self.x, self.head.out_of_fold.logits), self.problem, Seen(new, self.head.linear(new))
        )

    def accuracy(self, linear, *move):
        ids = np.arange(2000) % self.classes
        return np.mean(linear(self.photos(ids, *move)).argmax(1) == ids)


@pytest.mark.parametrize("classes", [2, 4])
def test_it_wins_back_a_new_scene_and_keeps_the_old(classes):
    world, move = World(classes), (1.0, 5.0)
    old = world.head.linear
    new = world.adapted(world.photos(np.arange(200) % classes, *move)).applied(old)
    assert world.accuracy(new, *move) > world.accuracy(old, *move) + 0.15
    assert world.accuracy(new) > world.accuracy(old) - 0.05


@pytest.mark.parametrize("move", [(0, 0), (0, 5), (0.5, 5)])
@pytest.mark.parametrize("ids", [[1] * 200, [1] * 180 + [0, 2, 3, 0] * 5, [4] * 200], ids=["one", "most", "another"])
def test_a_batch_that_is_no_mix_of_the_classes_costs_little(ids, move):
    world = World(apart=4)
    found, old = world.adapted(world.photos(np.array(ids), *move)), world.head.linear
    assert isinstance(found, str) or world.accuracy(found.applied(old), *move) > world.accuracy(old, *move) - 0.015


@pytest.mark.parametrize("classes", [2, 4])
def test_one_class_that_a_new_scene_has_widened_is_not_taken_for_a_mix(classes):
    world = World(classes, apart=8)
    photos = world.photos(np.zeros(200, int), away=8)
    photos += 0.15 * world.rng.normal(size=(200, classes)) @ world.things[:classes] / WIDTH**0.5  # Twice the variance
    assert "mostly of one class" in world.adapted(photos)
    assert not isinstance(world.adapted(world.photos(np.arange(200) % classes, away=8)), str)


def test_unchanged_photos_with_a_class_that_the_model_lacks_change_nothing():
    world = World(apart=5)
    assert "much like the labelled" in world.adapted(world.photos(np.arange(200) % 5))


def test_it_wins_back_a_move_that_is_only_along_the_heads_direction():
    world = World(2)
    new = world.adapted(world.photos(np.arange(200) % 2, 1.0)).applied(world.head.linear)
    assert world.accuracy(new, 1.0) > world.accuracy(world.head.linear, 1.0) + 0.15


def test_photos_that_have_not_changed_or_are_few_change_nothing():
    world = World()
    assert "much like the labelled" in world.adapted(world.photos(np.arange(200) % 4))
    assert "at least 20" in world.adapted(world.photos(np.arange(19) % 4))
    two = World(2)
    assert "at least 60" in two.adapted(two.photos(np.arange(59) % 2, 1.0))


def test_drift_along_the_heads_direction_is_found_and_other_shares_are_none():
    found = []
    for seed in range(20):
        world = World(2, seed, apart=2.2)
        logits, groups = world.head.out_of_fold.logits, world.problem.groups
        means = ClassMeans.fit(world.x + 1, world.problem.truth.argmax(1), groups)
        distances = means.left_out_distances(world.x + 1, groups)
        abstainer = Abstainer.fit(TASK, means.region(), logits, world.problem.labels, distances, 0.95)
        batches = world.photos(np.arange(100) % 2, 1.0), world.photos(np.arange(100) % 2), world.photos([0] * 100)
        for x in batches:
            abstainer.statuses(world.head.linear(x), x + 1, drift := Drift())
            (again := Drift()).add_sums(drift.take_sums())
            found.append(again.is_found)
    moved, usual, one_class = np.reshape(found, (-1, 3)).mean(0)
    assert moved >= 0.8 and usual <= 0.05 and one_class <= 0.05
