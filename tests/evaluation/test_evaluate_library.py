"""vitkit with the `evaluate` library."""

import datasets
import evaluate
import numpy as np
import pytest
from helpers import marked
from scipy.special import expit, softmax
from sklearn import metrics
from transformers import AutoImageProcessor, AutoModelForImageClassification

import vitkit

RNG = np.random.default_rng(0)
LABELS, ROWS = RNG.integers(7, size=200), RNG.integers(2, size=(200, 3))
LOGITS, ROW_LOGITS = RNG.normal(size=(200, 7)) + 2 * np.eye(7)[LABELS], RNG.normal(size=(200, 3)) + 2 * ROWS - 1


@pytest.fixture
def metric(tmp_path):
    return vitkit.metric(cache_dir=str(tmp_path))


@pytest.mark.parametrize("predictions", [LOGITS.argmax(1), LOGITS, softmax(LOGITS, 1)], ids=["ids", "logits", "scores"])
def test_the_metric_agrees_with_scikit_learn(metric, predictions):
    assert isinstance(metric, evaluate.EvaluationModule)
    for part in np.array_split(np.arange(200), 3):
        metric.add_batch(predictions=predictions[part], references=LABELS[part])
    scores, answers = metric.compute(), LOGITS.argmax(1)
    assert scores["accuracy"] == pytest.approx(metrics.accuracy_score(LABELS, answers))
    assert scores["balanced_accuracy"] == pytest.approx(metrics.balanced_accuracy_score(LABELS, answers))
    assert scores["f1"] == pytest.approx(metrics.f1_score(LABELS, answers, average="macro"))
    top5 = metrics.top_k_accuracy_score(LABELS, LOGITS, k=5) if predictions.ndim == 2 else None
    assert scores.get("top5_accuracy") == pytest.approx(top5)


@pytest.mark.parametrize("predictions", [(ROW_LOGITS > 0).astype(int), ROW_LOGITS, expit(ROW_LOGITS)])
def test_several_labels_an_image(metric, predictions):
    scores = metric.compute(predictions=predictions, references=ROWS)
    assert scores["accuracy"] == pytest.approx(metrics.accuracy_score(ROWS, ROW_LOGITS > 0))
    assert scores["f1"] == pytest.approx(metrics.f1_score(ROWS, ROW_LOGITS > 0, average="macro"))


@pytest.mark.parametrize(
    ("references", "says"), [(LABELS - 1, "negative"), (LABELS + 1, "7 classes"), (ROWS, "7 classes")]
)
def test_references_that_do_not_fit(metric, references, says):
    with pytest.raises(ValueError, match=says):
        metric.compute(predictions=LOGITS, references=references)


def test_the_evaluator_gives_the_commands_accuracy(metric, base, tmp_path):
    folder, rows = vitkit.train(marked(24), tmp_path / "model", model=base).output, marked(80, seed=1)
    data = datasets.Dataset.from_dict({"image": [image for image, _ in rows], "label": [label for _, label in rows]})
    data = data.class_encode_column("label")
    model = AutoModelForImageClassification.from_pretrained(folder)
    options = {"feature_extractor": AutoImageProcessor.from_pretrained(folder), "label_mapping": model.config.label2id}
    evaluator = evaluate.evaluator("image-classification")
    theirs = evaluator.compute(model, data, metric=metric, **options)
    assert 0.5 < theirs["accuracy"] == vitkit.evaluate(folder, data).accuracy < 1


def test_it_is_not_imported_until_it_is_used(forked):
    code = "import sys; del sys.modules['evaluate']; import vitkit.cli, vitkit.training.run; from vitkit import metric"
    forked("-c", f"{code}; assert 'evaluate' not in sys.modules")
