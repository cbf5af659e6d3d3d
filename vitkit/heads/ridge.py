"""Ridge regression on fixed vectors, scored by leaving each group of images out."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import starmap
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from .calibration import fit_temperature, fit_temperature_and_shifts, headroom
from .directions import ROWS_AT_ONCE, Tall, Wide, in_pieces
from .features import Scaling, join_each, unit_gain
from .selection import OutOfFold
from .tasks import Classification, dense

PENALTIES = 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0  # for vectors whose mean squared length is 1
_PRIOR_SHARES = 0.25, 0.5, 1.0
_PRIOR_ROBUSTNESS = 0.02  # in log loss an image. Names hold under a change of scene, which left-out images cannot show.
TARGET = 10.0  # A label's target, so that the outputs are about the size of logits.
_UNINFORMED_PENALTY = 0.1
_MOST_IMBALANCE = 10  # A class that is rarer than this, beside the largest, is weighted up to it.
_FEWEST_SCORED, _MOST_SCORED_LOGITS = 1000, 1_000_000


class Linear(NamedTuple):
    weight: np.ndarray  # (classes, width)
    bias: np.ndarray

    def __call__(self, vectors: np.ndarray) -> np.ndarray:
        return vectors @ self.weight.T + self.bias


def widened(scaling: Scaling, linear: Linear) -> tuple[Scaling, Linear]:
    """A head on `narrowed` vectors, as one on whole ones."""
    weight = np.zeros((len(linear.bias), len(scaling.gain)), linear.weight.dtype)
    weight[:, scaling.is_read] = linear.weight if scaling.basis is None else linear.weight @ scaling.basis.T
    return replace(scaling, basis=None), Linear(weight, linear.bias)


def rows_to_score(images: int, classes: int) -> np.ndarray:
    """Every image is fitted. With many classes, a sample is enough to choose, calibrate and score by."""
    return np.sort(np.random.default_rng(0).permutation(images)[: max(_FEWEST_SCORED, _MOST_SCORED_LOGITS // classes)])


@dataclass(frozen=True)
class Problem:
    """What to fit. Its first rows are the labelled images themselves; views of them and other images may follow."""

    task: Classification
    labels: csr_array  # (rows, classes)
    groups: np.ndarray  # (rows,): rows of one group, such as copies or views of an image, are left out together
    scored: np.ndarray  # the labelled images to answer for, ascending
    balance: bool = False
    prior: np.ndarray | None = None  # (rows, classes): logits to start from
    penalty: float | None = None  # Given one, nothing is chosen or calibrated.
    trust: np.ndarray | None = None  # (rows,): how much each one counts

    @classmethod
    def of(cls, task: Classification, labels: csr_array, groups: np.ndarray | None = None) -> "Problem":
        """By default each image is a group of its own."""
        groups = np.arange(labels.shape[0]) if groups is None else groups
        return cls(task, labels, groups, rows_to_score(*labels.shape))

    @cached_property
    def truth(self) -> np.ndarray:
        """The labels of the scored images."""
        return self.labels[self.scored].toarray()

    @property
    def informative(self) -> np.ndarray:
        """The images whose left-out answer says something: without a prior, the only one of a class cannot be right."""
        if self.penalty is not None:
            return np.zeros(len(self.scored), bool)
        if self.task.is_multi_label:
            return np.ones(len(self.scored), bool)
        return ~self.lone[self.truth.argmax(1)]

    @cached_property
    def lone(self) -> np.ndarray:
        """The classes whose images are all of one group. Leaving that out says nothing of how to answer them."""
        if self.task.is_multi_label:
            images, ids = (self.labels > 0.5).nonzero()
        else:
            images, ids = np.arange(len(self.groups)), self.labels.argmax(1)
        group = np.unique(self.groups, return_inverse=True)[1]
        pairs = np.unique(np.stack([ids, group[images]]), axis=1)
        return (np.bincount(pairs[0], minlength=self.labels.shape[1]) == 1) & (self.prior is None)

    @cached_property
    def counts(self) -> np.ndarray:
        """The rows of each class."""
        return self.labels.sum(0)

    @cached_property
    def class_weights(self) -> np.ndarray:
        """Per row, for the rarity of its class."""
        if self.task.is_multi_label:
            return np.ones(len(self.groups), np.float32)
        least = self.counts.max() / (1 if self.balance else _MOST_IMBALANCE)
        return self.labels @ (least / self.counts.clip(1)).clip(1)

    @cached_property
    def weights(self) -> np.ndarray:
        """Per row, with a mean of 1."""
        weights = self.class_weights if self.trust is None else self.class_weights * self.trust
        return (weights / weights.mean()).astype(np.float32)

    @cached_property
    def usual_counts(self) -> np.ndarray:
        """Calibration never sees a `lone` class to be right, and would suppress it. So it counts as the next rarest."""
        return self.counts if self.lone.all() else np.where(self.lone, self.counts[~self.lone].min(), self.counts)

    @property
    def drowned(self) -> np.ndarray:
        """The `lone` classes that are rarer than any other, whose outputs are too small ever to win."""
        return self.counts < self.usual_counts

    def calibrate(self, outputs: np.ndarray, lifts: bool = True) -> tuple[float, np.ndarray]:
        """The temperature, and each class's shift, for the left-out outputs of the scored images.

        With `lifts`, the `drowned` classes rise as far as costs none of those its right answer.
        """
        told, task = self.informative, self.task
        outputs, truth, weights = outputs[told], self.truth[told], self.class_weights[self.scored][told]
        temperature, shifts = fit_temperature_and_shifts(outputs, truth, task, self.usual_counts, weights)
        if lifts and len(outputs) and self.drowned.any():
            shifts[self.drowned] += headroom(outputs / temperature + shifts, truth, self.drowned, task)
            sharper = fit_temperature(outputs / temperature + shifts, truth, task)
            temperature, shifts = temperature * sharper, shifts / sharper
        if self.balance and task.is_multi_label:  # An image has no one weight, so take out each label's odds.
            shifts -= task.logits_of((self.counts / len(self.groups)).clip(1e-3, 1 - 1e-3))
        return temperature, shifts

    def out_of_fold(self, logits: np.ndarray) -> OutOfFold:
        losses = self.task.log_losses(logits, self.truth)
        return OutOfFold(logits, losses * self.informative * self.weights[self.scored])


@dataclass(frozen=True)
class Solution:
    """Calibrated logits are `linear(vectors) + prior_share * prior`."""

    linear: Linear
    prior_share: float
    temperature: float
    out_of_fold: OutOfFold
    penalty: float


class Ridge:
    """One eigendecomposition gives the fit, and the left-out answers for the `scored` rows, at any penalty."""

    def __init__(self, vectors: np.ndarray, groups: np.ndarray, weights: np.ndarray, scored: np.ndarray) -> None:
        self.centre = weights @ vectors / weights.sum()
        self.root = np.sqrt(weights, dtype=float)[:, None]
        self.directions = (Wide if len(vectors) <= vectors.shape[1] else Tall)(vectors, self.centre, self.root)
        needed = np.flatnonzero(np.isin(groups, groups[scored]))  # the scored rows, and the rest of their groups
        members = _by_size(groups[needed])
        order = np.concatenate([each.ravel() for each in members])
        self.needed, self.places = needed[order], np.argsort(order)[np.searchsorted(needed, scored)]
        self.shapes, self.of_bias = [each.shape for each in members], self.root / np.linalg.norm(self.root)
        (self.basis,) = join_each(((self._basis_of(rows),) for rows in in_pieces(self.needed)), len(self.needed))

    def _basis_of(self, rows: np.ndarray) -> np.ndarray:
        """Its first direction is the bias. Among many rows, none has the leverage that would need float64."""
        kind = np.float64 if len(self.root) <= ROWS_AT_ONCE else np.float32
        return np.hstack([self.of_bias[rows], self.directions.places(rows)], dtype=kind)

    def condense(self, targets: csr_array | np.ndarray) -> np.ndarray:
        """All that matters of the targets: their part in each direction, then their needed rows. It is linear."""
        weighted = targets * self.root
        weighted = weighted if isinstance(weighted, np.ndarray) else weighted.tocsr()
        parts = (weighted.T @ self.of_bias).T, self.directions.parts(weighted)
        return np.concatenate([*parts, dense(targets[self.needed])])

    def left_out(self, condensed: np.ndarray, penalty: float) -> np.ndarray:
        """Each scored row's output from the fit without its group."""
        values = self.directions.values
        shares = np.append(1, values / (values + penalty)).astype(self.basis.dtype)  # The bias has no penalty.
        root, (parts, targets) = self.root[self.needed], np.split(condensed, [len(shares)])
        errors = targets * root - self.basis @ (shares[:, None] * parts).astype(shares.dtype)
        for own, own_errors in zip(self._in_groups(self.basis), self._in_groups(errors), strict=True):
            size = own.shape[1]
            if size == 1:
                own_errors /= 1 - np.einsum("gsd,gsd,d->gs", own, own, shares)[..., None]
            elif size <= len(shares):
                own_errors[:] = np.linalg.solve(np.eye(size) - (own * shares) @ own.mT, own_errors)
            else:  # The same by Woodbury's identity, which is the smaller system for a large group.
                own_errors += own @ np.linalg.solve(np.diag(1 / shares) - own.mT @ own, own.mT @ own_errors)
        return (targets - errors / root)[self.places].astype(np.float32)

    def _in_groups(self, rows: np.ndarray) -> list[np.ndarray]:
        """Views of the needed rows: (groups, size, columns) for each size of group."""
        parts = np.split(rows, np.cumsum([groups * size for groups, size in self.shapes])[:-1])
        return [part.reshape(*shape, -1) for part, shape in zip(parts, self.shapes, strict=True)]

    def fit(self, condensed: np.ndarray, penalty: float) -> Linear:
        parts = condensed[: self.basis.shape[1]]
        weight = self.directions.weight(parts[1:] / (self.directions.values + penalty)[:, None])
        return Linear(weight, (parts[0] / np.linalg.norm(self.root)).astype(np.float32) - weight @ self.centre)


def _by_size(groups: np.ndarray) -> list[np.ndarray]:
    """For each size of group, (groups, size) row numbers."""
    _, group, counts = np.unique(groups, return_inverse=True, return_counts=True)
    order = np.argsort(group, kind="stable")
    sizes = counts[group[order]]
    return [order[sizes == size].reshape(-1, size) for size in np.unique(counts)]


def solve(vectors: np.ndarray, problem: Problem) -> Solution:
    """The ridge head whose left-out answers have the least log loss. The vectors' mean squared length should be 1."""
    if len(np.unique(problem.groups)) < 2:
        raise ValueError("all the images are copies of one, or in one group; add different images")
    ridge = Ridge(vectors, problem.groups, problem.weights, problem.scored)
    labels = TARGET * ridge.condense(problem.labels)
    middle = TARGET / problem.task.choices(len(problem.counts))
    prior = own_prior = np.zeros((), np.float32)
    if problem.prior is not None:
        prior, own_prior = ridge.condense(problem.prior), problem.prior[problem.scored]

    def trial(penalty: float, share: float, lifts: bool) -> tuple[OutOfFold, float, np.ndarray]:
        outputs = ridge.left_out(labels - share * prior, penalty) + share * own_prior - middle
        temperature, shifts = problem.calibrate(outputs, lifts)
        return problem.out_of_fold(outputs / temperature + shifts), temperature, shifts

    def solution(penalty: float, share: float) -> Solution:
        out_of_fold, temperature, shifts = trial(penalty, share, lifts=True)
        weight, bias = ridge.fit(labels - share * prior, penalty)
        linear = Linear(weight / temperature, (bias - middle) / temperature + shifts)
        return Solution(linear, share / temperature, temperature, out_of_fold, penalty)

    penalties = PENALTIES if problem.informative.any() else (problem.penalty or _UNINFORMED_PENALTY,)
    shares = (0.0,) if problem.prior is None else _PRIOR_SHARES
    choices = [(penalty, share) for penalty in penalties for share in shares]
    choices.sort(key=lambda choice: trial(choice[0], choice[1], lifts=False)[0].loss - _PRIOR_ROBUSTNESS * choice[1])
    # Left-out answers cannot show that a penalty is too high for a drowned class. Its own images can.
    fitting = (each for each in starmap(solution, choices) if _answers_drowned(each, vectors, problem))
    return next(fitting, None) or solution(*choices[0])


def solve_unscaled(vectors: np.ndarray, problem: Problem) -> Solution:
    """For vectors of any length."""
    gain = unit_gain(vectors)
    found = solve(vectors * gain, problem)
    return replace(found, linear=Linear(found.linear.weight * gain, found.linear.bias))


def _answers_drowned(solution: Solution, vectors: np.ndarray, problem: Problem) -> bool:
    own = np.flatnonzero(problem.labels @ problem.drowned.astype(np.float32) == 1)
    answered = problem.task.decide(solution.linear(vectors[own]))
    return bool(answered[(problem.labels[own].toarray() == 1) & problem.drowned].all())
