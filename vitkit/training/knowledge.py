"""The images that a teacher is tried on, and what it may know of them. This file needs no torch."""

from enum import Enum, auto
from typing import Any, NamedTuple

from ..data.splits import Split


class Labelled(NamedTuple):
    split: Split
    targets: Any  # as `Split.targets` gives them


class Knowledge(Enum):
    """What a teacher may know of some images' labels."""

    NONE = auto()
    IN_HEAD = auto()  # Its backbone never saw them, so another head would not know them.
    LASTING = auto()  # It was tuned on them, or cannot tell.
