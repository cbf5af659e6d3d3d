"""The default head: linear, on the pooled vector alone or on the blocks' summaries too, whichever does better."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from scipy.sparse import csr_array

from .features import Features, ScaledFeatures, Scaling
from .patch_scorer import PatchScorer
from .ridge import Linear, Problem, Solution, rows_to_score, solve, solve_unscaled, widened
from .selection import FEW_MISTAKES, OutOfFold
from .tasks import Classification

_PLAIN_HANDICAP = 1.2  # The summary head is better on nearly every set and draw, so it wins near ties.
# Left-out images understate the patch scorer: it is scored on folds, and gains most under a change of scene.
_SCORER_ALLOWANCE = 0.01  # in log loss an image
_SCORER_SHARE = 0.5  # of each block's scores, beside calibrated logits


@dataclass
class LinearHead:
    task: Classification
    balance: bool = False
    prior: Linear | None = None  # on the pooled vector: a head for the images to refine
    plain_width: int | None = None  # how much of the pooled vector the plain head reads

    # What `fit` learns
    plain: Linear = field(init=False)
    summary: tuple[Scaling, Linear] | None = field(init=False)  # It answers, if there is one.
    scorer: PatchScorer | None = field(init=False, default=None)  # The summary head then also reads its scores.
    temperature: float = field(init=False)
    scored: np.ndarray = field(init=False)  # the rows that `candidates` answer for
    candidates: list[OutOfFold] = field(init=False)  # the plain head, and any summary heads that were tried

    def fit(
        self,
        features: Features | ScaledFeatures,
        labels: csr_array,
        groups: np.ndarray,
        scored: np.ndarray | None = None,
        patches: tuple[np.ndarray, np.ndarray] | None = None,
    ) -> Self:
        """`patches` are those of the first rows, and each one's fold."""
        self.scored = rows_to_score(*labels.shape) if scored is None else scored
        prior = None if self.prior is None else self.prior(features.pooled)
        problem = Problem(self.task, labels, groups, self.scored, self.balance, prior)

        plain = solve_unscaled(features.pooled[:, : self.plain_width], problem)
        self.plain, self.summary, self.temperature = self._with_prior(plain), None, plain.temperature
        self.candidates = [plain.out_of_fold]
        if self.task.is_right(plain.out_of_fold.logits, problem.truth)[problem.informative].all():
            return self

        tried = [_solve_scaled(features.scaled(), problem)]
        if isinstance(features, Features) and tried[0][1].out_of_fold.loss > FEW_MISTAKES:
            tried.append(_solve_scaled(features.scaled(every_block=True), problem))
        self.candidates = [plain.out_of_fold.with_handicap(_PLAIN_HANDICAP), *(each.out_of_fold for _, each in tried)]
        scaling, best = min(tried, key=lambda each: each[1].out_of_fold.loss)
        best = replace(best, linear=self._with_prior(best, scaling))
        if patches is not None:
            scorer = PatchScorer.fit(patches[0], labels[: len(patches[0])].toarray(), patches[1])
            with_scores = _with_scores(best, scorer, problem)
            self.candidates = [
                *(each.with_handicap(1.0, -_SCORER_ALLOWANCE) for each in self.candidates),
                with_scores.out_of_fold,
            ]
            if self.out_of_fold is self.candidates[-1]:
                best, self.scorer = with_scores, scorer
        if self.out_of_fold is not self.candidates[0]:
            self.summary, self.temperature = (scaling, best.linear), best.temperature
        return self

    @property
    def out_of_fold(self) -> OutOfFold:
        return min(self.candidates, key=lambda candidate: candidate.loss)

    def decision_function(self, features: Features) -> np.ndarray:
        """Calibrated logits."""
        if self.summary is None:
            return self.plain(features.pooled[:, : self.plain_width])
        scaling, linear = self.summary
        scores = [self.scorer(features.patches)] if self.scorer else []
        return linear(np.hstack([scaling.transform(features), *scores]))

    def as_summary(self, features: Features) -> tuple[Scaling, Linear]:
        """The head that answers, as a summary head. A plain one gets the scaling of these features."""
        if self.summary:
            return self.summary
        scaling = Scaling.fit(features)
        return scaling, _on_scaled(self.plain, scaling)

    def _with_prior(self, solution: Solution, scaling: Scaling | None = None) -> Linear:
        if self.prior is None:
            return solution.linear
        weight, bias = self.prior if scaling is None else _on_scaled(self.prior, scaling)
        share = solution.prior_share
        return Linear(solution.linear.weight + share * weight, solution.linear.bias + share * bias)


def _on_scaled(plain: Linear, scaling: Scaling) -> Linear:
    """The pooled vector is the start of the scaled one."""
    width = plain.weight.shape[1]
    weight = np.pad(plain.weight / scaling.gain[:width], ((0, 0), (0, len(scaling.gain) - width)))
    return Linear(weight, plain(scaling.centre[:width]))


def _with_scores(solution: Solution, scorer: PatchScorer, problem: Problem) -> Solution:
    """Each class's scores are added to its logit, and the sum is calibrated."""
    blocks, classes = scorer.bias.shape
    adding = np.tile(_SCORER_SHARE * np.eye(classes, dtype=np.float32), blocks)
    outputs = solution.out_of_fold.logits + scorer.left_out[problem.scored] @ adding.T
    temperature, shifts = problem.calibrate(outputs)
    weight, bias = solution.linear
    linear = Linear(np.hstack([weight, adding]) / temperature, bias / temperature + shifts)
    out_of_fold = problem.out_of_fold(outputs / temperature + shifts)
    return replace(solution, linear=linear, temperature=solution.temperature * temperature, out_of_fold=out_of_fold)


def _solve_scaled(features: ScaledFeatures, problem: Problem) -> tuple[Scaling, Solution]:
    solution = solve(features.vectors, problem)
    scaling, linear = widened(features.scaling, solution.linear)
    return scaling, replace(solution, linear=linear)
