"""Fit a head to photos from another scene, with no labels for them.

A new scene moves all photos alike, which favours some classes. So the head is made blind to that move, and learns in
rounds from its own clearest guesses, each judged against the batch's mean.
"""

import math
from dataclasses import replace

import numpy as np
from scipy.sparse import csr_array

from .ridge import TARGET, Linear, Problem, Ridge, solve
from .tasks import SINGLE_LABEL

_ROUNDS, _MOST_GUESSED = 4, 0.9
_FIRST_PENALTY, _PENALTY = 1.0, 0.1  # The first guesses come from the broad differences, which a new scene keeps best.
_LABEL_WEIGHT = 2.0  # beside a guess
_MOST_AMONG_CLASSES = 0.4  # of the square of a move
_IN_NEW_SCENE = 0.7  # of the way there


def self_trained(known: np.ndarray, problem: Problem, new: np.ndarray) -> tuple[Linear, np.ndarray, np.ndarray]:
    """A head for the known scene, its left-out outputs there, and what the new scene adds to its outputs."""
    labels, ids = problem.labels.toarray(), problem.labels.argmax(1)
    means = means_by_class(known, ids)
    usual, move = solve(known, problem).penalty, new.mean(0) - known.mean(0)
    among_classes = np.linalg.lstsq(means.T, move, rcond=1e-3)[0] @ means
    # A move along the very differences of the classes cannot be overlooked. Only the bias can take it out.
    may_be_blind = among_classes @ among_classes < _MOST_AMONG_CLASSES * (move @ move)
    seen = _blind_to if may_be_blind else lambda _, vectors: vectors

    linear, left_out = _ridge(seen(move, known), problem, max(usual, _FIRST_PENALTY))
    # Labels in the new scene set each class's level better than taking the classes to be about as common.
    is_in_new_scene = (known - known.mean(0)) @ move > _IN_NEW_SCENE * (move @ move)
    needs_levelling = not (may_be_blind and (labels[is_in_new_scene].sum(0) >= 2).mean() > 0.5)
    for done in range(1, _ROUNDS + 1):
        outputs = linear(new)
        if needs_levelling:
            outputs -= outputs.mean(0)
        rows = _clearest(outputs, _MOST_GUESSED * done / _ROUNDS)
        guesses = SINGLE_LABEL.decide(outputs[rows]).astype(np.float32)
        both = replace(
            problem,
            labels=csr_array(np.vstack([labels, guesses])),
            groups=np.append(np.unique(problem.groups, return_inverse=True)[1], -1 - rows),
            trust=np.append(np.full(len(labels), _LABEL_WEIGHT), np.ones(len(rows))),
        )
        move = (new[rows] - guesses @ means).mean(0)
        linear, left_out = _ridge(seen(move, np.vstack([known, new[rows] - move])), both, max(usual, _PENALTY))
    return linear, left_out, linear.weight @ move


def _blind_to(move: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    direction = move / np.linalg.norm(move).clip(1e-6)
    return vectors - np.outer(vectors @ direction, direction)


def _ridge(vectors: np.ndarray, problem: Problem, penalty: float) -> tuple[Linear, np.ndarray]:
    ridge = Ridge(vectors, problem.groups, problem.weights, problem.scored)
    targets = ridge.condense(TARGET * problem.labels)
    return ridge.fit(targets, penalty), ridge.left_out(targets, penalty)


def _clearest(outputs: np.ndarray, share: float) -> np.ndarray:
    """The rows that lead by most, among those of each answer."""
    order, answers = np.argsort(-SINGLE_LABEL.leads(outputs).max(1), kind="stable"), outputs.argmax(1)
    by_answer = (order[answers[order] == each] for each in np.unique(answers))
    return np.concatenate([rows[: math.ceil(share * len(rows))] for rows in by_answer])


def means_by_class(vectors: np.ndarray, ids: np.ndarray) -> np.ndarray:
    return np.stack([vectors[ids == each].mean(0) for each in np.unique(ids)])
