"""`vitkit calibrate`"""

import json
import shutil

import numpy as np
import pytest
import torch
from helpers import make_photos, marked, picture, weights
from scipy.optimize import minimize_scalar
from sklearn.metrics import log_loss

import vitkit
from vitkit import Classifier, ViTForImageClassification
from vitkit.formats.arrays import NetworkArrays
from vitkit.formats.onnx_format import to_engine_graph
from vitkit.training.methods.tuning import divide_logits


def folder_of(rows, folder):
    for i, (image, label) in enumerate(rows):
        (folder / label).mkdir(parents=True, exist_ok=True)
        image.save(folder / label / f"{i}.png")
    return folder


@pytest.fixture(scope="module")
def learnt(tmp_path_factory):
    return folder_of(marked(40), tmp_path_factory.mktemp("data") / "learnt")


@pytest.fixture(scope="module")
def unseen(tmp_path_factory):
    return folder_of(marked(300, seed=1), tmp_path_factory.mktemp("data") / "unseen")


@pytest.fixture(scope="module")
def original(tmp_path_factory, learnt, base):
    return vitkit.train(learnt, tmp_path_factory.mktemp("models") / "original", model=base).output


@pytest.fixture
def too_sure(original, tmp_path):
    """As the stock Trainer saves it: no thresholds, and scores that have drifted."""
    model = ViTForImageClassification.from_pretrained(original)
    divide_logits(model, 0.2)
    model.save_pretrained(tmp_path / "tuned")
    (tmp_path / "tuned/notes.txt").write_text("mine")
    return tmp_path / "tuned"


def chances(model, folder):
    """That each image is marked, and whether it is."""
    files = sorted(folder.glob("*/*"))
    answers = Classifier(model).predict(files)
    scores = [next(each["score"] for each in answer if each["label"] == "marked") for answer in answers]
    return np.array(scores), np.array([file.parent.name == "marked" for file in files])


def test_a_tuned_model_abstains_again_and_no_answer_changes(cli, too_sure, original, unseen, tmp_path):
    assert "vitkit calibrate" in cli("predict", too_sure, unseen, "--abstain", fails=True)
    before, truth = chances(too_sure, unseen)
    result = cli("calibrate", too_sure, unseen, "--target-accuracy", 0.98)
    after, _ = chances(too_sure, unseen)
    assert ((before > 0.5) == (after > 0.5)).all() and (too_sure / "notes.txt").read_text() == "mine"
    logits = torch.tensor(chances(original, unseen)[0]).logit()
    least = minimize_scalar(lambda gain: log_loss(truth, (gain * logits).sigmoid()), bounds=(0.01, 9)).fun
    assert log_loss(truth, after) < 1.02 * least < log_loss(truth, before)

    fresh = cli("evaluate", too_sure, folder_of(marked(300, seed=2), tmp_path / "fresh"))
    assert fresh["abstention"]["accuracy"] > max(0.96, fresh["accuracy"]) and result["abstention"]["answered"] < 1
    (answer,) = Classifier(too_sure).predict([picture((250, 0, 250), 0)], abstain=True)
    assert answer["status"] == "unknown"


def test_training_images_are_left_out(cli, original, learnt, tmp_path):
    model = shutil.copytree(original, tmp_path / "model")
    assert "was not trained on" in cli("calibrate", model, learnt, fails=True)
    both = folder_of(marked(40) + marked(300, seed=1), tmp_path / "both")
    assert cli("calibrate", model, both)["count"] == 300
    assert cli("evaluate", model, learnt)["trained_on"] == 40
    assert {file.name for file in model.iterdir()} == {file.name for file in original.iterdir()}


def test_images_that_may_be_learnt_make_no_model_surer(cli, headed, tmp_path):
    model = ViTForImageClassification.from_pretrained(headed)
    divide_logits(model, 4)
    model.save_pretrained(tmp_path / "model")
    assert cli("calibrate", tmp_path / "model", make_photos(tmp_path / "photos"))["temperature"] == 1
    assert "no answer is wrong" in cli.err


def test_a_copy_leaves_the_model_alone(cli, too_sure, unseen, tmp_path):
    before = weights(too_sure)
    temperature = cli("calibrate", too_sure, unseen, "--output", tmp_path / "copy")["temperature"]
    for folder, factor in (too_sure, 1), (tmp_path / "copy", temperature):
        torch.testing.assert_close(weights(folder)["classifier.weight"] * factor, before["classifier.weight"])
    assert "--output" in cli("calibrate", "some/model", unseen, fails=True)


def test_an_optimized_graph_is_calibrated_too(cli, too_sure, unseen):
    graph = to_engine_graph(NetworkArrays.read(too_sure))
    (too_sure / "model.onnx").write_bytes(graph)
    config = json.loads((too_sure / "config.json").read_text()) | {"optimized_precision": "int8"}
    (too_sure / "config.json").write_text(json.dumps(config))
    (too_sure / "optimized.json").write_text('{"candidates": [], "precision": "int8"}')
    assert cli("calibrate", too_sure, unseen)["temperature"] > 2
    assert cli("calibrate", too_sure, unseen)["temperature"] == pytest.approx(1, abs=0.01)
    image = next(unseen.glob("*/*"))
    (by_graph,), (by_weights,) = (Classifier(too_sure, precision=each).predict([image]) for each in ("int8", "fp32"))
    assert by_graph[0] == pytest.approx(by_weights[0], abs=1e-3)


def test_several_labels_an_image(cli, base, tmp_path):
    def manifest(seed):
        lines = ["file,labels"]
        for i, (image, label) in enumerate(marked(60, seed)):
            image.save(tmp_path / f"{seed}-{i}.png")
            lines.append(f"{seed}-{i}.png,{label};{'odd' if i % 3 else 'even'}")
        (tmp_path / f"{seed}.csv").write_text("\n".join(lines))
        return tmp_path / f"{seed}.csv"

    model, unseen = vitkit.train(manifest(0), tmp_path / "model", model=base).output, manifest(1)
    before = cli("evaluate", model, unseen)["per_class"]
    assert cli("calibrate", model, unseen)["temperature"] != 1
    assert cli("evaluate", model, unseen)["per_class"] == before
