"""What a run is asked to do, and how."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ..data.options import ReadOptions
from ..features.reader import VIEWS
from ..image_reading import require_bit_depth
from ..support.text import first_few
from .recipe import Recipe, get_recipe


@dataclass(frozen=True)
class Settings:
    """Everything that decides a run's weights. None leaves the choice to `plan`.

    A run.json that lacks a field was made before it existed, and gets its default; see `records.migrated`.
    """

    data: str | None
    reading: ReadOptions = field(default_factory=ReadOptions)
    skip_unreadable: bool = False
    unlabelled: str | None = None
    model: str | None = None
    teacher: str | None = None
    method: str = "auto"
    image_size: int | list[int] | None = None
    channels: int | None = None
    bit_depth: int | None = None  # of 16-bit files; None finds it from the images
    seed: int = 0
    recipe: Recipe | None = None
    centre_crop: bool | None = None  # the backbone's own framing, in place of the whole image
    classes: list[str] | None = None  # names for a text tower to read
    groups_near_duplicates: bool = True  # The first releases kept only identical files together.
    target_accuracy: float = 0.95  # of the answers that `predict --abstain` calls sure
    # What only a search sets
    views: list[str] = field(default_factory=lambda: ["whole"])
    most_images: int | None = None
    folds: int | None = None

    def __post_init__(self) -> None:
        if type(self.seed) is not int or not 0 <= self.seed < 2**32:
            raise ValueError(f"the seed is {self.seed!r}; it must be a whole number from 0 up")
        if self.channels not in (None, 1, 3):
            raise ValueError(f"channels is {self.channels!r}; it must be 1 or 3")
        if self.bit_depth is not None:
            require_bit_depth(self.bit_depth)
        if self.views[:1] != ["whole"] or not set(self.views) <= set(VIEWS):
            raise ValueError(f"views is {self.views!r}; it must start with 'whole', and choose among {VIEWS}")
        if not 0 < self.target_accuracy < 1:
            raise ValueError(f"--target-accuracy is {self.target_accuracy}; give a share below 1, such as 0.99")
        if self.classes is not None:
            _check_names(self.classes)

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "Settings":
        nested: dict[str, Any] = {
            "reading": ReadOptions(**saved.get("reading", {})),
            "recipe": get_recipe(saved["recipe"]),
        }
        return cls(**saved | nested)


@dataclass(frozen=True)
class Options:
    """How a run is carried out. Given the settings, none of this changes its weights beyond rounding."""

    resume: bool = False
    overwrite: bool = False
    push_to_hub: str | None = None
    private: bool | None = None  # None is public, unless the base model is private or gated.
    device: str | None = None
    device_batch_size: int | None = None
    cache_gib: float = 1.0
    report_to: Sequence[str] = ()
    compile: bool | None = None
    allow_pickle: bool = False
    time_limit: float | None = None  # minutes; the settings that it finds are what is recorded
    started: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        if self.device_batch_size is not None and self.device_batch_size < 1:
            raise ValueError(f"device_batch_size is {self.device_batch_size}; it must be at least 1")
        if not 0 <= self.cache_gib < float("inf"):
            raise ValueError(f"cache_gib is {self.cache_gib}; it must be a number from 0 up")
        if self.time_limit is not None and not 0 < self.time_limit < float("inf"):
            raise ValueError(f"--time-limit is {self.time_limit}; give a number of minutes above 0")


def _check_names(classes: list[str]) -> None:
    if len(classes) < 2 or not all(classes):
        raise ValueError('--classes needs two or more names, and none blank, such as "cat,dog"')
    counts = Counter(name.casefold() for name in classes)
    repeated = [name for name, count in counts.items() if count > 1]
    if repeated:
        raise ValueError(f"--classes names {first_few(repeated)} more than once; give each name once")
