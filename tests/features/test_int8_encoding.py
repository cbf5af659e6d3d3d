"""Many photos are encoded in int8, where that disturbs them little."""

import numpy as np
import pytest
from helpers import marked, tiny_model

import vitkit
from vitkit.features import encoder
from vitkit.inference.engines import openvino

pytestmark = pytest.mark.skipif(not openvino.can_run("int8"), reason="needs OpenVINO")


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    tiny_model(0.02, hidden_size=192).save_pretrained(folder := tmp_path_factory.mktemp("wide"))
    return folder


@pytest.fixture
def encoded(monkeypatch, tmp_path):
    """The precision of each image that is encoded."""
    precisions, run = [], encoder.Encoder.run
    monkeypatch.setenv("VITKIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(encoder, "_FEWEST_FOR_INT8", 60)
    monkeypatch.setattr(encoder, "has_amx", lambda: False)
    monkeypatch.setattr(
        encoder.Encoder,
        "run",
        lambda self, images, view: (precisions.append(self.precision) or row for row in run(self, images, view)),
    )
    return precisions


def test_a_head_from_int8_features_answers_from_exact_ones_and_only_new_photos_are_encoded(encoded, wide, tmp_path):
    rows, new = marked(130), marked(100, seed=1)
    model = vitkit.train(rows[:120], tmp_path / "model", model=wide).output
    assert encoded.count("int8") >= 120 and len(encoded) - encoded.count("int8") == 16
    assert vitkit.evaluate(model, new).accuracy > 0.9
    encoded.clear()
    vitkit.train(rows[:120], tmp_path / "again", model=wide)
    vitkit.review(rows[:120], model=wide, report=tmp_path / "review.html")
    assert not encoded
    vitkit.train(rows, tmp_path / "more", model=wide)
    assert 10 <= len(encoded) < 20


def test_photos_that_differ_less_than_int8_rounds_are_encoded_in_floats(encoded, wide, tmp_path):
    ground = np.asarray(marked(1)[0][0])
    rows = [
        (ground + (np.random.default_rng(i).random(ground.shape) < 0.02).astype(np.uint8), i % 2) for i in range(64)
    ]
    vitkit.train(rows, tmp_path / "model", model=wide, group_column="none")
    assert encoded.count("int8") == 16 and len(encoded) >= 16 + 64


@pytest.mark.parametrize("case", ["few", "recall", "values"])
def test_floats_are_kept_for(case, encoded, wide, tmp_path):
    rows = marked(59 if case == "few" else 64)
    options = {"recall": {"recall": {"marked": 0.9}}, "values": {"task": "regression"}}.get(case, {})
    labelled = [(image, index / 7) for index, (image, _) in enumerate(rows)] if case == "values" else rows
    vitkit.train(labelled, tmp_path / "model", model=wide, **options)
    assert encoded and "int8" not in encoded


@pytest.mark.parametrize("options", [{}, {"recall": {"marked": 0.9}}], ids=["int8", "floats"])
def test_a_report_finds_the_training_photos_as_they_were_stored(options, encoded, wide, tmp_path):
    rows, new = marked(64), marked(4, seed=1)
    model = vitkit.train(rows, tmp_path / "model", model=wide, **options).output
    encoded.clear()
    mislabelled = [(image, new[0][1]) for image, _ in new]
    vitkit.evaluate(model, mislabelled, report=tmp_path / "report.html", train_data=rows)
    assert not encoded
