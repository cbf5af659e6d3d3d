"""Score a classifier on a labelled split."""

import heapq
import logging
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypedDict

import numpy as np
import torch
from tqdm.auto import tqdm

from ..architecture import Task
from ..data.audit import digest_of
from ..data.splits import Split
from ..image_reading import ImageError
from ..inference.classifier import Classifier
from ..inference.training_set import SURE, UNKNOWN
from ..support.machine import batched
from ..support.text import first_few
from .metrics import Scorecard

_MISTAKES = 24
logger = logging.getLogger("vitkit")


class Mistake(NamedTuple):
    confidence: float
    place: int  # in the scorecard
    name: str
    image: Any


class LabelledAnswer(TypedDict):
    file: str  # or the row, of images that are no files
    label: str | list[str]  # lists, with several labels an image
    predicted: str | list[str]
    score: float


@dataclass
class Scored:
    split: Split
    scorecard: Scorecard
    read: list[int] = field(default_factory=list)  # the split's images that are in the scorecard
    mistakes: list[Mistake] = field(default_factory=list)  # the most confident first
    skipped: dict[str, str] = field(default_factory=dict)
    statuses: list[str] = field(default_factory=list)  # if the model can abstain
    trained_on: int | None = None  # how many of the images, if the model can tell

    def summary(self) -> dict[str, Any]:
        scores = self.scorecard.summary()
        if self.statuses:
            statuses = np.array(self.statuses)
            unknown = {"unknown": float((statuses == UNKNOWN).mean())}
            scores |= {
                "abstention": self.scorecard.abstention(statuses == SURE) | unknown,
                "trained_on": self.trained_on,
            }
        return scores

    def answers(self) -> list[LabelledAnswer]:
        card = self.scorecard
        rows = zip(self.read, card.labels("truth"), card.labels("predicted"), card["confidence"].tolist(), strict=True)
        return [
            {"file": self.split.describe(index), "label": label, "predicted": predicted, "score": score}
            for index, label, predicted, score in rows
        ]

    @property
    def confusion_classes(self) -> list[str]:
        classes = self.scorecard.classes
        return [*classes, "(no label)"] if self.scorecard.task is Task.MULTI_LABEL else classes

    def confusion_matrix(self) -> np.ndarray:
        from .charts import confusions  # matplotlib is slow to import.

        matrix = np.zeros((len(self.confusion_classes),) * 2, int)  # (true, predicted)
        for pair, count in confusions(self.scorecard).items():
            matrix[pair] = count
        return matrix


def score(classifier: Classifier, split: Split, skip_unreadable: bool = False) -> Scored:
    task, known = classifier.task, classifier.training_set
    seen = set(known.digests.tolist()) if known else set()
    if task is Task.REGRESSION:
        raise ValueError("this is a regression model, and evaluate scores classes; use `vitkit predict`")
    targets = split.targets(classifier.labels, task)
    scored = Scored(split, Scorecard(classifier.labels, task), trained_on=0 if seen else None)
    answers = tqdm(classifier.outputs(split), "evaluating", len(split), unit="img", leave=False, delay=2)
    for batch in batched(enumerate(answers), 64):
        read = []
        for index, (image, outputs) in batch:
            if isinstance(outputs, ImageError):
                scored.skipped[split.describe(index)] = str(outputs)
                logger.warning(f"{'skipping' if skip_unreadable else 'cannot read'} {outputs}")
            else:
                logits, pooled = outputs.logits, outputs.pooled
                read.append((index, image, logits))
                if known:
                    scored.statuses.append(known.status(logits, pooled, task))
                if scored.trained_on is not None:
                    scored.trained_on += digest_of(image) in seen
        if read:
            indices, images, rows = zip(*read, strict=True)
            start = scored.scorecard.count
            scored.read += indices
            added = scored.scorecard.add(torch.stack(rows), targets[list(indices)])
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
    if scored.trained_on:
        logger.warning(
            f"the model was trained on {scored.trained_on} of these {scored.scorecard.count} images, "
            "so the score is too high; test it on others"
        )
    return scored
