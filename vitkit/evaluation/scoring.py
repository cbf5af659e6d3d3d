"""Score a classifier on a labelled split."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypedDict

import numpy as np
from tqdm.auto import tqdm

from ..architecture import Task
from ..data.splits import LabelledData, Split
from ..heads.abstainer import SURE, UNKNOWN
from ..heads.out_of_distribution import Drift
from ..heads.tasks import task_of
from ..image_reading import ImageError
from ..inference.classifier import Classifier
from ..inference.engines import EngineOutputs
from ..support.machine import batched
from .confusion import confusions
from .metrics import Scorecard
from .sampling import Sample, fair_sample

MOST_MISTAKES = 5000  # whose vectors are kept


class Mistake(NamedTuple):
    confidence: float
    place: int  # in the scorecard
    pooled: np.ndarray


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
        return [*classes, "(no label)"] if self.scorecard.task.is_multi_label else classes

    def confusion_matrix(self) -> np.ndarray:
        matrix = np.zeros((len(self.confusion_classes),) * 2, int)  # (true, predicted)
        for pair, count in confusions(self.scorecard).items():
            matrix[pair] = count
        return matrix


def choose_images(classifiers: Sequence[Classifier], data: LabelledData, name: str, skip_unreadable: bool) -> Sample:
    """Those of the named split that can judge all the models. The first must know every label."""
    first = classifiers[0]
    if any(each.task is Task.REGRESSION for each in classifiers):
        which = "this is" if first.task is Task.REGRESSION else "--against names"
        raise ValueError(f"{which} a regression model, and evaluate scores classes; use `vitkit predict`")
    data.splits[name].targets(first.labels, first.task)  # Names a label that the model lacks, before the long work.
    if first.channels not in (1, 3):  # Arrays of bands cannot be compared as pictures are.
        return Sample(data.splits[name], {}, {})
    return fair_sample(data, name, classifiers, skip_unreadable)


def each_output(classifier: Classifier, split: Split, title: str) -> Iterator[EngineOutputs]:
    answers = tqdm(classifier.outputs(split), title, len(split), unit="img", leave=False, delay=2)
    for index, (_, outputs) in enumerate(answers):
        if isinstance(outputs, ImageError):
            raise split.located(outputs, index)
        yield outputs


def score(classifier: Classifier, sample: Sample) -> Scored:
    task, abstainer = task_of(classifier.task), classifier.abstainer
    scored = Scored(sample, Scorecard(classifier.labels, task))
    labels = task.labels(sample.images, classifier.labels)
    for rows in batched(each_output(classifier, sample.images, "evaluating"), 64):
        logits, pooled = np.stack([row.logits for row in rows]), np.stack([row.pooled for row in rows])
        if abstainer:
            scored.statuses += abstainer.statuses(logits, pooled, scored.drift)
        start = scored.scorecard.count
        added = scored.scorecard.add(logits, labels[start : start + len(rows)])
        places = np.flatnonzero(~added["right"]).tolist()
        wrong = [Mistake(float(added["confidence"][i]), start + i, pooled[i].copy()) for i in places]
        scored.mistakes = heapq.nlargest(MOST_MISTAKES, scored.mistakes + wrong)
    return scored
