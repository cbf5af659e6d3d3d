"""Of `optimize`. optimized.json has the same, without any path."""

from dataclasses import dataclass, field

from .base import Result
from .scores import Interval
from .serialising import INLINE


@dataclass(frozen=True)
class Loss:
    """In points of accuracy, or without labels in percent of the answers."""

    count: int  # of images
    changed: float
    drop: float
    interval: Interval
    most_drop: float  # what the budget is held against
    accuracy: float | None = None


@dataclass(frozen=True)
class Timing:
    images_per_second: float
    speed_range: tuple[float, float]
    speedup: float  # over the exact model
    faster: bool  # in all rounds but one, and by more than noise


@dataclass(frozen=True)
class ShapeVerdict:
    name: str
    saving: float  # the share of the multiply-adds
    drop_elsewhere: float
    fits: bool
    loss: Loss = field(metadata=INLINE)


@dataclass(frozen=True)
class Verdict:
    name: str
    precision: str
    overall: Loss | None  # None if it was too slow to be worth judging
    fits: bool
    timing: Timing = field(metadata=INLINE)


@dataclass(repr=False, eq=False)
class Optimization(Result):
    chosen: str
    improved: bool
    precision: str
    token_merging: int
    student: bool
    blocks: int
    image_size: list[int]
    speedup: float
    drop: float  # in points of accuracy
    interval: Interval
    judged_on: str
    most_drop: float | None  # to expect on new images
    max_drop: float
    too_few_images: bool  # Some candidate seems to lose little, and only the uncertainty rules it out.
    out_of_time: bool
    labelled: bool
    device: str
    images: int
    skipped_images: int
    candidates: list[Verdict]
    shapes: list[ShapeVerdict]
    skipped: list[str] | None = None

    def _shown(self) -> dict[str, object]:
        shown = "chosen", "improved", "speedup", "drop", "most drop", "judged on", "candidates", "output"
        return {name: value for name, value in super()._shown().items() if name in shown}
