"""`sure` under a change of scene and for a class left out, and drift. scripts/shifts.py uses real photos."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import COLOURS, picture

import vitkit
from vitkit import Classifier
from vitkit.architecture import Task
from vitkit.features.ridge import Problem, solve
from vitkit.inference.class_means import ClassMeans
from vitkit.inference.habits import Drift
from vitkit.inference.summary import write_summary
from vitkit.inference.training_set import LeftOut, TrainingSet, confidence, least_confidence

CLASSES, WIDTH, TASK = 8, 200, Task.SINGLE_LABEL


class World:
    """Features of classes that were each photographed in one scene, and of one class more."""

    def __init__(self, seed):
        torch.manual_seed(seed)
        self.things, self.scenes = 0.5 * torch.randn(CLASSES + 1, WIDTH), torch.randn(CLASSES + 1, WIDTH)
        ids = torch.arange(CLASSES).repeat(15)
        x, groups = self.features(ids), np.arange(len(ids))
        self.head = solve(x, Problem.of(ids.numpy(), CLASSES, TASK))
        means = ClassMeans.of(x, ids.tolist(), groups)
        left_out = LeftOut(self.head.logits, self.head.logits.argmax(1) == ids, means.distances(x, groups), means.means)
        least, self.habits = left_out.thresholds(TASK, 0.95)
        self.known = TrainingSet(np.empty(0), means.means, 2.0, least, None, self.habits)

    def features(self, ids, scenes=None):
        x = self.things[ids] + self.scenes[ids if scenes is None else scenes] + torch.randn(len(ids), WIDTH)
        return F.normalize(x + 1)

    def answers(self, ids, scenes=None):
        x = self.features(ids, scenes)
        return x @ self.head.weight.T + self.head.bias, x

    def share_sure(self, logits, x):
        return self.known.is_sure(logits, self.habits.distances(x), TASK).float().mean()

    def drifts(self, ids, scenes=None):
        drift = Drift()
        for logits, pooled in zip(*self.answers(ids, scenes), strict=True):
            drift.add(self.habits, logits, pooled, TASK)
        return drift.is_found


def test_a_saturated_score_is_not_enough_to_be_sure():
    world, ids = World(0), torch.arange(CLASSES).repeat(50)
    assert 0.75 < world.share_sure(*world.answers(ids)) < 0.92
    for logits, x in world.answers(ids, scenes=ids.roll(1)), world.answers(torch.full_like(ids, CLASSES), scenes=ids):
        assert (confidence(logits, TASK) >= world.known.least_confidence).float().mean() > 0.5
        assert world.share_sure(logits, x) < 0.05


def test_drift_is_seldom_a_false_alarm_even_for_one_class():
    mixed, alone, changed = [], [], []
    for world in map(World, range(10)):
        for name in range(CLASSES):
            ids = torch.randint(CLASSES, (30,))
            mixed.append(world.drifts(ids))
            alone.append(world.drifts(torch.full((100,), name)))
            changed.append(world.drifts(ids, scenes=torch.full_like(ids, CLASSES)))
    assert np.mean(mixed) <= 0.05 and np.mean(alone) <= 0.05 and all(changed)


def test_the_distance_to_a_mean_leaves_out_the_images_group():
    torch.manual_seed(0)
    x, ids, groups = F.normalize(torch.randn(24, 6) + 1), np.arange(24) % 2, np.arange(24) // 6
    expected = [
        1 - max(F.cosine_similarity(x[i], x[(ids == name) & (groups != groups[i])].mean(0), dim=0) for name in (0, 1))
        for i in range(24)
    ]
    torch.testing.assert_close(ClassMeans.of(x, ids.tolist(), groups).distances(x, groups), torch.stack(expected))


def test_a_high_score_is_sure_unless_such_scores_proved_wrong():
    confidences = np.array([0.6, 0.7, 0.8, 0.92])
    assert least_confidence(confidences, np.array([0, 1, 1, 1], bool), 0.95) == pytest.approx(0.9)
    assert least_confidence(confidences, np.array([1, 1, 1, 0], bool), 0.95) > 1


def save(folder, count, gain):
    for i in range(count):
        name, colour = list(COLOURS.items())[i % 3]
        (folder / name).mkdir(parents=True, exist_ok=True)
        picture(gain * np.array(colour), 7000 + i).save(folder / name / f"{i}.png")
    return folder


@pytest.mark.parametrize("how", ["head", "blocks", "full", "pushed", "calibrated", "multi-label"])
def test_darker_photos_are_not_sure_and_drift(how, photos, base, tmp_path):
    data = save(tmp_path / "train", 90, 1.0)
    if how == "multi-label":
        data = [
            (file, [file.parent.name, *(["warm"] if "red" in file.parent.name else [])]) for file in data.glob("*/*")
        ]
    model = vitkit.train(data, tmp_path / "m", model=base, method=how if how in ("blocks", "full") else "head").output
    if how == "pushed":
        write_summary(model, model / "training_set.safetensors", model / "model.safetensors")
        assert len(TrainingSet.of_model(model).vectors) == 3
    if how == "calibrated":
        (model / "training_set.safetensors").unlink()
        vitkit.calibrate(model, data)
    usual, darker = vitkit.predict(model, photos), vitkit.predict(model, save(tmp_path / "dark", 30, 0.75))
    assert (usual.drift, darker.drift) == (False, True)
    assert [each["status"] for each in usual].count("sure") > 0.5 * len(usual)
    assert [each["status"] for each in darker].count("sure") <= 3


def test_the_commands_say_what_to_do_about_drift(cli, headed, tmp_path):
    dark = save(tmp_path / "dark", 30, 0.75)
    assert "(un" in cli("predict", headed, dark, text=True) and "label a few of each class" in cli.err
    assert cli("evaluate", headed, dark)["drift"] is True
    assert cli("evaluate", headed, save(tmp_path / "usual", 30, 1.0))["drift"] is False
    assert "status" not in cli("predict", headed, dark, "--no-abstain")[0]
    (dark / "blue/0.png").unlink()
    assert vitkit.predict(headed, dark).drift is False


def test_a_stored_model_keeps_its_thresholds_and_gains_habits_from_calibrate(photos, tmp_path):
    (stored,) = (Path(__file__).parents[1] / "format_2").rglob("training_set.safetensors")
    model = shutil.copytree(stored.parent, tmp_path / "m")
    known, labels = TrainingSet.of_model(model), Classifier(model).labels
    assert known.habits is None and known.knows_images
    before = vitkit.predict(model, photos)
    assert before.drift is False and all("status" in each for each in before)
    vitkit.calibrate(model, [(each["path"], label) for each, label in zip(before, before.labels, strict=True)])
    assert TrainingSet.of_model(model).habits.usual.shape == (len(labels), 2)
    assert vitkit.predict(model, photos).labels == before.labels
