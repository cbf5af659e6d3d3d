"""Each task's arithmetic, against torch and scikit-learn."""

import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import accuracy_score, top_k_accuracy_score

from vitkit.heads.tasks import MULTI_LABEL, SINGLE_LABEL, TASKS, classification_of, task_for

RNG = np.random.default_rng(0)
LOGITS, IDS = 3 * RNG.standard_normal((200, 7)), RNG.integers(7, size=200)
HOT = (LOGITS + RNG.standard_normal((200, 7)) > 0).astype(float)


def test_single_label():
    labels, logits = SINGLE_LABEL.label_rows(IDS, 7).toarray(), torch.tensor(LOGITS)
    losses = F.cross_entropy(logits, torch.tensor(IDS), reduction="none")
    np.testing.assert_allclose(SINGLE_LABEL.log_losses(LOGITS, labels), losses)
    np.testing.assert_allclose(SINGLE_LABEL.closest_call(LOGITS), logits.softmax(1).topk(2).values.T)
    assert SINGLE_LABEL.accuracy(LOGITS, labels) == accuracy_score(IDS, LOGITS.argmax(1))
    assert SINGLE_LABEL.metrics(LOGITS, labels)["top5_accuracy"].mean() == pytest.approx(
        top_k_accuracy_score(IDS, LOGITS, k=5)
    )


def test_multi_label():
    losses = F.binary_cross_entropy_with_logits(torch.tensor(LOGITS), torch.tensor(HOT), reduction="none")
    np.testing.assert_allclose(MULTI_LABEL.log_losses(LOGITS, HOT), losses.mean(1))
    assert 0 < MULTI_LABEL.accuracy(LOGITS, HOT) == accuracy_score(HOT, LOGITS > 0) < 1


@pytest.mark.parametrize(("task", "labels"), [(SINGLE_LABEL, np.eye(7)[IDS]), (MULTI_LABEL, HOT)])
def test_what_holds_for_every_task(task, labels):
    assert ((task.margins(LOGITS, labels) > 0) == task.is_right(LOGITS, labels)).all()
    np.testing.assert_allclose(task.chances(task.logits_of(task.chances(LOGITS))), task.chances(LOGITS))
    decisions = 7 if task is MULTI_LABEL else 1
    np.testing.assert_allclose(
        task.confidence(LOGITS), np.exp(-decisions * task.log_losses(LOGITS, task.decide(LOGITS)))
    )
    assert np.isfinite(task.log_losses(1e4 * LOGITS, labels)).all()


def test_another_problem_type_is_not_taken_for_classes():
    assert [task_for(task.problem_type) for task in TASKS] == list(TASKS)
    with pytest.raises(ValueError, match="regression"):
        classification_of(SimpleNamespace(problem_type="regression"))


def test_heads_need_no_torch():
    modules = ", ".join(f"vitkit.heads.{name}" for name in ("linear", "abstainer", "label_noise", "patches", "values"))
    subprocess.run([sys.executable, "-c", f"import sys, {modules}; assert 'torch' not in sys.modules"], check=True)
