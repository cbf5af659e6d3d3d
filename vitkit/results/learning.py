"""Of the commands that read labelled images."""

from dataclasses import dataclass, field
from typing import Any

from .base import Result, ScoredResult
from .scores import Basis, Errors, FalseAlarms, Scores
from .serialising import INLINE, from_dict
from .sharing import Push

ADAPTED = (
    "{} unlabelled photos. Its accuracy on such photos cannot be known without labels, and a few labels of each class "
    "would do better still."
)


@dataclass(repr=False, eq=False)
class Training(ScoredResult):
    model: str
    method: str
    classes: list[str]
    temperature: float | None = field(default=None, repr=False)
    skipped: list[str] | None = field(default=None, repr=False)
    mirrored: bool | None = field(default=None, repr=False)
    train_images: int | None = field(default=None, repr=False)
    doubtful_labels: int | None = None  # among the scored images
    near_duplicates: int | None = None  # training images that have one
    has_test_split: bool | None = field(default=None, repr=False)
    teacher_accuracy: float | None = None
    adapted_to: int | None = None  # photos with no labels
    alarms: FalseAlarms | None = field(default=None, metadata=INLINE)  # in place of scores, if it saw no defects
    tried: list[dict[str, Any]] | None = None  # by the search of a time limit
    push: Push | None = field(default=None, metadata=INLINE)
    is_main_process: bool = field(default=True, repr=False)  # Of several, only that one has scores.

    @classmethod
    def of_record(cls, record: dict[str, Any]) -> "Training":
        """From a run.json of any release."""
        results = record["results"]
        scores, flat = Scores.of_record(results), results | {"basis": from_dict(Basis, results)}
        errors = from_dict(Errors, flat) if "mae" in results else None
        alarms = from_dict(FalseAlarms, flat) if "false_alarms" in results and not scores else None
        parts = {"scores": scores, "errors": errors, "alarms": alarms}
        return from_dict(cls, record["data"] | record["settings"] | results | parts)

    def _shown(self) -> dict[str, Any]:
        notes = {"notes": " ".join(self.alarms.notes())} if self.alarms else {}
        adapted = {"adapted to": self.adapted_to and ADAPTED.format(self.adapted_to)}
        return notes | super()._shown() | adapted | {"url": self.push and self.push.url}


@dataclass(repr=False, eq=False)
class Demo(ScoredResult):
    validation_accuracy: float | None
    example: str  # an image to try the model on


@dataclass(repr=False, eq=False)
class Calibration(ScoredResult):
    temperature: float
    calibration_error_before: float | None
    split: str
    skipped: list[str]

    @property
    def calibration_error(self) -> float | None:
        return self.scores.calibration_error if self.scores else None


@dataclass(repr=False, eq=False)
class Inspection(Result):
    layout: str
    columns: dict[str, dict[str, list[str]]] = field(repr=False)  # table -> role -> the columns used
    classes: list[str]
    images: dict[str, int]  # by split
    splits: dict[str, dict[str, int]]  # the images of each class, by split
    multi_label: bool
    imbalance: float
    ignored: dict[str, str]  # path -> why
    unreadable: dict[str, str]
    duplicates_across_splits: list[list[str]]
    duplicates_across_labels: list[list[str]]
    warnings: list[str]
    values: dict[str, float] | None = None  # for a regression, their "least", "median" and "most"


@dataclass(repr=False, eq=False)
class Review(Result):
    """Each list has its worst entry first. docs/review.md has the keys of the entries."""

    conflicts: list[list[dict[str, Any]]]
    label_issues: list[dict[str, Any]]
    near_duplicates: list[list[str]]
    outliers: list[dict[str, Any]]
    confused_classes: list[dict[str, Any]]
    labels_to_check: int
    doubtful_labels: int
    checked_labels: int
    count: int
    splits: list[str]
    skipped: list[str]
    manifest: str | None  # where the page's is to be saved, if it can make one
    unlabelled: list[dict[str, Any]] | None = None  # the most useful first
    unlabelled_folders: list[str] | None = None

    def __getitem__(self, key: str) -> Any:
        """As in the JSON."""
        return self.metrics[key]
