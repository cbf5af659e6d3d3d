"""A classifier's scores, and what they rest on, in the same words for the terminal, the report and the card."""

from dataclasses import dataclass, field
from typing import Any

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
    abstention: Abstention | None = None
    basis: Basis = field(default=Basis(), metadata=INLINE)

    @classmethod
    def of_record(cls, record: dict[str, Any]) -> "Scores | None":
        """The results in a run.json of any release, if it scored any images."""
        if "accuracy" not in record:
            return None
        nested = {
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
        return self._weakest_class() + self.basis.notes()

    def _weakest_class(self) -> list[str]:
        """A rare class can be missed often under a high accuracy."""
        missed = {name: each for name, each in self.per_class.items() if each.count and each.recall < 1}
        if not missed:
            return []
        name, weakest = min(missed.items(), key=lambda item: item[1].recall)
        found = f"{round(weakest.recall * weakest.count)} of {weakest.count} are found"
        return [f"The weakest class is {name}, with a recall of {weakest.recall:.1%}: {found}."]
