"""Which model is the better: by its left-out log loss, by what that cannot see, and by its speed.

Cross-validation sees only photos taken like the training photos. Where it makes few mistakes, its differences are small
beside the allowances here, which then decide. Where it makes many, it decides.
"""

from dataclasses import dataclass

from ...features.backbones import backbone_named
from ...heads.selection import OutOfFold
from ..settings import Settings

# In log loss an image. A second view and the class names each win points under a change of scene.
_VIEW_ROBUSTNESS, _NAMES_ROBUSTNESS = 0.01, 0.01
_PRICE_OF_SLOWNESS = 0.07  # A model that takes k times as long must have k to this power less log loss.


@dataclass(frozen=True)
class Handicap:
    factor: float
    allowance: float

    @classmethod
    def of(cls, settings: Settings, slowness: float) -> "Handicap":
        """`slowness` is its time to answer, over that of the search's first model."""
        factor = slowness**_PRICE_OF_SLOWNESS
        allowance = backbone_named(str(settings.model)).robustness + _VIEW_ROBUSTNESS * (len(settings.views) - 1)
        if settings.uses_names:
            allowance += _NAMES_ROBUSTNESS
        return cls(factor, allowance)

    def applied(self, candidate: OutOfFold) -> OutOfFold:
        return candidate.with_handicap(self.factor, self.allowance)
