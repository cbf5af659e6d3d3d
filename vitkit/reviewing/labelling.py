"""Suggest a class for each photo that has no label, and put the most useful ones first."""

import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from ..data.audit import audit, require_readable
from ..data.examining import digest_of
from ..data.splits import LabelledData, Labels, Split
from ..features.encoder import Encoder
from ..features.probing import HeadData, encode_for_head
from ..formats.opening import has_text_tower
from ..heads.ridge import solve
from ..heads.tasks import Classification
from ..training.names import ClassNames, are_words
from ..training.proportions import needs_padding
from .findings import Findings, encoder_for
from .ranking import most_useful_first

logger = logging.getLogger("vitkit")


@dataclass(frozen=True)
class NewPhotos:
    images: Split = field(default_factory=lambda: Split.of([], []))
    order: list[int] = field(default_factory=list)  # the most useful first
    basis: Literal["labels", "names"] | None = None  # of the suggestions; without one, there are none
    suggested: list[Labels] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)  # the chance of each suggestion
    runners_up: list[str] = field(default_factory=list)  # the second likeliest class, if each photo has one label
    skipped: list[str] = field(default_factory=list)

    def record(self, task: Classification) -> list[dict[str, Any]]:
        return [
            {
                "path": self.images.describe(index),
                "suggested": task.as_json(self.suggested[index]) if self.basis else None,
                "score": self.scores[index] if self.basis else None,
            }
            for index in self.order
        ]


def look_at_new(
    pool: Split, data: LabelledData, findings: Findings, model: str, device: str | None, skip_unreadable: bool
) -> NewPhotos:
    """`findings` are those of `data`, which may have no images."""
    new = LabelledData({"unlabelled": pool})
    found = audit(new)
    require_readable(new, found, skip_unreadable)
    images = _without_known(new.splits["unlabelled"], {*labelled_digests(findings), *map(digest_of, data.dropped)})
    if not len(images):
        return NewPhotos(skipped=list(found.unreadable))
    encoder = findings.encoder
    if encoder is None:
        encoder = encoder_for(model, data, device, found.bit_depth, needs_padding(images, found.aspects_of(images)))
    ranked = rank_new(encoder, findings.images, images, data.classes, data.classification, _names(model, data))
    if ranked.basis is None:
        logger.info(f"the names of the classes tell {model} nothing, so it suggests none until two have some labels")
    return replace(ranked, skipped=list(found.unreadable))


def labelled_digests(findings: Findings) -> Iterator[int]:
    """Of the reviewed images, and then of those set aside. One that is no readable file has 0 there."""
    if findings.images.digests is not None:
        yield from findings.images.digests.tolist()
    for split in findings.set_aside.values():
        yield from (digest_of(file) if file and os.access(file, os.R_OK) else 0 for file in split.file_names())


def _without_known(pool: Split, known: set[int]) -> Split:
    """By content, so a copy of a test photo cannot get into the training set."""
    images = pool.distinct(but=known)
    if len(images) < len(pool):
        logger.info(
            f"{len(pool) - len(images)} photos are already labelled or dropped, or are copies, and are left out"
        )
    return images


def _names(model: str, data: LabelledData) -> ClassNames | None:
    can_read = data.named_classes and not data.task.is_multi_label and are_words(data.classes)
    return ClassNames(model, data.classes) if can_read and has_text_tower(model) else None


def rank_new(
    encoder: Encoder,
    labelled: Split,
    new: Split,
    classes: list[str],
    task: Classification,
    names: ClassNames | None = None,
) -> NewPhotos:
    """`labelled` may be empty."""
    known = len(labelled)
    images = labelled + new if known else new
    encoder = encoder.suited_to(images)
    with_patches = not task.is_multi_label and encoder.can_hold_patches(len(images))  # `train` will want them.
    features = encode_for_head(encoder, [(images, "whole")], with_patches)[0].scaled()
    pooled, vectors, prior = features.pooled, features.vectors, None
    if names and (not known or names.are_telling(pooled[:known], labelled)):
        prior = names.head(pooled)(pooled)
    if len(labelled.counts()) < 2:
        order = most_useful_first(vectors, known, np.ones(len(new), np.float32))
        if prior is None:
            return NewPhotos(new, order)
        return _with_suggestions(NewPhotos(new, order, "names"), prior[known:], classes, task)

    if prior is None:  # Nothing is known of a class that has no image yet.
        classes = list(labelled.counts())
    problem = HeadData(labelled, classes, task).problem
    head = solve(vectors[:known], problem if prior is None else replace(problem, prior=prior[:known]))
    logits = head.linear(vectors[known:])
    if prior is not None:
        logits += head.prior_share * prior[known:]
    first, second = task.closest_call(logits)
    order = most_useful_first(vectors, known, 1 - (first - second))
    return _with_suggestions(NewPhotos(new, order, "labels"), logits, classes, task)


def _with_suggestions(new: NewPhotos, logits: np.ndarray, classes: list[str], task: Classification) -> NewPhotos:
    scores, _ = task.closest_call(logits)
    runners_up = [] if task.is_multi_label else [classes[index] for index in np.argsort(-logits)[:, 1]]
    return replace(new, suggested=task.answers(logits, classes), scores=scores.tolist(), runners_up=runners_up)
