"""Choose the images of a split that `evaluate` scores."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..data.preparation import prepare
from ..data.scorable import Scorable, scorable, splits_to_compare
from ..data.splits import LabelledData, Split
from ..inference.classifier import Classifier
from ..inference.learnt import learnt_digests
from ..results.scores import Basis
from ..support.text import first_few

logger = logging.getLogger("vitkit")


@dataclass(frozen=True)
class Sample:
    images: Split  # readable, and grouped
    basis: Basis
    skipped: dict[str, str]  # file -> why
    trained_on: int | None = None  # how many of them are the very files that a model learnt, if it can tell
    train: Split | None = None  # the readable images of the data's train split, if those were compared with
    learnt: np.ndarray | None = None  # the digests of the first model's training images, and of copies of them


def fair_sample(data: LabelledData, name: str, models: Sequence[Classifier], skip_unreadable: bool) -> Sample:
    """Those that are new to all the models. Where none is new to a lone model, all of them."""
    prepared = prepare(replace(data, splits=splits_to_compare(data, name)), skip_unreadable, needed=[name])
    known = [learnt_digests(each.source, each.training_set, prepared.audit.sketches) for each in models]
    split, found = prepared.splits[name], scorable(prepared, name, known)
    hashes = [each.training_set.digests for each in models if each.training_set and each.training_set.knows_images]
    trained_on = int(np.isin(np.asarray(split.digests), np.concatenate(hashes)).sum()) if hashes else None
    copies_scored = 0
    if not found and len(models) > 1:
        raise ValueError(
            f"each of these {len(split)} images, or a copy of it, was used to train one of the two models; "
            "compare them on images that neither has seen"
        )
    if not found:
        found, copies_scored = Scorable.all_of(prepared, name), len(split)
        copies = "" if trained_on == len(split) else ", or on copies of them"
        logger.warning(
            f"the model was trained on {len(split)} of these {len(split)} images{copies}, "
            "so the score is too high; test it on others"
        )
    elif found.copies:
        whose = " of either model" if len(models) > 1 else ""
        logger.warning(
            f"{found.copies} of these {len(split)} images are training images{whose} or copies, and are not scored"
        )
    if lost := sorted(split.counts().keys() - found.images.counts().keys()):
        logger.warning(f"that leaves no image of {first_few(lost)}, so the score says nothing of that")
    basis = replace(found.basis(), copies_scored=copies_scored)
    return Sample(found.images, basis, prepared.audit.unreadable, trained_on, prepared.splits.get("train"), known[0])
