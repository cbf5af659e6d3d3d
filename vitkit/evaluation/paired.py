"""Whether one model is right more often than another on the same images, by more than chance.

`changes` has 1 for an image that was mended, -1 for one that broke, and otherwise 0. The images of a group tend to
change together, so the unit of chance is the group.
"""

from dataclasses import dataclass

import numpy as np

_LEVEL, _Z = 0.05, 1.959964
_FINDINGS = {
    "better": "the new model is better, by more than chance",
    "worse": "the new model is worse, by more than chance",
    "unclear": "the difference may be chance",
}


@dataclass(frozen=True)
class PairedDifference:
    count: int
    difference: float  # the new accuracy less the old
    difference_interval: list[float]
    p_value: float
    verdict: str

    @property
    def finding(self) -> str:
        p_value = "p < 0.001" if self.p_value < 0.001 else f"p = {self.p_value:.3f}"
        return f"{_FINDINGS[self.verdict]} ({p_value})"

    @property
    def points(self) -> str:
        low, high = self.difference_interval
        return f"{100 * self.difference:+.1f} points (95% interval {100 * low:+.1f} to {100 * high:+.1f})"


def paired_difference(changes: np.ndarray, groups: np.ndarray | None) -> PairedDifference:
    group = np.arange(len(changes)) if groups is None else np.unique(groups, return_inverse=True)[1]
    gains, sizes = np.bincount(group, changes).astype(int), np.bincount(group)
    difference, p_value = float(changes.mean()), sign_flip_p_value(gains)
    low, high = _interval(gains, sizes)
    # The interval is approximate. Where it and the exact test disagree about zero, it ends there.
    if p_value >= _LEVEL:
        verdict, low, high = "unclear", min(low, 0.0), max(high, 0.0)
    elif difference > 0:
        verdict, low = "better", max(low, 0.0)
    else:
        verdict, high = "worse", min(high, 0.0)
    return PairedDifference(len(changes), difference, [low, high], p_value, verdict)


def sign_flip_p_value(gains: np.ndarray) -> float:
    """The chance of a total this far from 0, if each group's gain might as well have been a loss.

    With one image a group, this is McNemar's exact test.
    """
    from scipy.stats import binom  # Slow to import, and only a comparison needs it.

    steps, lesser = np.abs(gains), min(gains[gains > 0].sum(), -gains[gains < 0].sum())
    chances = binom.pmf(np.arange(lesser + 1), (steps == 1).sum(), 0.5)  # of each sum of losses, up to `lesser`
    for step in steps[steps > 1].tolist():
        chances = (chances + np.pad(chances, (step, 0))[: len(chances)]) / 2
    return min(1.0, 2 * float(chances.sum()))


def _interval(gains: np.ndarray, sizes: np.ndarray) -> tuple[float, float]:
    """Agresti and Min's, over groups. It adds half a group of each outcome, so it stays open if nothing changed."""
    typical = (sizes**2).sum() / sizes.sum()
    count = sizes.sum() + 2 * typical
    centre = gains.sum() / count
    half = _Z * (((gains - sizes * centre) ** 2).sum() + typical**2 * (1 + 2 * centre**2)) ** 0.5 / count
    return max(-1.0, float(centre - half)), min(1.0, float(centre + half))
