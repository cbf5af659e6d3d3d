"""The pretrained models that vitkit chooses among. To add one, add a row."""

from dataclasses import dataclass
from enum import Enum, auto


class Role(Enum):
    """When `--time-limit` tries a backbone. Those of one role are tried in the table's order."""

    DEFAULT = auto()  # first; and with no limit, it is the only one
    SMALL = auto()  # where the default makes mistakes; it is also a teacher's student
    LARGE = auto()  # where another of its family leads; only the first that fits


@dataclass(frozen=True)
class Backbone:
    id: str  # on the Hub
    role: Role | None = None
    family: str | None = None
    # What it gains on the default under a change of scene, which cross-validation cannot see; in log loss an image.
    robustness: float = 0.0
    least_minutes: float = 0  # of the time limit
    least_gib: float = 0  # of free memory


BACKBONES = [
    Backbone("google/siglip2-base-patch16-224", Role.DEFAULT, "SigLIP 2"),
    Backbone("facebook/dinov2-small", Role.SMALL, "DINOv2", robustness=-0.08),
    Backbone("google/siglip2-large-patch16-256", Role.LARGE, "SigLIP 2", robustness=0.04, least_minutes=3, least_gib=8),
    Backbone("google/siglip2-base-patch16-384", Role.LARGE, "SigLIP 2", robustness=0.03, least_minutes=2),
    Backbone("facebook/dinov2-base", Role.LARGE, "DINOv2", robustness=-0.08),
]
SMALL_ADVANTAGE = "88 MB in place of 372, and about three times as fast"  # the first small one, beside the default


def default_backbone() -> str:
    return backbones_for(Role.DEFAULT)[0].id


def small_backbone() -> str:
    return backbones_for(Role.SMALL)[0].id


def backbones_for(role: Role) -> list[Backbone]:
    return [row for row in BACKBONES if row.role is role]


def backbone_named(model: str) -> Backbone:
    """Its row, or for any other model a row with no role."""
    return next((row for row in BACKBONES if row.id == model), Backbone(model))
