"""What the commands return. Each shows as a table, in a terminal and in a notebook."""

import html
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

from ..support.answers import Answer, answer_text
from ..support.score_notes import score_notes
from ..support.serialising import to_dict
from ..support.text import first_few, html_table, printable

if TYPE_CHECKING:
    import numpy as np

    from ..evaluation.comparison import Comparison
    from ..evaluation.scoring import LabelledAnswer, Scored
    from ..jobs.run import JobCounts

T = TypeVar("T")
_MOST_ROWS = 30


@dataclass(repr=False, eq=False)
class Result:
    """`metrics` is what the command prints with --json."""

    output: Path | None = field(default=None, kw_only=True)  # the folder or file that it wrote

    @cached_property
    def metrics(self) -> dict[str, Any]:
        return to_dict(self)

    @property
    def accuracy(self) -> float | None:
        """None if there were no images to score."""
        return self.metrics.get("accuracy")

    def _shown(self) -> dict[str, Any]:
        """The rows of its table."""
        return {each.name.replace("_", " "): getattr(self, each.name) for each in fields(self) if each.repr}

    def _rows(self) -> list[tuple[str, str]]:
        return [(name, _short(value)) for name, value in self._shown().items() if value is not None]

    def __repr__(self) -> str:
        rows = [(printable(name), printable(value)) for name, value in self._rows()]
        width = max((len(name) for name, _ in rows), default=0)
        return "\n".join(f"{name:<{width}} {value}" for name, value in rows)

    def _repr_html_(self) -> str:
        return html_table(self._rows())


def _score_rows(metrics: dict[str, Any]) -> dict[str, Any]:
    if "accuracy_interval" not in metrics:
        return {}
    low, high = metrics["accuracy_interval"]
    rows = {"accuracy": f"{metrics['accuracy']:.1%} (95% interval {low:.1%} to {high:.1%})"}
    if "largest_class_share" in metrics:  # An older run.json lacks it.
        rows["largest class"] = f"{metrics['largest_class_share']:.1%} of the images"
    if "f1" in metrics:
        rows["macro F1"] = f"{metrics['f1']:.1%}"
    return rows | {"images scored": metrics["count"], "notes": " ".join(score_notes(metrics)) or None}


def _short(value: Any) -> str:
    """A long list is cut short, and a list of records is counted."""
    if isinstance(value, dict):
        return first_few(f"{name}: {_short(each)}" for name, each in value.items()) or "none"
    if isinstance(value, list):
        return str(len(value)) if any(isinstance(each, dict | list) for each in value) else first_few(value) or "none"
    if isinstance(value, float):
        return f"{value:.3g}"
    return f"{value:,}" if type(value) is int else str(value)


@dataclass(repr=False, eq=False)
class Evaluation(Result):
    scored: "Scored"
    split: str
    data: str
    comparison: "Comparison | None"

    @cached_property
    def metrics(self) -> dict[str, Any]:
        metrics = self.scored.record() | {"split": self.split, "data": self.data, "skipped": self.skipped}
        return metrics | {"against": self.comparison.record()} if self.comparison else metrics

    @property
    def drift(self) -> bool:
        """Whether the images, taken together, are unlike the training images."""
        return self.scored.drift.is_found

    @property
    def skipped(self) -> list[str]:
        return list(self.scored.sample.skipped)

    @property
    def against(self) -> dict[str, Any] | None:
        """The comparison with an older model, if one was given: its `verdict`, what was `mended`, what `broke`."""
        return self.metrics.get("against")

    @property
    def answers(self) -> list["LabelledAnswer"]:
        """The file, label, predicted label and score of each image. `pandas.DataFrame` takes them."""
        return self.scored.answers

    @property
    def classes(self) -> list[str]:
        """The rows and columns of the confusion matrix. With several labels an image, the last is "(no label)"."""
        card = self.scored.scorecard
        return [*card.classes, "(no label)"] if card.task.is_multi_label else card.classes

    @cached_property
    def confusion_matrix(self) -> "np.ndarray":
        """Counts, with a row for each true class and a column for each predicted one."""
        from ..evaluation.confusion import Confusion

        return Confusion(self.scored.scorecard).matrix(range(len(self.classes)))

    def _shown(self) -> dict[str, Any]:
        against = self.comparison and " ".join([f"{self.comparison.model}.", *self.comparison.notes()])
        rows = {"split": self.split, "drift": self.drift, "skipped": self.skipped, "output": self.output}
        return _score_rows(self.metrics) | rows | {"against": against}

    def _repr_html_(self) -> str:
        if len(self.classes) > _MOST_ROWS:
            return super()._repr_html_()
        rows = ([name, *counts] for name, counts in zip(self.classes, self.confusion_matrix.tolist(), strict=True))
        return super()._repr_html_() + html_table([["true \\ predicted", *self.classes], *rows])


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


@dataclass(repr=False, eq=False)
class Answers(Result):
    """One answer for each image, in order."""

    _answers: Iterable[Answer]
    drift: bool  # whether the images, taken together, are unlike the training images
    job: "JobCounts | None" = None  # A job's answers stay on the disk until they are asked for.

    @cached_property
    def metrics(self) -> dict[str, Any]:
        counts = to_dict(self.job) if self.job else {"count": self.count, "unreadable": self.unreadable}
        return counts | {"drift": self.drift}

    @cached_property
    def answers(self) -> list[Answer]:
        return list(self._answers)

    @property
    def count(self) -> int:
        return self.job.count if self.job else len(self.answers)

    @cached_property
    def unreadable(self) -> dict[str, str]:
        """Path -> why."""
        return {each["path"]: each["error"] for each in self if "error" in each}

    @property
    def labels(self) -> list[str | None]:
        """Each image's best label, or None if it could not be read."""
        return [each["predictions"][0]["label"] if "predictions" in each else None for each in self]

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Answer]:
        return iter(self._answers)

    def __getitem__(self, index: int) -> Answer:
        return self.answers[index]

    def _rows(self) -> list[tuple[str, str]]:
        if self.job:
            return [(name, _short(value)) for name, value in self.metrics.items()]
        rows = [(each["path"], answer_text(each)) for each in self.answers[:_MOST_ROWS]]
        return [*rows, ("...", f"{len(self):,} in all")] if len(self) > _MOST_ROWS else rows


@dataclass(repr=False, eq=False)
class Embeddings(Result):
    count: int  # Of a job, this includes the rows that hold an error.
    width: int
    _failures: Iterable[Answer]
    job: "JobCounts | None" = None

    @cached_property
    def metrics(self) -> dict[str, Any]:
        counts = to_dict(self.job) if self.job else {"count": self.count, "unreadable": self.unreadable}
        return counts | {"width": self.width, "output": str(self.output)}

    @cached_property
    def unreadable(self) -> list[str]:
        """The files that have no vector."""
        return [each["path"] for each in self._failures if "error" in each]

    def _shown(self) -> dict[str, Any]:
        return self.metrics


@dataclass(repr=False, eq=False)
class Explanation(Result):
    label: str
    score: float
    method: str
    heat: list[list[float]] = field(repr=False)  # each patch's relevance, row by row
    # With `train_data`: the file, label and similarity of the training photos that are most like this one
    similar: Sequence[dict[str, Any]] = field(default=(), repr=False)
    similar_are_learnt: bool | None = field(default=None, repr=False)

    def _repr_html_(self) -> str:
        from ..pages.rendering import thumbnail

        return f'<img src="{thumbnail(self.output, 448)}" alt="{html.escape(self.label)}">{super()._repr_html_()}'


@dataclass(repr=False, eq=False)
class Cache(Result):
    folder: str
    images: int
    bytes: int
    limit_bytes: int
    archive_bytes: int


@dataclass(repr=False, eq=False)
class Costs(Result):
    grid_h: int
    grid_w: int
    num_patches: int
    seq_len: int
    proj_params: int
    total_params: int
    macs: int
    flops: int
    context_tokens: int | None = None  # with several frames


@dataclass(repr=False, eq=False)
class Export(Result):
    format: str
    max_logit_difference: float


@dataclass(repr=False, eq=False)
class Refresh(Result):
    refreshed: list[str]


class RecordKey(Generic[T]):
    """An attribute of a `Recorded` result. It is None if the record lacks it."""

    def __set_name__(self, _: type, name: str) -> None:
        self._name = name

    def __get__(self, result: Result, _: type) -> T:
        return cast(T, result.metrics.get(self._name))


class Recorded(Result):
    """A view of a record whose keys vary with the run, such as the results in a run.json of any release."""

    def __init__(self, metrics: dict[str, Any], output: str | Path | None = None) -> None:
        super().__init__(output=None if output is None else Path(output))
        self.metrics = metrics

    def _shown(self) -> dict[str, Any]:
        keys = [name for name, each in vars(type(self)).items() if isinstance(each, RecordKey)]
        rows = {name.replace("_", " "): self.metrics.get(name) for name in keys}
        return _score_rows(self.metrics) | rows | {"output": self.output}


class Training(Recorded):
    scored_by = RecordKey[str | None]()
    model = RecordKey[str]()
    method = RecordKey[str]()
    classes = RecordKey[list[str]]()
    url = RecordKey[str | None]()  # if it was pushed


class Demo(Recorded):
    example = RecordKey[str]()  # an image to try the model on


class Calibration(Recorded):
    temperature = RecordKey[float]()
    calibration_error_before = RecordKey[float]()
    calibration_error = RecordKey[float]()
    split = RecordKey[str]()


class Review(Recorded):
    """Each list has its worst entry first. `review["outliers"]` is short for `review.metrics["outliers"]`."""

    conflicts = RecordKey[list[list[dict[str, Any]]]]()
    label_issues = RecordKey[list[dict[str, Any]]]()
    near_duplicates = RecordKey[list[list[str]]]()
    outliers = RecordKey[list[dict[str, Any]]]()
    confused_classes = RecordKey[list[dict[str, Any]]]()
    unlabelled = RecordKey[list[dict[str, Any]] | None]()  # the most useful first

    def __getitem__(self, name: str) -> Any:
        return self.metrics[name]


class Optimization(Recorded):
    chosen = RecordKey[str]()
    improved = RecordKey[bool]()
    speedup = RecordKey[float]()
    drop = RecordKey[float]()  # in points of accuracy
    most_drop = RecordKey[float | None]()  # to expect on new images
    judged_on = RecordKey[str]()
    candidates = RecordKey[list[dict[str, Any]]]()


class Push(Recorded):
    url = RecordKey[str]()
    visibility = RecordKey[str]()
    files = RecordKey[list[str]]()
    deleted = RecordKey[list[str]]()
    space_url = RecordKey[str | None]()

    def __init__(self, metrics: dict[str, Any], lines: Sequence[str]) -> None:
        super().__init__(metrics)
        self.lines = lines  # what was sent, and who can see it, in words
