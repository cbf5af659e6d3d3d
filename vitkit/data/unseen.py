"""The images that can judge a model: no copy of one that it has learnt from, and not from the same occasion."""

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np

from .occasions import finest_first, names_of, repeats
from .preparation import Prepared
from .splits import LabelledData, Sign, Split

_FEWEST_IMAGES, _LEAST_SHARE = 10, 0.2
MOST_COMPARED = 50_000
logger = logging.getLogger("vitkit")


@dataclass(frozen=True)
class Unseen:
    kept: np.ndarray  # which of the split's images
    copies: int = 0  # left out
    same_occasion: int = 0  # left out
    shared: tuple[Sign, ...] = ()  # Some kept images share these with training ones, since too few do not.
    is_apart: bool = False  # Whoever made the split kept some sign's occasions whole.

    def record(self, unchecked: int) -> dict[str, Any]:
        left_out = {"copies": self.copies, "same_occasion": self.same_occasion, "unchecked": unchecked}
        return {"left_out": left_out, "shared_with_training": names_of(list(self.shared))}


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


def unseen(prepared: Prepared, name: str, digests: np.ndarray | None = None) -> Unseen:
    """`digests` are those of the model's training images, if it can tell."""
    split, learnt = prepared.splits[name], with_train_split(prepared, name, digests)
    are_learnt = {each: np.isin(np.asarray(images.digests), learnt) for each, images in prepared.splits.items()}
    kept = ~are_learnt[name]
    if name in prepared.copies:
        originals = [numbers[are_learnt[each]] for each, numbers in prepared.copies.items()]
        kept &= ~np.isin(prepared.copies[name], np.concatenate(originals))
    distinct, shared, is_apart = int(kept.sum()), [], False
    for sign in finest_first(split):
        numbers = split.signs[sign]
        known = [each.numbers(sign)[are_learnt[its_name]] for its_name, each in prepared.splits.items()]
        is_shared = kept & (numbers > 0) & np.isin(numbers, np.concatenate(known))
        if not is_shared.any():
            is_apart |= repeats(numbers)
        elif are_enough(split, kept & ~is_shared):
            kept &= ~is_shared
        else:
            shared.append(sign)
    return Unseen(np.flatnonzero(kept), len(split) - distinct, distinct - int(kept.sum()), tuple(shared), is_apart)


def with_train_split(prepared: Prepared, name: str, digests: np.ndarray | None) -> np.ndarray:
    """Where the model knows none of the data's train split, that is taken at its word: it may have been saved again."""
    known = np.empty(0, np.uint64) if digests is None else digests
    has_learnt_nothing = digests is not None and not len(digests)
    if name == "train" or "train" not in prepared.splits or has_learnt_nothing:
        return known
    train = np.asarray(prepared.splits["train"].digests)
    return known if np.isin(train, known).any() else np.concatenate([known, train])


def are_enough(split: Split, kept: np.ndarray) -> bool:
    """Whether these images, by a mask or their indices, can stand for the split."""
    rest = split.select(np.arange(len(split))[kept])
    fewest = max(min(_FEWEST_IMAGES, len(split) / 2), _LEAST_SHARE * len(split))
    return len(rest) >= fewest and rest.counts().keys() == split.counts().keys()
