"""A linear head that predicts a number, on whichever scale gives the least left-out error, with its interval."""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from ..quantity import COVERAGE, ROOTS, Quantity
from .features import Features, ScaledFeatures, Scaling
from .ridge import PENALTIES, Linear, Ridge, widened
from .selection import OutOfFold

FEWEST_VALUES = round(COVERAGE / (1 - COVERAGE))  # The largest of n errors is passed once in n + 1.
_WIDEST_GRADES = 10


class _Trial(NamedTuple):
    out_of_fold: OutOfFold
    scaling: Scaling
    linear: Linear
    quantity: Quantity


@dataclass
class ValueHead:
    """It always reads the blocks' summaries: how much of something an image holds is what pooling loses."""

    unit: str = ""
    temperature = 1.0  # Values are not calibrated.
    scorer = None

    # What `fit` learns
    summary: tuple[Scaling, Linear] = field(init=False)
    quantity: Quantity = field(init=False)
    scored: np.ndarray = field(init=False)  # the rows that `candidates` answer for
    candidates: list[OutOfFold] = field(init=False)  # Their losses are errors, as shares of the median's.

    def fit(
        self, features: Features | ScaledFeatures, values: np.ndarray, groups: np.ndarray, scored: np.ndarray
    ) -> Self:
        """`values` is one column."""
        self.scored = scored
        trials = self._trials(features.scaled(), values, groups)
        if isinstance(features, Features):
            trials += self._trials(features.scaled(every_block=True), values, groups)
        self.candidates = [each.out_of_fold for each in trials]
        out_of_fold, scaling, linear, quantity = min(trials, key=lambda each: each.out_of_fold.loss)
        self.summary = widened(scaling, linear)
        self.quantity = replace(quantity, margin=margin_for(quantity, out_of_fold.logits, values[scored]))
        return self

    @property
    def out_of_fold(self) -> OutOfFold:
        return min(self.candidates, key=lambda candidate: candidate.loss)

    def decision_function(self, features: Features) -> np.ndarray:
        scaling, linear = self.summary
        return self.quantity.values(linear(scaling.transform(features)))

    def _trials(self, features: ScaledFeatures, values: np.ndarray, groups: np.ndarray) -> list[_Trial]:
        """One for each scale, at its best penalty."""
        ridge = Ridge(features.vectors, groups, np.ones(len(values), np.float32), self.scored)
        truth = values[self.scored, 0]
        median_error = abs(values - np.median(values)).mean()

        def trial(quantity: Quantity) -> _Trial:
            targets = ridge.condense(quantity.scaled(values))
            answers = {penalty: quantity.values(ridge.left_out(targets, penalty)) for penalty in PENALTIES}
            tried = {key: OutOfFold(each, abs(each[:, 0] - truth) / median_error) for key, each in answers.items()}
            penalty = min(tried, key=lambda each: tried[each].loss)
            return _Trial(tried[penalty], features.scaling, ridge.fit(targets, penalty), quantity)

        return list(map(trial, scales_for(values, self.unit)))


def scales_for(values: np.ndarray, unit: str) -> list[Quantity]:
    """No answer leaves the range of some grades, is negative where no value is, or passes 100% where none does."""
    least, most = float(values.min()), float(values.max())
    if (values == values.round()).all() and most - least <= _WIDEST_GRADES:
        return [Quantity(1, snaps, least, most, unit=unit) for snaps in (False, True)]
    if least < 0:
        return [Quantity(unit=unit)]
    return [Quantity(root, False, 0.0, 100.0 if unit == "%" and most <= 100 else None, unit=unit) for root in ROOTS]


def margin_for(quantity: Quantity, left_out: np.ndarray, values: np.ndarray) -> float:
    """By conformal prediction: a new image's error is as likely as any of these to be among the largest."""
    errors = np.sort(_scaled_errors(quantity, left_out, values))
    return float(errors[min(math.ceil(COVERAGE * (len(errors) + 1)), len(errors)) - 1])


def chance_of_slip(quantity: Quantity, left_out: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Per image, that its value is wrong: about one in twenty may be, and is then as far off as any two values are."""
    errors = _scaled_errors(quantity, left_out, values)
    any_two = np.ptp(np.quantile(quantity.scaled(values), [0.05, 0.95])) / 2 or errors.max()
    usual = min(max(np.quantile(errors, 0.8) / math.log(5), 1e-3 * any_two), any_two / 2)  # Both are Laplace's scales.
    log_odds = math.log(usual / any_two / 19) + errors * (1 / usual - 1 / any_two)
    return 1 / (1 + np.exp(-log_odds))


def _scaled_errors(quantity: Quantity, left_out: np.ndarray, values: np.ndarray) -> np.ndarray:
    return abs(quantity.scaled(left_out) - quantity.scaled(values)).ravel()
