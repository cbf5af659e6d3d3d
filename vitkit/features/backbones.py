"""The pretrained models that vitkit chooses among. To add one, add a row."""

from dataclasses import dataclass
from enum import Enum, auto


class Role(Enum):
    """When `--time-limit` tries a backbone. Those of one role are tried in the table's order."""

    DEFAULT = auto()  # first; and with no limit, it is the only one
    STRONG = auto()  # next, with fewer pixels if need be; or alone, if there is time for only one
    LARGE = auto()  # where another of its family leads
    LAST_RESORT = auto()  # where tuning has lost, or there was no time for it


@dataclass(frozen=True)
class Backbone:
    id: str  # on the Hub
    role: Role | None = None
    family: str | None = None
    # A near tie is noise, so its log loss is multiplied by this. One that is usually worse must then win clearly.
    handicap: float = 1.1
    has_text_tower: bool = False
    least_minutes: float = 0  # of the time limit
    least_gib: float = 0  # of free memory


# The handicaps come from draws of the benchmark's train/ folders.
BACKBONES = [
    # It takes a third of the arithmetic of a base-sized model.
    Backbone("facebook/dinov2-small", Role.DEFAULT, "DINOv2"),
    Backbone("google/siglip2-base-patch16-224", Role.STRONG, "SigLIP 2", handicap=1.0, has_text_tower=True),
    # It is a download of 3.5 GB, and slow to predict with.
    Backbone(
        "google/siglip2-large-patch16-256",
        Role.LARGE,
        "SigLIP 2",
        handicap=0.9,
        has_text_tower=True,
        least_minutes=5,
        least_gib=8,
    ),
    Backbone("facebook/dinov2-base", Role.LAST_RESORT, "DINOv2"),
]


def default_backbone(with_text_tower: bool = False) -> str:
    if with_text_tower:
        return next(row.id for row in BACKBONES if row.has_text_tower)
    return backbones_for(Role.DEFAULT)[0].id


def backbones_for(role: Role) -> list[Backbone]:
    return [row for row in BACKBONES if row.role is role]


def backbone_named(model: str) -> Backbone:
    """Its row, or for any other model a row with no role."""
    return next((row for row in BACKBONES if row.id == model), Backbone(model))
