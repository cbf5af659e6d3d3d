"""Score a model on a labelled split."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, TypedDict

import numpy as np

from ..data.splits import LabelledData, Split
from ..heads.abstainer import SURE, UNKNOWN
from ..heads.out_of_distribution import Drift
from ..heads.tasks import Classification
from ..inference.classifier import Classifier
from ..results.scores import Basis, Scores
from .estimates import Estimates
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

    @cached_property
    def scores(self) -> Scores:
        scores = replace(self.scorecard.summary(self.split.groups), basis=self.sample.basis)
        if not self.statuses:
            return scores
        statuses = np.array(self.statuses)
        abstention = self.scorecard.abstention(statuses == SURE, self.split.groups)
        return replace(scores, abstention=replace(abstention, unknown=float((statuses == UNKNOWN).mean())))

    @cached_property
    def answers(self) -> list[LabelledAnswer]:
        card = self.scorecard
        rows = zip(card.names(card.truth), card.names(card.predicted), card.confidence.tolist(), strict=True)
        return [
            {"file": self.split.describe(index), "label": label, "predicted": predicted, "score": score}
            for index, (label, predicted, score) in enumerate(rows)
        ]


def task_to_score(classifier: Classifier, subject: str = "this is") -> Classification:
    if classifier.task is None:
        raise ValueError(f"{subject} a regression model, and only classifiers are compared; evaluate each alone")
    return classifier.task


def choose_images(classifiers: Sequence[Classifier], data: LabelledData, name: str, skip_unreadable: bool) -> Sample:
    """Those of the named split that can judge all the models. The first must know every label."""
    first = classifiers[0]
    if first.task:
        first.task.labels(data.splits[name], first.labels)  # Names a label that it lacks, before the long work.
    elif len(first.labels) > 1:
        raise ValueError(f"{first.source} gives several values, and evaluate scores one; use `vitkit predict`")
    if first.channels not in (1, 3):  # Arrays of bands cannot be compared as pictures are.
        return Sample(data.splits[name], Basis(), {})
    return fair_sample(data, name, classifiers, skip_unreadable)


def score(classifier: Classifier, sample: Sample) -> Scored:
    task, abstainer = task_to_score(classifier), classifier.abstainer
    scored = Scored(sample, Scorecard.of(classifier.config))
    labels = task.labels(sample.images, classifier.labels)
    for outputs in classifier.outputs(sample.images, "evaluating"):
        logits, pooled, start = outputs.logits, outputs.pooled, scored.scorecard.count
        if abstainer:
            scored.statuses += abstainer.statuses(logits, pooled, scored.drift)
        judged = scored.scorecard.add(logits, labels[start : start + len(logits)])
        places = np.flatnonzero(~judged.right).tolist()
        wrong = [Mistake(float(judged.confidence[i]), start + i, pooled[i].copy()) for i in places]
        scored.mistakes = heapq.nlargest(MOST_MISTAKES, scored.mistakes + wrong)
    return scored


def estimate(regressor: Classifier, sample: Sample) -> Estimates:
    values = np.concatenate([outputs.logits[:, 0] for outputs in regressor.outputs(sample.images, "evaluating")])
    return Estimates(sample.images, values, regressor.config.quantity, sample.basis)
