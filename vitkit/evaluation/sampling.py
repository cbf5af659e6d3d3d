"""Choose the images of a split that `evaluate` scores."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..data.preparation import prepare
from ..data.splits import LabelledData, Split
from ..data.unseen import Unseen, splits_to_compare, unseen
from ..inference.training_set import TrainingSet
from ..support.text import first_few

logger = logging.getLogger("vitkit")


@dataclass(frozen=True)
class Sample:
    images: Split  # readable, and grouped by occasion
    basis: dict[str, Any]  # how they were chosen
    skipped: dict[str, str]  # file -> why


def fair_sample(data: LabelledData, name: str, known: TrainingSet | None, skip_unreadable: bool) -> Sample:
    """Those that are new to the model; or all of them, if none is."""
    digests = known.digests if known is not None and known.knows_images else None
    prepared = prepare(replace(data, splits=splits_to_compare(data, name)), skip_unreadable, needed=[name])
    split, found = prepared.splits[name], unseen(prepared, name, digests)
    trained_on = None if digests is None else int(np.isin(np.asarray(split.digests), digests).sum())
    copies_scored = 0
    if not len(found.kept):
        found, copies_scored = Unseen(np.arange(len(split))), len(split)
        copies = "" if trained_on == len(split) else ", or on copies of them"
        logger.warning(
            f"the model was trained on {len(split)} of these {len(split)} images{copies}, "
            "so the score is too high; test it on others"
        )
    elif found.copies:
        logger.warning(f"{found.copies} of these {len(split)} images are training images or copies, and are not scored")
    occasions = prepared.occasions(name, only=found.kept)
    if lost := sorted(split.counts().keys() - occasions.images.counts().keys()):
        logger.warning(f"that leaves no image of {first_few(lost)}, so the score says nothing of that")
    basis = occasions.record() | found.record(len(data.unchecked.get(name, ())))
    basis |= {"trained_on": trained_on, "copies_scored": copies_scored}
    return Sample(occasions.images, basis, prepared.audit.unreadable)
