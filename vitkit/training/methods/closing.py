"""Once the held-out images have given their score, a short closing phase learns from them too."""

import math
from dataclasses import dataclass
from functools import reduce
from operator import add

from ...data.splits import Split
from ..recipe import Recipe

_FEWEST_VIEWS, _MOST_VIEWS = 2, 6  # of each held-out image; 6 of them are about as many as the other images
_MOST_RATE = 0.5  # of the recipe's own


@dataclass(frozen=True)
class ClosingPhase:
    """One pass over the held-out images, each repeated, and as many others so that those are not forgotten."""

    images: Split
    unlabelled: Split | None
    recipe: Recipe

    @classmethod
    def after(
        cls, epochs: int, recipe: Recipe, train: Split, held_out: Split, unlabelled: Split | None
    ) -> "ClosingPhase":
        """`epochs` have been run with `recipe`, on `train` and `unlabelled`."""
        views = min(max(epochs, _FEWEST_VIEWS), _MOST_VIEWS)
        others = train.sample(views * len(held_out))
        images = reduce(add, [held_out] * views, others)
        if unlabelled is not None:
            unlabelled = unlabelled.sample(math.ceil(len(unlabelled) * len(others) / len(train)))
        # The shorter it is beside the run, the less time it has to recover from a high rate.
        rate = recipe.learning_rate * min(math.sqrt(len(images) / (epochs * len(train))), _MOST_RATE)
        updates = math.ceil(len(images) / recipe.batch_size)
        warmup = updates // 4 / updates  # Its first update has a rate of zero, which very few cannot spare.
        short = recipe.changed(epochs=1, learning_rate=rate, warmup=warmup, ema=0.0, patience=0, repeats=1)
        return cls(images, unlabelled, short)
