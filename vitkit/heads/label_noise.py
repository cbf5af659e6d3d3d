"""How likely each label is to be wrong, given what a model that never saw that image makes of it."""

from dataclasses import replace
from itertools import product

import numpy as np

from .ridge import Problem, solve
from .tasks import Classification

DOUBTFUL = 0.5
_SCALES = np.exp(np.linspace(-1, 2, 16))
_NOISE_RATES = 0.02, 0.03, 0.05, 0.07, 0.1, 0.14, 0.2, 0.28, 0.4
_LEAST_CHANCE = 1e-12
_ROUNDS, _LEAST_TRUST = 3, 0.05


def chance_wrong(logits: np.ndarray, labels: np.ndarray, task: Classification) -> np.ndarray:
    """Per image, from its left-out logits.

    The share of wrong labels is not known, and nor is the logits' true scale, since wrong labels make calibration too
    timid. So Bayes' rule is applied for many values of both, each weighted by how well it explains the labels.
    """
    chances, log_likelihoods = [], []
    for scale, noise in product(_SCALES, _NOISE_RATES):
        as_true, as_slip = task.label_likelihoods(scale * logits, labels, noise)
        either = (as_true + as_slip).clip(_LEAST_CHANCE)
        chances.append((as_slip / either).max(1))
        log_likelihoods.append(np.log(either).sum())
    return np.average(chances, axis=0, weights=np.exp(np.array(log_likelihoods) - max(log_likelihoods)))


def judge_labels(vectors: np.ndarray, problem: Problem) -> tuple[np.ndarray, np.ndarray]:
    """Each image's left-out logits, and the chance that its label is wrong. Every image must be scored.

    Wrong labels also mislead the head about other images, so each round gives the doubtful ones less weight.
    """
    can_tell = problem.informative
    doubt = np.zeros(len(vectors))
    for _ in range(_ROUNDS):
        logits = solve(vectors, replace(problem, trust=(1 - doubt).clip(_LEAST_TRUST))).out_of_fold.logits
        if can_tell.any():
            doubt[can_tell] = chance_wrong(logits[can_tell], problem.truth[can_tell], problem.task)
    # The only image of a class has nothing to be compared with, so its label stands.
    return np.where(can_tell[:, None], logits, problem.truth), doubt
