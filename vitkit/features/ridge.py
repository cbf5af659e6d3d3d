"""Ridge regression on fixed features, scored by leaving each image out."""

from dataclasses import dataclass
from functools import cached_property
from itertools import starmap
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array, eye_array
from torch import Tensor

from ..architecture import Task
from ..data.splits import dense
from .calibration import calibrate, fit_temperature, headroom, log_losses

PENALTIES = 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0  # for features whose mean squared length is 1
_PRIOR_SHARES = 0.25, 0.5, 1.0
_PRIOR_STURDINESS = 0.02  # in log loss an image. Names hold under a change of scene, which left-out images cannot show.
_TARGET = 10.0  # A label's target, so that the outputs are about the size of logits.
_UNINFORMED_PENALTY = 0.1
_MOST_IMBALANCE = 10  # A class that is rarer than this, beside the largest, is weighted up to it.
_FEWEST_SCORED, _MOST_SCORED_LOGITS = 1000, 1_000_000


@dataclass(frozen=True)
class Problem:
    """What to fit. Its first rows are the labelled images themselves; views of them and other images may follow."""

    rows: csr_array  # (rows, classes): one-hot, multi-hot, or a teacher's probabilities
    groups: np.ndarray  # (rows,): rows of one group, such as copies or views of an image, are left out together
    scored: np.ndarray  # the labelled images to answer for, ascending
    task: Task
    balance: bool = False
    prior: Tensor | None = None  # (rows, classes): logits to start from
    penalty: float | None = None  # Given one, nothing is chosen or calibrated.
    trust: Tensor | None = None  # (rows,): how much each one counts

    @classmethod
    def of(cls, targets: Any, classes: int, task: Task) -> "Problem":
        """From what `Split.targets` gives, with each image a group of its own."""
        rows = csr_array(targets) if targets.ndim == 2 else eye_array(classes, format="csr")[targets]
        count = rows.shape[0]
        # Every image is fitted. With many classes, a sample is enough to choose, calibrate and score by.
        scored = np.random.default_rng(0).permutation(count)[: max(_FEWEST_SCORED, _MOST_SCORED_LOGITS // classes)]
        return cls(rows.astype(np.float32), np.arange(count), np.sort(scored), task)

    @cached_property
    def truth(self) -> Tensor:
        """The rows of the scored images."""
        return torch.from_numpy(self.rows[self.scored].toarray())

    @property
    def informative(self) -> Tensor:
        """The images whose left-out answer says something: without a prior, the only one of a class cannot be right."""
        if self.penalty is not None:
            return torch.zeros(len(self.scored), dtype=torch.bool)
        if self.task is Task.MULTI_LABEL or self.prior is not None:
            return torch.ones(len(self.scored), dtype=torch.bool)
        return ~self.lone[self.rows.argmax(1)[self.scored]]

    @cached_property
    def lone(self) -> Tensor:
        """The classes whose images are all of one group. Leaving that out says nothing of how to answer them."""
        if self.task is Task.MULTI_LABEL:
            images, ids = (self.rows > 0.5).nonzero()
        else:
            images, ids = np.arange(len(self.groups)), self.rows.argmax(1)
        group = np.unique(self.groups, return_inverse=True)[1]
        pairs = np.unique(np.stack([ids, group[images]]), axis=1)
        return torch.from_numpy(np.bincount(pairs[0], minlength=self.rows.shape[1]) == 1) & (self.prior is None)

    @cached_property
    def counts(self) -> Tensor:
        """The rows of each class."""
        return torch.from_numpy(self.rows.sum(0))

    @cached_property
    def class_weights(self) -> Tensor:
        """Per row, for the rarity of its class."""
        if self.task is Task.MULTI_LABEL:
            return torch.ones(len(self.groups))
        least = self.counts.max() / (1 if self.balance else _MOST_IMBALANCE)
        return torch.from_numpy(self.rows @ (least / self.counts.clamp(min=1)).clamp(min=1).numpy())

    @cached_property
    def weights(self) -> Tensor:
        """Per row, with a mean of 1."""
        weights = self.class_weights if self.trust is None else self.class_weights * self.trust
        return weights / weights.mean()

    @cached_property
    def usual_counts(self) -> Tensor:
        """Calibration never sees a `lone` class to be right, and would suppress it. So it counts as the next rarest."""
        return self.counts if self.lone.all() else torch.where(self.lone, self.counts[~self.lone].min(), self.counts)

    @property
    def drowned(self) -> Tensor:
        """The `lone` classes that are rarer than any other, whose outputs are too small ever to win."""
        return self.counts < self.usual_counts

    def calibrate(self, outputs: Tensor, lifts: bool = True) -> tuple[float, Tensor]:
        """The temperature, and each class's shift, for the left-out outputs of the scored images.

        With `lifts`, the `drowned` classes rise as far as costs none of those its right answer.
        """
        told, weights = self.informative, self.class_weights[self.scored]
        outputs, truth = outputs[told], self.truth[told]
        temperature, shifts = calibrate(outputs, truth, self.task, self.usual_counts, weights[told])
        if lifts and len(outputs) and self.drowned.any():
            shifts += self.drowned * headroom(outputs / temperature + shifts, truth, self.drowned, self.task)
            sharper = fit_temperature(outputs / temperature + shifts, truth, self.task)
            temperature, shifts = temperature * sharper, shifts / sharper
        if self.balance and self.task is Task.MULTI_LABEL:  # An image has no one weight, so take out each label's odds.
            shifts -= (self.counts / len(self.groups)).float().clamp(1e-3, 1 - 1e-3).logit()
        return temperature, shifts

    def losses(self, logits: Tensor) -> Tensor:
        """Of the scored images, weighted; 0 where they say nothing."""
        return log_losses(logits, self.truth, self.task) * self.informative * self.weights[self.scored]


@dataclass(frozen=True)
class Solution:
    """Calibrated logits are `features @ weight.T + bias + prior_share * prior`."""

    weight: Tensor
    bias: Tensor
    prior_share: float
    temperature: float
    logits: Tensor  # (scored, classes): of a head that never saw that image's group
    losses: Tensor  # (scored,): their log loss; 0 where they say nothing


class Ridge:
    """One eigendecomposition gives the fit, and the left-out answers for the `scored` rows, at any penalty."""

    def __init__(self, features: Tensor, groups: np.ndarray, weights: Tensor, scored: np.ndarray) -> None:
        self.centre = weights @ features / weights.sum()
        self.root = weights.sqrt()[:, None].double()
        self.x = (features - self.centre).mul_(self.root.float())
        is_wide = len(self.x) <= self.x.shape[1]
        values, vectors = torch.linalg.eigh((self.x @ self.x.T if is_wide else self.x.T @ self.x).double())
        kept = values > 1e-6 * values.max()
        self.values, vectors = values[kept], vectors[:, kept]
        directions = vectors if is_wide else (self.x @ (vectors / self.values.sqrt()).float()).double()
        self.basis = torch.cat([self.root / self.root.norm(), directions], dim=1)  # The first is the bias.
        self.needed = np.flatnonzero(np.isin(groups, groups[scored]))  # the scored rows, and the rest of their groups
        self.members, self.places = _by_size(groups[self.needed]), np.searchsorted(self.needed, scored)

    def condense(self, targets: csr_array | np.ndarray) -> Tensor:
        """All that matters of the targets: their part in each direction, then their needed rows. It is linear."""
        parts = (targets.T @ (self.basis * self.root).numpy()).T
        return torch.from_numpy(np.concatenate([parts, dense(targets[self.needed])]))

    def _shares(self, penalty: float) -> Tensor:
        """How much of each direction the fit keeps. The bias has no penalty."""
        return torch.cat([self.values.new_ones(1), self.values / (self.values + penalty)])

    def left_out(self, condensed: Tensor, penalty: float) -> Tensor:
        """Each scored row's output from the fit without its group."""
        shares, basis, root = self._shares(penalty), self.basis[self.needed], self.root[self.needed]
        parts, targets = condensed.tensor_split([len(shares)])
        errors = targets * root - basis @ (shares[:, None] * parts)
        for members in self.members:
            own = basis[members]  # (groups, size, directions)
            if members.shape[1] <= len(shares):
                kept = torch.eye(members.shape[1]) - (own * shares) @ own.mT
                errors[members] = torch.linalg.solve(kept, errors[members])
            else:  # The same by Woodbury's identity, which is the smaller system for a large group.
                kept = torch.diag(1 / shares) - own.mT @ own
                errors[members] += own @ torch.linalg.solve(kept, own.mT @ errors[members])
        return (targets - errors / root)[self.places].float()

    def fit(self, condensed: Tensor, penalty: float) -> tuple[Tensor, Tensor]:
        """The (outputs, features) weight and the bias."""
        parts = condensed[: self.basis.shape[1]]
        shrunk = (parts[1:] / (self.values + penalty)[:, None]).float()
        weight = torch.linalg.multi_dot([shrunk.T, self.basis[:, 1:].float().T, self.x])
        return weight, (parts[0] / self.root.norm()).float() - weight @ self.centre


def _by_size(groups: np.ndarray) -> list[Tensor]:
    """For each size of group, (groups, size) row numbers."""
    _, group, counts = np.unique(groups, return_inverse=True, return_counts=True)
    order = np.argsort(group, kind="stable")
    sizes = counts[group[order]]
    return [torch.from_numpy(order[sizes == size].reshape(-1, size)) for size in np.unique(counts)]


def solve(features: Tensor, problem: Problem) -> Solution:
    """The ridge head whose left-out answers have the least log loss. The features' mean squared length should be 1."""
    if len(np.unique(problem.groups)) < 2:
        raise ValueError("all the images are copies of one, or in one group; add different images")
    ridge = Ridge(features, problem.groups, problem.weights, problem.scored)
    labels = _TARGET * ridge.condense(problem.rows)
    middle = _TARGET * (0.5 if problem.task is Task.MULTI_LABEL else 1 / len(problem.counts))
    prior, own_prior = torch.zeros(()), torch.zeros(())
    if problem.prior is not None:
        prior, own_prior = ridge.condense(problem.prior.numpy()), problem.prior[problem.scored]

    def trial(penalty: float, share: float, lifts: bool) -> tuple[Tensor, Tensor, float, Tensor]:
        outputs = ridge.left_out(labels - share * prior, penalty) + share * own_prior - middle
        temperature, shifts = problem.calibrate(outputs, lifts)
        logits = outputs / temperature + shifts
        return logits, problem.losses(logits), temperature, shifts

    def solution(penalty: float, share: float) -> Solution:
        logits, losses, temperature, shifts = trial(penalty, share, lifts=True)
        weight, bias = ridge.fit(labels - share * prior, penalty)
        bias = (bias - middle) / temperature + shifts
        return Solution(weight / temperature, bias, share / temperature, temperature, logits, losses)

    penalties = PENALTIES if problem.informative.any() else (problem.penalty or _UNINFORMED_PENALTY,)
    shares = (0.0,) if problem.prior is None else _PRIOR_SHARES
    choices = [(penalty, share) for penalty in penalties for share in shares]
    choices.sort(key=lambda choice: float(trial(*choice, lifts=False)[1].mean()) - _PRIOR_STURDINESS * choice[1])
    # Left-out answers cannot show that a penalty is too high for a drowned class. Its own images can.
    fitting = (each for each in starmap(solution, choices) if _answers_drowned(each, features, problem))
    return next(fitting, None) or solution(*choices[0])


def _answers_drowned(solution: Solution, features: Tensor, problem: Problem) -> bool:
    own = np.flatnonzero(problem.rows @ problem.drowned.float().numpy() == 1)
    logits, truth = features[own] @ solution.weight.T + solution.bias, torch.from_numpy(problem.rows[own].toarray())
    if problem.task is Task.MULTI_LABEL:
        return bool((logits > 0)[(truth == 1) & problem.drowned].all())
    return torch.equal(logits.argmax(1), truth.argmax(1))


def unit_gain(features: Tensor) -> Tensor:
    """(images, ..., width) to (..., 1): the factor that gives each centred vector a mean squared length of 1."""
    return features.var(0, correction=0).sum(-1, keepdim=True).clamp(min=1e-8).rsqrt()
