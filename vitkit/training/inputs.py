"""A run's images, read and checked before any of them is trained on."""

import logging
from dataclasses import dataclass
from typing import Any

from ..data.audit import audit, fingerprint, require_readable
from ..data.holdout import hold_out
from ..data.sources import load_data, load_unlabelled
from ..data.splits import LabelledData, Split
from ..text import first_few
from .settings import Settings

logger = logging.getLogger("vitkit")


@dataclass(frozen=True)
class Inputs:
    data: LabelledData  # with a train and a validation split
    unlabelled: Split | None
    facts: dict[str, Any]  # counts and hashes that identify the data
    skipped: dict[str, str]  # file -> why


def read_inputs(source: Any, settings: Settings) -> Inputs:
    data = load_data(source, settings.reading)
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
        facts[f"{name}_fingerprint"] = fingerprint(split, found.digests[name])
    unlabelled = data.splits.pop("unlabelled", None)

    train = data.splits["train"]
    classes = list(train.counts())
    if len(classes) < 2:
        raise ValueError(f"{settings.data} has one class, {first_few(classes)}; give the folder that holds two or more")
    has_validation = "validation" in data.splits
    if has_validation:
        data.splits["validation"].targets(classes, data.task)  # Names any label that train lacks.
    else:
        data.splits["train"], data.splits["validation"] = hold_out(train, found.digests["train"], settings.seed)
    sizes = " and ".join(f"{len(split)} {name}" for name, split in data.splits.items())
    made = "" if has_validation else " (held out, stratified)"
    logger.info(f"{len(classes)} classes, {sizes} images{made}; {len(data.ignored)} other files ignored")
    return Inputs(data, unlabelled, facts, found.unreadable)
