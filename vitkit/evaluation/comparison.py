"""Run an older model on the same images: which were mended, and which broke."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ..data.spellings import preferred_spellings
from ..data.splits import Labels, Split
from ..inference.classifier import Classifier
from ..results.serialising import to_dict
from ..support.text import clean_label, first_few
from .metrics import class_ids, grouped_interval
from .paired import PairedDifference, paired_difference
from .scoring import Scored, task_to_score


class Rival:
    """The older model. Its classes are matched with the images' labels by name."""

    def __init__(self, classifier: Classifier, images: Split, exact_labels: bool) -> None:
        self.classifier, self.task = classifier, task_to_score(classifier, "--against names")
        self._classes, counts = list(map(clean_label, classifier.labels)), images.counts()
        classes = dict.fromkeys(self._classes)
        spellings = {name: name for name in counts} if exact_labels else preferred_spellings(counts, classes)
        self.spellings = {label: name for label, name in spellings.items() if name in classes}  # of those it knows
        if counts and not self.spellings:
            raise ValueError(
                f"{classifier.source} knows none of the labels {first_few(counts)}, only {first_few(classes)}; "
                "give --against a model of the same classes"
            )

    def answers(self, images: Split) -> list[Labels]:
        batches = self.classifier.outputs(images, "comparing")
        return [answer for outputs in batches for answer in self.task.answers(outputs.logits, self._classes)]

    def is_right(self, labels: Labels | None, answer: Labels) -> bool:
        return {self.spellings.get(name) for name in labels or ()} == set(answer)


@dataclass(frozen=True)
class Comparison:
    scored: Scored  # the new model
    rival: Rival
    old_answers: list[Labels]
    was_right: np.ndarray
    unknown_training: list[str]  # "new" or "old", for a model that cannot tell which images it was trained on

    @classmethod
    def of(cls, new: Classifier, scored: Scored, rival: Rival) -> "Comparison":
        answers = rival.answers(scored.split)
        was_right = np.array(list(map(rival.is_right, scored.split.labels, answers)))
        kept = {"new": new.training_set, "old": rival.classifier.training_set}
        unknown = [which for which, known in kept.items() if known is None or not known.knows_images]
        return cls(scored, rival, answers, was_right, unknown)

    @property
    def model(self) -> str:
        return str(self.rival.classifier.source)

    @cached_property
    def changes(self) -> np.ndarray:
        """Per image: 1 if it was mended, -1 if it broke, and otherwise 0."""
        return self.scored.scorecard.right.astype(int) - self.was_right

    @cached_property
    def overall(self) -> PairedDifference:
        return paired_difference(self.changes, self.scored.split.groups)

    @cached_property
    def lacks(self) -> list[str]:
        return [name for name in self.scored.split.counts() if name not in self.rival.spellings]

    @cached_property
    def shared_classes(self) -> PairedDifference | None:
        """The same test without the labels that the old model lacks, and the images that have only those."""
        images, scorecard, lacks = self.scored.split, self.scored.scorecard, set(self.lacks)
        classes, changes = list(map(clean_label, scorecard.classes)), {}
        for place, predicted in enumerate(class_ids(scorecard.predicted) if lacks else ()):
            labels = set(images.labels[place] or ())
            shared, excused = labels - lacks, labels & lacks
            if shared or not excused:
                is_right = {classes[i] for i in predicted} - excused == shared
                changes[place] = is_right - self.rival.is_right(tuple(shared), self.old_answers[place])
        return paired_difference(np.array([*changes.values()]), images.select(changes).groups) if changes else None

    @property
    def deciding(self) -> PairedDifference | None:
        """Images of a class that the old model lacks are mended for free, so they make up for no loss on the others."""
        shared = self.shared_classes
        return self.overall if not self.lacks or (shared and shared.difference >= 0) else shared

    @property
    def verdict(self) -> str:
        return self.deciding.verdict if self.deciding else "unclear"

    def changed(self, change: int) -> list[dict[str, Any]]:
        """The images with that entry in `changes`."""
        return [
            {**self.scored.answers[place], "old_predicted": self.rival.task.as_json(self.old_answers[place])}
            for place in np.flatnonzero(self.changes == change)
        ]

    def record(self) -> dict[str, Any]:
        accuracy = float(self.was_right.mean())
        return {
            "model": self.model,
            "accuracy": accuracy,
            "accuracy_interval": grouped_interval(accuracy, self.overall.count, self.scored.split.groups),
            **to_dict(self.overall),
            "verdict": self.verdict,
            "mended": self.changed(1),
            "broke": self.changed(-1),
            "lacks": self.lacks,
            "shared_classes": self.shared_classes and to_dict(self.shared_classes),
            "unknown_training": self.unknown_training,
        }

    def notes(self) -> list[str]:
        """In the same words for the terminal, a notebook and the report. The verdict comes first."""
        overall, shared = self.overall, self.shared_classes
        change = (
            f"{(self.changes > 0).sum()} were mended and {(self.changes < 0).sum()} broke, so accuracy went from "
            f"{self.was_right.mean():.1%} to {self.scored.scores.accuracy:.1%}: {overall.points}."
        )
        lacks = f"The old model lacks {first_few(self.lacks)}, so it gets all such images wrong."
        on_shared = "No image is of a class that both models know, so these cannot compare the two."
        if shared:
            on_shared = (
                f"On the {shared.count} images of classes that both models know, {shared.finding}: {shared.points}."
            )
        if self.deciding is overall:
            notes = [f"On these {overall.count} images, {overall.finding}.", change]
            notes += [lacks, on_shared] if self.lacks else []
        else:
            notes = [on_shared, lacks, f"Of all {overall.count} images, {change}"]
        return notes + [
            f"The {which} model keeps no hashes of its training images; any of them among these would flatter it."
            for which in self.unknown_training
        ]
