"""Run an older model on the same images: which were mended, and which broke."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..data.spellings import preferred_spellings
from ..data.splits import Labels, Split
from ..heads.tasks import task_of
from ..inference.classifier import Classifier
from ..support.text import clean_label, first_few
from .metrics import grouped_interval
from .paired import paired_difference
from .scoring import Scored, each_output
from .verdict import deciding_test


@dataclass(frozen=True)
class Rival:
    """The older model. Its classes are matched with the labels by name."""

    source: str
    classifier: Classifier
    spellings: dict[str, str]  # a label that it knows -> its name for that class

    @classmethod
    def of(cls, source: str, classifier: Classifier, images: Split, exact_labels: bool) -> "Rival":
        classes, counts = dict.fromkeys(map(clean_label, classifier.labels)), images.counts()
        spellings = {name: name for name in counts} if exact_labels else preferred_spellings(counts, classes)
        known = {name: spelling for name, spelling in spellings.items() if spelling in classes}
        if counts and not known:
            raise ValueError(
                f"{source} knows none of the labels {first_few(counts)}, only {first_few(classes)}; "
                "give --against a model of the same classes"
            )
        return cls(source, classifier, known)

    def answers(self, images: Split) -> list[Labels]:
        classes, task = list(map(clean_label, self.classifier.labels)), task_of(self.classifier.task)
        rows = each_output(self.classifier, images, "comparing")
        return [task.answers(row.logits.numpy()[None], classes)[0] for row in rows]

    def is_right(self, labels: Labels, answer: Labels) -> bool:
        return {self.spellings.get(name) for name in labels} == set(answer)


@dataclass(frozen=True)
class Comparison:
    scored: Scored  # the new model
    rival: Rival
    old_answers: list[Labels]
    was_right: np.ndarray
    unknown_training: list[str]  # "new" or "old", for a model that cannot tell which images it was trained on

    @property
    def changes(self) -> np.ndarray:
        """Per image: 1 if it was mended, -1 if it broke, and otherwise 0."""
        return self.scored.scorecard["right"].astype(int) - self.was_right

    def record(self) -> dict[str, Any]:
        images, changes, accuracy = self.scored.split, self.changes, float(self.was_right.mean())
        answers = self.scored.answers()
        lacks = [name for name in images.counts() if name not in self.rival.spellings]
        record = {
            "model": self.rival.source,
            "accuracy": accuracy,
            "accuracy_interval": grouped_interval(accuracy, len(images), images.groups),
            **paired_difference(changes, images.groups),
            "mended": [{**answers[i], "old_predicted": self._old_answer(i)} for i in np.flatnonzero(changes > 0)],
            "broke": [{**answers[i], "old_predicted": self._old_answer(i)} for i in np.flatnonzero(changes < 0)],
            "lacks": lacks,
            "shared_classes": self._without(set(lacks)) if lacks else None,
            "unknown_training": self.unknown_training,
        }
        test = deciding_test(record)
        return record | {"verdict": test["verdict"] if test else "unclear"}

    def _old_answer(self, place: Any) -> str | list[str]:
        return task_of(self.rival.classifier.task).as_json(self.old_answers[place])

    def _without(self, lacks: set[str]) -> dict[str, Any] | None:
        """The same test, on the images that have other labels than these, or none, and by those other labels."""
        images, scorecard = self.scored.split, self.scored.scorecard
        classes, predicted = list(map(clean_label, scorecard.classes)), scorecard.class_ids("predicted")
        changes = {}
        for place, labels in enumerate(images.labels):
            shared, excused = set(labels or ()) - lacks, set(labels or ()) & lacks
            if shared or not excused:
                is_right = {classes[i] for i in predicted[place]} - excused == shared
                changes[place] = is_right - self.rival.is_right(tuple(shared), self.old_answers[place])
        return paired_difference(np.array([*changes.values()]), images.select(changes).groups) if changes else None


def compare(new: Classifier, scored: Scored, rival: Rival) -> Comparison:
    answers = rival.answers(scored.split)
    was_right = [rival.is_right(labels or (), each) for labels, each in zip(scored.split.labels, answers, strict=True)]
    kept = {"new": new.training_set, "old": rival.classifier.training_set}
    unknown = [which for which, known in kept.items() if known is None or not known.knows_images]
    return Comparison(scored, rival, answers, np.array(was_right), unknown)
