"""How much work a method puts in. No flag sets it: a time limit's search does, and run.json records it."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Effort:
    views: list[str] = field(default_factory=lambda: ["whole"])  # of each training image
    names: bool = False  # whether the names of the classes are the head's prior
    most_images: int | None = None
    folds: int | None = None  # on which tuning is scored

    def __post_init__(self) -> None:
        from ..features.encoder import VIEWS  # It needs torch.

        if self.views[:1] != ["whole"] or not set(self.views) <= set(VIEWS):
            raise ValueError(f"views is {self.views!r}; it must start with 'whole', and choose among {VIEWS}")
