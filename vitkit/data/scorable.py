"""The one rule for which images may be scored: none is a copy of one that the model has learnt, or in its group.

What to do when too few are left is up to each command.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..results.scores import Basis
from .grouping import Grouping, finest_first, repeats
from .preparation import Prepared
from .splits import GroupKey, LabelledData, Split

_FEWEST_IMAGES, _LEAST_SHARE = 10, 0.2
MOST_COMPARED = 50_000
logger = logging.getLogger("vitkit")


@dataclass(frozen=True)
class Scorable:
    """The images of a split that are new to a model, and how many others were left out for each reason."""

    prepared: Prepared
    name: str  # the split's
    kept: np.ndarray  # indices in it
    unchecked: int
    copies: int = 0
    same_group: int = 0
    shared: tuple[GroupKey, ...] = ()  # Some kept images share these with training ones, since too few do not.
    is_apart: bool = False  # Whoever made the split kept some key's groups whole.

    @classmethod
    def all_of(cls, prepared: Prepared, name: str) -> "Scorable":
        """As for cross-validation, where each image is scored by a fit without its group."""
        return cls(prepared, name, np.arange(len(prepared.splits[name])), prepared.unchecked.get(name, 0))

    def __len__(self) -> int:
        return len(self.kept)

    @cached_property
    def grouping(self) -> Grouping:
        return self.prepared.grouping(self.name, only=self.kept)

    @property
    def images(self) -> Split:
        return self.grouping.images

    @property
    def are_enough(self) -> bool:
        return _stand_for(self.prepared.splits[self.name], self.kept)

    @property
    def left_out(self) -> dict[str, int]:
        return {"copies": self.copies, "same_occasion": self.same_group, "unchecked": self.unchecked}

    def basis(self) -> Basis:
        return Basis(
            grouped_by=_names_of(self.grouping.keys),
            one_occasion=self.grouping.only_one,
            left_out=self.left_out,
            shared_with_training=_names_of(self.shared),
        )


def scorable(prepared: Prepared, name: str, learnt: Sequence[np.ndarray | None] = (None,)) -> Scorable:
    """`learnt` has for each model the digests of its training images, or None if it cannot tell."""
    split = prepared.splits[name]
    digests = np.concatenate([_with_train_split(prepared, name, each) for each in learnt])
    are_learnt = {each: np.isin(np.asarray(images.digests), digests) for each, images in prepared.splits.items()}
    kept = ~are_learnt[name]
    if name in prepared.copies:
        originals = [numbers[are_learnt[each]] for each, numbers in prepared.copies.items()]
        kept &= ~np.isin(prepared.copies[name], np.concatenate(originals))
    distinct, shared, is_apart = int(kept.sum()), [], False
    for key in finest_first(split):
        numbers = split.group_keys[key]
        known = [each.numbers(key)[are_learnt[its_name]] for its_name, each in prepared.splits.items()]
        is_shared = kept & (numbers > 0) & np.isin(numbers, np.concatenate(known))
        if not is_shared.any():
            is_apart |= repeats(numbers)
        elif _stand_for(split, np.flatnonzero(kept & ~is_shared)):
            kept &= ~is_shared
        else:
            shared.append(key)
    left_out = prepared.unchecked.get(name, 0), len(split) - distinct, distinct - int(kept.sum())
    return Scorable(prepared, name, np.flatnonzero(kept), *left_out, tuple(shared), is_apart)


def splits_to_compare(data: LabelledData, name: str) -> dict[str, Split]:
    """The named split, after any train split that is worth reading only to find its copies."""
    train = data.splits.get("train")
    if train is None or name == "train":
        return {name: data.splits[name]}
    if train.streams or len(train) > MOST_COMPARED:
        why = "streamed" if train.streams else f"past {MOST_COMPARED:,} images"
        logger.warning(f"the train split is {why}, so the {name} images are not compared with it")
        return {name: data.splits[name]}
    return {"train": train, name: data.splits[name]}


def _with_train_split(prepared: Prepared, name: str, digests: np.ndarray | None) -> np.ndarray:
    """Where the model knows none of the data's train split, that is taken at its word: it may have been saved again."""
    known = np.empty(0, np.uint64) if digests is None else digests
    has_learnt_nothing = digests is not None and not len(digests)
    if name == "train" or "train" not in prepared.splits or has_learnt_nothing:
        return known
    train = np.asarray(prepared.splits["train"].digests)
    return known if np.isin(train, known).any() else np.concatenate([known, train])


def _stand_for(split: Split, kept: np.ndarray) -> bool:
    fewest = max(min(_FEWEST_IMAGES, len(split) / 2), _LEAST_SHARE * len(split))
    return len(kept) >= fewest and split.select(kept).counts().keys() == split.counts().keys()


def _names_of(keys: Sequence[GroupKey]) -> list[str]:
    return list(dict.fromkeys(key.name for key in keys))
