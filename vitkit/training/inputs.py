"""A run's images, read and checked before any of them is trained on."""

import logging
from dataclasses import dataclass
from typing import Any

from ..data.audit import audit, fingerprint, require_readable
from ..data.holdout import held_out_indices
from ..data.sources import load_data, load_unlabelled
from ..data.splits import LabelledData, Split
from ..text import first_few
from .settings import Settings

logger = logging.getLogger("vitkit")


@dataclass(frozen=True)
class Inputs:
    data: LabelledData  # without any test split
    unlabelled: Split | None
    facts: dict[str, Any]  # counts and hashes that identify the data
    skipped: dict[str, str]  # file -> why

    def images_to_tune_on(self, seed: int) -> int:
        """The training images, less any that a method with checkpoints would hold out."""
        train = self.data.splits.get("train")
        if train is None or train.digests is None:
            return 0
        if "validation" in self.data.splits:
            return len(train)
        return len(train) - len(held_out_indices(train, train.digests, seed))


def read_inputs(source: Any, settings: Settings) -> Inputs:
    if source is None:
        return Inputs(LabelledData(named_classes=settings.classes), None, {}, {})
    data = load_data(source, settings.reading)
    data.named_classes = settings.classes
    if "train" not in data.splits:
        raise ValueError(f"{settings.data} has only a {first_few(data.splits)} split; add a train split")
    data.splits.pop("test", None)  # Training never looks at it.
    if settings.unlabelled:
        data.splits["unlabelled"] = load_unlabelled(settings.unlabelled)
    found = audit(data)
    require_readable(data, found, settings.skip_unreadable)
    for warning in found.warnings:
        logger.warning(warning)
    facts: dict[str, Any] = {}
    for name, split in data.splits.items():
        facts[f"{name}_images"] = len(split)
        facts[f"{name}_fingerprint"] = fingerprint(split)
    unlabelled = data.splits.pop("unlabelled", None)

    classes = settings.classes or list(data.splits["train"].counts())
    if len(classes) < 2:
        raise ValueError(f"{settings.data} has one class, {first_few(classes)}; give the folder that holds two or more")
    for split in data.splits.values():
        split.targets(classes, data.task)  # Names any label that is not among them.
    sizes = " and ".join(f"{len(split)} {name}" for name, split in data.splits.items())
    logger.info(f"{len(classes)} classes, {sizes} images; {len(data.ignored)} other files ignored")
    return Inputs(data, unlabelled, facts, found.unreadable)
