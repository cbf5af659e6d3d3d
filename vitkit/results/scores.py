"""A model's scores, and what they rest on, in the same words for the terminal, the report and the card."""

import math
from dataclasses import dataclass, field
from typing import Any

from ..support.answers import figure
from ..support.text import first_few
from .serialising import INLINE, from_dict

Interval = tuple[float, float]  # of 95% confidence
_LEFT_OUT = {
    "copies": "{} copies of training images are not scored.",
    "same_occasion": "{} images from the same groups as training images are not scored.",
    "unchecked": (
        "{} images that a model labelled, and nobody checked, are left out. "
        "If only its hard cases and mistakes were checked, the score is too low."
    ),
}
_TEACHER_CAVEATS = {
    "untaught": (
        "The teacher may have learnt these images, so this is the score without it; "
        "to see what it adds, evaluate on others."
    ),
    "known": "The teacher may have learnt the scored images, so the score may be too high; evaluate on others.",
}


def wilson_interval(right: float, count: float) -> Interval:
    """Of a proportion."""
    z = 1.959964
    centre, half = right + z * z / 2, z * (right * (count - right) / count + z * z / 4) ** 0.5
    return max(0.0, (centre - half) / (count + z * z)), min(1.0, (centre + half) / (count + z * z))


def examples_needed(recall: float) -> int:
    """In 19 samples of 20 that are this large, the lowest score is low enough for a threshold."""
    return math.ceil(math.log(0.05) / math.log(recall))


@dataclass(frozen=True)
class Basis:
    """How the scored images were chosen. An older run.json says none of this."""

    scored_by: str | None = None  # in `train`: "validation", "held out" or "cross-validation"
    grouped_by: list[str] | None = None  # group keys
    one_occasion: dict[str, list[str]] | None = None  # a group key -> the classes that it shows to be one group each
    left_out: dict[str, int] | None = None  # by reason
    shared_with_training: list[str] | None = None  # group keys
    validation_set_aside: bool = False
    copies_scored: int | None = None
    teacher_caveat: str | None = None

    def notes(self) -> list[str]:
        notes = [_TEACHER_CAVEATS[self.teacher_caveat]] if self.teacher_caveat else []
        if self.validation_set_aside:
            notes.append("The validation split is not used, since too little of it is unlike the training images.")
        if self.grouped_by:
            keys = ", ".join(self.grouped_by)
            notes.append(f"Grouped by {keys}, so the images of one group stay together, and widen the interval.")
        for key, classes in (self.one_occasion or {}).items():
            notes.append(
                f"By {key}, nearly all images of {first_few(classes)} are in one group each, "
                "so the score holds only for that group."
            )
        if self.shared_with_training:
            keys = ", ".join(self.shared_with_training)
            notes.append(f"By {keys}, these images share groups with the training images, so new ones may score lower.")
        if self.copies_scored:
            notes.append("All of these are training images or copies of them, so the score is too high.")
        return notes + [_LEFT_OUT[why].format(count) for why, count in (self.left_out or {}).items() if count]


@dataclass(frozen=True)
class ClassScores:
    precision: float
    recall: float
    f1: float
    count: int


@dataclass(frozen=True)
class Abstention:
    """The share of the images that get a sure answer, and how good those answers are."""

    answered: float
    count: int
    accuracy: float | None = None
    accuracy_interval: Interval | None = None
    unknown: float | None = None  # the share that are unlike any training image
    target_accuracy: float | None = None
    per_class: dict[str, float] | None = (
        None  # for each true class that has sure answers, the share of those that find it
    )

    def notes(self) -> list[str]:
        name, share = min((self.per_class or {}).items(), key=lambda item: item[1], default=("", 1.0))
        return [f"They are right least often for images of {name}: {share:.1%}."] if share < 1 else []


@dataclass(frozen=True)
class OperatingPoint:
    asked: float  # the recall
    found: float
    examples: int
    false_alarms: float | None = None  # the share of the other images, if there are any

    def note(self, name: str) -> str:
        cost = (
            "" if self.false_alarms is None else f", with false alarms on {self.false_alarms:.1%} of the other images"
        )
        return f"Set to find {100 * self.asked:g}% of {name}, it finds {self.found:.1%} of these {self.examples}{cost}."

    def caveat(self, name: str) -> str | None:
        """If it was fitted to these images."""
        if (needed := examples_needed(self.asked)) <= self.examples:
            return None
        return (
            f"{self.examples} images of {name} are too few to promise a recall of {100 * self.asked:g}%, so its "
            f"threshold is an estimate; that needs {needed}."
        )


@dataclass(frozen=True)
class FalseAlarms:
    """All that can be measured of a model that has seen no defects."""

    false_alarms: float
    count: int
    aim: float
    basis: Basis = field(default=Basis(), metadata=INLINE)

    def notes(self) -> list[str]:
        raised = f"it raised {round(self.false_alarms * self.count)} on {self.count} normal images that it had not seen"
        return [
            f"Its threshold is set for {100 * self.aim:.3g}% false alarms; {raised}.",
            "It has seen no defects, so it cannot know how many it will miss, and its answers have no status.",
            *self.basis.notes(),
        ]


@dataclass(frozen=True)
class Errors:
    """Of a regression, in the unit of its values."""

    mae: float  # the mean absolute error
    mae_interval: Interval
    median_mae: float  # that of always answering these images' median
    count: int
    coverage: float | None = None  # the share of the values that lie in their intervals
    basis: Basis = field(default=Basis(), metadata=INLINE)

    def notes(self) -> list[str]:
        covered = [] if self.coverage is None else [f"The 90% interval holds {self.coverage:.1%} of the values."]
        is_useless = self.mae >= self.median_mae
        return covered + ["That is no better than answering the median."] * is_useless + self.basis.notes()

    def headline(self) -> str:
        mae, low, high, median = map(figure, (self.mae, *self.mae_interval, self.median_mae))
        return (
            f"mean absolute error of {mae} on {self.count} images (95% interval {low} to {high}; "
            f"always answering the median gives {median})"
        )


@dataclass(frozen=True)
class Scores:
    """Fractions. `balanced_accuracy` and `f1` are means over the classes in the labels: others have no recall."""

    accuracy: float
    accuracy_interval: Interval
    count: int
    f1: float
    per_class: dict[str, ClassScores]
    # An older run.json lacks these three.
    balanced_accuracy: float | None = None
    largest_class_share: float | None = None
    calibration_error: float | None = None
    top5_accuracy: float | None = None  # with one label an image
    plain_head_accuracy: float | None = None  # from `train`, for a model with a summary head
    auroc: float | None = None  # with two classes, a normal one, or an operating point
    false_alarms: float | None = None  # the share of the normal class's images that get another answer
    operating_points: dict[str, OperatingPoint] | None = None
    abstention: Abstention | None = None
    basis: Basis = field(default=Basis(), metadata=INLINE)

    @classmethod
    def of_record(cls, record: dict[str, Any]) -> "Scores | None":
        """The results in a run.json of any release, if it scored any images."""
        if "accuracy" not in record:
            return None
        points = record.get("operating_points")
        nested = {
            "operating_points": points and {name: from_dict(OperatingPoint, each) for name, each in points.items()},
            "per_class": {name: from_dict(ClassScores, each) for name, each in record["per_class"].items()},
            "abstention": from_dict(Abstention, record["abstention"]) if "abstention" in record else None,
            "basis": from_dict(Basis, record),
        }
        return from_dict(cls, record | nested)

    @property
    def has_top5(self) -> bool:
        """With five classes or fewer it says nothing."""
        return self.top5_accuracy is not None and len(self.per_class) > 5

    def notes(self) -> list[str]:
        alarms = [] if self.false_alarms is None else [f"False alarms: {self.false_alarms:.1%} of the normal images."]
        points = [point.note(name) for name, point in (self.operating_points or {}).items()]
        return alarms + points + self._weakest_class() + self.basis.notes()

    def caveats(self) -> list[str]:
        """Of operating points that were fitted to these images."""
        return [caveat for name, point in (self.operating_points or {}).items() if (caveat := point.caveat(name))]

    def _weakest_class(self) -> list[str]:
        """A rare class can be missed often under a high accuracy."""
        missed = {name: each for name, each in self.per_class.items() if each.count and each.recall < 1}
        if not missed:
            return []
        name, weakest = min(missed.items(), key=lambda item: item[1].recall)
        found = f"{round(weakest.recall * weakest.count)} of {weakest.count} are found"
        return [f"The weakest class is {name}, with a recall of {weakest.recall:.1%}: {found}."]
