"""Suggest a class for each photo that has no label, and put the most useful ones first."""

import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from ..architecture import Task
from ..data.audit import audit, digest_of, require_readable
from ..data.splits import LabelledData, Labels, Split
from ..features.probing import ProbeData, read_features
from ..features.reader import FeatureReader
from ..features.ridge import solve
from ..training.names import ClassNames, are_words, has_text_tower
from ..training.proportions import needs_padding
from .findings import Findings, feature_reader, recorded
from .labels import suggestions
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

    def record(self, task: Task) -> list[dict[str, Any]]:
        return [
            {
                "path": self.images.describe(index),
                "suggested": recorded(self.suggested[index], task) if self.basis else None,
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
    reader = findings.reader
    if reader is None:
        reader = feature_reader(model, data, device, found.bit_depth, needs_padding(images, found.aspects_of(images)))
    ranked = rank_new(reader, findings.images, images, data.classes, data.task, _names(model, data))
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
    """By content, so a copy of a test photo cannot get into the training set. Of identical files, the first stays."""
    digests, first = np.unique(np.asarray(pool.digests), return_index=True)
    images = pool.select(index for digest, index in zip(digests.tolist(), first, strict=True) if digest not in known)
    if len(images) < len(pool):
        logger.info(
            f"{len(pool) - len(images)} photos are already labelled or dropped, or are copies, and are left out"
        )
    return images


def _names(model: str, data: LabelledData) -> ClassNames | None:
    can_read = data.named_classes and data.task is Task.SINGLE_LABEL and are_words(data.classes)
    return ClassNames(model, data.classes) if can_read and has_text_tower(model) else None


@torch.no_grad()
def rank_new(
    reader: FeatureReader, labelled: Split, new: Split, classes: list[str], task: Task, names: ClassNames | None = None
) -> NewPhotos:
    """`labelled` may be empty."""
    known = len(labelled)
    pooled, placed = read_features(reader, ProbeData(labelled + new if known else new), known + len(new))[:2]
    prior = None
    if names and (not known or names.are_telling(pooled[:known], labelled.targets(classes, task))):
        prior = names.head(pooled)(pooled)
    if len(labelled.counts()) < 2:
        order = most_useful_first(placed, known, torch.ones(len(new)))
        if prior is None:
            return NewPhotos(new, order)
        return _with_suggestions(NewPhotos(new, order, "names"), prior[known:], classes, task)

    if prior is None:  # Nothing is known of a class that has no image yet.
        classes = list(labelled.counts())
    problem = ProbeData(labelled).problem(classes, task)
    head = solve(placed[:known], problem if prior is None else replace(problem, prior=prior[:known]))
    logits = placed[known:] @ head.weight.T + head.bias
    if prior is not None:
        logits += head.prior_share * prior[known:]
    _, margins = _certainty(logits, task)
    order = most_useful_first(placed, known, 1 - margins)
    return _with_suggestions(NewPhotos(new, order, "labels"), logits, classes, task)


def _with_suggestions(new: NewPhotos, logits: Tensor, classes: list[str], task: Task) -> NewPhotos:
    scores, _ = _certainty(logits, task)
    seconds = [] if task is Task.MULTI_LABEL else logits.topk(2).indices[:, 1].tolist()
    runners_up = [classes[index] for index in seconds]
    return replace(new, suggested=suggestions(logits, classes, task), scores=scores.tolist(), runners_up=runners_up)


def _certainty(logits: Tensor, task: Task) -> tuple[Tensor, Tensor]:
    """The chance of each answer, and its lead over the next best. Of several labels, the least sure one counts."""
    if task is Task.MULTI_LABEL:
        chance = logits.abs().amin(1).sigmoid()
        return chance, 2 * chance - 1
    first, second = logits.softmax(1).topk(2).values.T
    return first, first - second
