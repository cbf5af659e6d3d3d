"""Score a classifier on a labelled split."""

import heapq
import logging
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from tqdm.auto import tqdm

from ..data.splits import Split
from ..image_reading import ImageError
from ..inference.classifier import Classifier
from ..machine import batched
from ..task import Task
from ..text import first_few
from .metrics import Scorecard

_MISTAKES = 24
logger = logging.getLogger("vitkit")


class Mistake(NamedTuple):
    confidence: float
    place: int  # in the scorecard
    name: str
    image: Any


@dataclass
class Scored:
    scorecard: Scorecard
    mistakes: list[Mistake] = field(default_factory=list)  # the most confident first
    skipped: dict[str, str] = field(default_factory=dict)


def score(classifier: Classifier, split: Split, skip_unreadable: bool = False) -> Scored:
    task = classifier.config.task
    if task is Task.REGRESSION:
        raise ValueError("this is a regression model, and evaluate scores classes; use `vitkit predict`")
    targets = split.targets(classifier.labels, task)
    scored = Scored(Scorecard(classifier.labels, task))
    answers = tqdm(classifier._logits(split), "evaluating", len(split), unit="img", leave=False, delay=2)
    for batch in batched(enumerate(answers), 64):
        read = []
        for index, (image, logits) in batch:
            if isinstance(logits, ImageError):
                scored.skipped[split.describe(index)] = str(logits)
                logger.warning(f"{'skipping' if skip_unreadable else 'cannot read'} {logits}")
            else:
                read.append((index, image, logits))
        if read:
            indices, images, rows = zip(*read, strict=True)
            start = scored.scorecard.count
            added = scored.scorecard.add(torch.stack(rows), torch.from_numpy(targets[list(indices)]))
            wrong = [
                Mistake(float(added["confidence"][i]), start + i, split.describe(indices[i]), images[i])
                for i in (~added["right"]).nonzero()[0].tolist()
            ]
            scored.mistakes = heapq.nlargest(_MISTAKES, scored.mistakes + wrong)
    if scored.skipped and not (skip_unreadable and scored.scorecard.count):
        raise ImageError(
            f"{len(scored.skipped)} unreadable: {first_few(scored.skipped, 3)}; repair or remove them, "
            "or pass --skip-unreadable"
        )
    return scored
