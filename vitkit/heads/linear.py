"""The default head: linear, on the pooled vector alone or on the blocks' summaries too, whichever does better."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from scipy.sparse import csr_array

from .features import Features, ScaledFeatures, Scaling
from .ridge import Linear, Problem, Solution, rows_to_score, solve, solve_unscaled, unprojected
from .selection import FEW_MISTAKES, OutOfFold
from .tasks import Classification

_PLAIN_HANDICAP = 1.2  # The summary head is better on nearly every set and draw, so it wins near ties.


@dataclass
class LinearHead:
    task: Classification
    balance: bool = False
    prior: Linear | None = None  # on the pooled vector: a head for the images to refine
    penalty: float | None = None  # Given one, nothing is chosen or calibrated, and the summaries are always read.
    plain_width: int | None = None  # how much of the pooled vector the plain head reads

    # What `fit` learns
    plain: Linear = field(init=False)
    summary: tuple[Scaling, Linear] | None = field(init=False)  # It answers, if there is one.
    temperature: float = field(init=False)
    scored: np.ndarray = field(init=False)  # the rows that `candidates` answer for
    candidates: list[OutOfFold] = field(init=False)  # the plain head, and any summary heads that were tried

    def fit(
        self,
        features: Features | ScaledFeatures,
        labels: csr_array,
        groups: np.ndarray,
        scored: np.ndarray | None = None,
    ) -> Self:
        self.scored = rows_to_score(*labels.shape) if scored is None else scored
        prior = None if self.prior is None else self.prior(features.pooled)
        problem = Problem(self.task, labels, groups, self.scored, self.balance, prior, self.penalty)

        plain = solve_unscaled(features.pooled[:, : self.plain_width], problem)
        self.plain, self.summary, self.temperature = self._with_prior(plain), None, plain.temperature
        self.candidates = [plain.out_of_fold]
        if (
            self.penalty is None
            and self.task.is_right(plain.out_of_fold.logits, problem.truth)[problem.informative].all()
        ):
            return self

        tried = [_solve_scaled(features.scaled(), problem)]
        if isinstance(features, Features) and tried[0][1].out_of_fold.loss > FEW_MISTAKES:
            tried.append(_solve_scaled(features.scaled(every_block=True), problem))
        self.candidates = [plain.out_of_fold.with_handicap(_PLAIN_HANDICAP), *(each.out_of_fold for _, each in tried)]
        if self.penalty is not None or self.out_of_fold is not self.candidates[0]:
            scaling, best = min(tried, key=lambda each: each[1].out_of_fold.loss)
            self.summary, self.temperature = (scaling, self._with_prior(best, scaling)), best.temperature
        return self

    @property
    def out_of_fold(self) -> OutOfFold:
        return min(self.candidates, key=lambda candidate: candidate.loss)

    def decision_function(self, features: Features) -> np.ndarray:
        """Calibrated logits."""
        if self.summary is None:
            return self.plain(features.pooled[:, : self.plain_width])
        scaling, linear = self.summary
        return linear(scaling.transform(features))

    def _with_prior(self, solution: Solution, scaling: Scaling | None = None) -> Linear:
        if self.prior is None:
            return solution.linear
        weight, bias = self.prior
        if scaling is not None:  # The pooled vector is the start of the scaled one.
            width = weight.shape[1]
            weight = np.pad(weight / scaling.gain[:width], ((0, 0), (0, len(scaling.gain) - width)))
            bias = self.prior(scaling.centre[:width])
        share = solution.prior_share
        return Linear(solution.linear.weight + share * weight, solution.linear.bias + share * bias)


def _solve_scaled(features: ScaledFeatures, problem: Problem) -> tuple[Scaling, Solution]:
    solution = solve(features.vectors, problem)
    scaling, linear = unprojected(features.scaling, solution.linear)
    return scaling, replace(solution, linear=linear)
