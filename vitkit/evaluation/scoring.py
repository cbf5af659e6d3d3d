"""Score a classifier on a labelled split."""

import heapq
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypedDict

import numpy as np
import torch
from tqdm.auto import tqdm

from ..architecture import Task
from ..data.splits import LabelledData, Split
from ..image_reading import ImageError
from ..inference.classifier import Classifier
from ..inference.habits import Drift
from ..inference.training_set import SURE, UNKNOWN
from ..support.machine import batched
from .metrics import Scorecard
from .sampling import Sample, fair_sample

_MISTAKES = 24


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
    sample: Sample
    scorecard: Scorecard
    mistakes: list[Mistake] = field(default_factory=list)  # the most confident first
    statuses: list[str] = field(default_factory=list)  # if the model can abstain
    drift: Drift = field(default_factory=Drift)

    @property
    def split(self) -> Split:
        return self.sample.images

    @property
    def skipped(self) -> dict[str, str]:
        return self.sample.skipped

    def summary(self) -> dict[str, Any]:
        scores = self.scorecard.summary(self.split.groups) | self.sample.basis | {"drift": self.drift.is_found}
        if self.statuses:
            statuses = np.array(self.statuses)
            unknown = {"unknown": float((statuses == UNKNOWN).mean())}
            scores["abstention"] = self.scorecard.abstention(statuses == SURE, self.split.groups) | unknown
        return scores

    def answers(self) -> list[LabelledAnswer]:
        card = self.scorecard
        rows = zip(card.labels("truth"), card.labels("predicted"), card["confidence"].tolist(), strict=True)
        return [
            {"file": self.split.describe(index), "label": label, "predicted": predicted, "score": score}
            for index, (label, predicted, score) in enumerate(rows)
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


def score(classifier: Classifier, data: LabelledData, name: str, skip_unreadable: bool = False) -> Scored:
    """On those images of the named split that can judge the model."""
    task, known = classifier.task, classifier.training_set
    if task is Task.REGRESSION:
        raise ValueError("this is a regression model, and evaluate scores classes; use `vitkit predict`")
    data.splits[name].targets(classifier.labels, task)  # Names a label that the model lacks, before the long work.
    if classifier.channels in (1, 3):
        sample = fair_sample(data, name, known, skip_unreadable)
    else:  # Arrays of bands cannot be compared as pictures are.
        sample = Sample(data.splits[name], {}, {})
    scored, split = Scored(sample, Scorecard(classifier.labels, task)), sample.images
    targets = split.targets(classifier.labels, task)
    answers = tqdm(classifier.outputs(split), "evaluating", len(split), unit="img", leave=False, delay=2)
    for batch in batched(answers, 64):
        start, images, rows = scored.scorecard.count, [], []
        for index, (image, outputs) in enumerate(batch, start):
            if isinstance(outputs, ImageError):
                raise split.located(outputs, index)
            images.append(image)
            rows.append(outputs.logits)
            if known:
                scored.statuses.append(known.status(outputs.logits, outputs.pooled, task, scored.drift))
        added = scored.scorecard.add(torch.stack(rows), targets[start : start + len(rows)])
        wrong = [
            Mistake(float(added["confidence"][i]), start + i, split.describe(start + i), images[i])
            for i in (~added["right"]).nonzero()[0].tolist()
        ]
        scored.mistakes = heapq.nlargest(_MISTAKES, scored.mistakes + wrong)
    return scored
