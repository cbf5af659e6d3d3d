"""What the commands return. Each shows as a table, in a terminal and in a notebook."""

import html
import inspect
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NotRequired, TypedDict

from ..evaluation.verdict import comparison_notes
from ..support.score_notes import score_notes
from ..support.text import first_few, html_table, printable

if TYPE_CHECKING:
    import numpy as np

    from ..evaluation.scoring import LabelledAnswer, Scored

_MOST_ROWS = 30


class Result:
    """`metrics` is what the command prints with --json, and `output` is the folder or file that it wrote, if any.

    A subclass's annotations name the keys of `metrics` that are also attributes, and that its table shows.
    """

    def __init__(self, metrics: dict[str, Any], output: str | Path | None = None) -> None:
        self.metrics = metrics
        self.output = None if output is None else Path(output)
        vars(self).update({name: metrics.get(name) for name in inspect.get_annotations(type(self))})

    @property
    def accuracy(self) -> float | None:
        """None if there were no images to score."""
        return self.metrics.get("accuracy")

    def _rows(self) -> list[tuple[str, str]]:
        rows = _scores(self.metrics) if "accuracy_interval" in self.metrics else {}
        rows |= {name.replace("_", " "): getattr(self, name) for name in inspect.get_annotations(type(self))}
        rows["output"] = self.output
        return [(name, _shown(value)) for name, value in rows.items() if value is not None]

    def __repr__(self) -> str:
        rows = [(printable(name), printable(value)) for name, value in self._rows()]
        width = max((len(name) for name, _ in rows), default=0)
        return "\n".join(f"{name:<{width}} {value}" for name, value in rows)

    def _repr_html_(self) -> str:
        return html_table(self._rows())


def _scores(metrics: dict[str, Any]) -> dict[str, Any]:
    low, high = metrics["accuracy_interval"]
    rows = {"accuracy": f"{metrics['accuracy']:.1%} (95% interval {low:.1%} to {high:.1%})"}
    if "largest_class_share" in metrics:  # An older run.json lacks it.
        rows["largest class"] = f"{metrics['largest_class_share']:.1%} of the images"
    if "f1" in metrics:
        rows["macro F1"] = f"{metrics['f1']:.1%}"
    return rows | {"images scored": metrics["count"], "notes": " ".join(score_notes(metrics)) or None}


def _shown(value: Any) -> str:
    """A long list is cut short, and a list of records is counted."""
    if isinstance(value, dict):
        return first_few(f"{name}: {_shown(each)}" for name, each in value.items()) or "none"
    if isinstance(value, list):
        return str(len(value)) if any(isinstance(each, dict | list) for each in value) else first_few(value) or "none"
    if isinstance(value, float):
        return f"{value:.3g}"
    return f"{value:,}" if type(value) is int else str(value)


class Training(Result):
    scored_by: str | None
    model: str
    method: str
    classes: list[str]
    url: str | None  # if it was pushed


class Demo(Result):
    example: str  # an image to try the model on


class Evaluation(Result):
    split: str
    drift: bool  # whether the images, taken together, are unlike the training images
    skipped: list[str]

    def __init__(self, metrics: dict[str, Any], output: Path | None, scored: "Scored") -> None:
        super().__init__(metrics, output)
        self._scored = scored

    @property
    def against(self) -> dict[str, Any] | None:
        """The comparison with an older model, if one was given: its `verdict`, what was `mended`, what `broke`."""
        return self.metrics.get("against")

    @cached_property
    def answers(self) -> list["LabelledAnswer"]:
        """The file, label, predicted label and score of each image. `pandas.DataFrame` takes them."""
        return self._scored.answers()

    @property
    def classes(self) -> list[str]:
        """The rows and columns of the confusion matrix. With several labels an image, the last is "(no label)"."""
        return self._scored.confusion_classes

    @cached_property
    def confusion_matrix(self) -> "np.ndarray":
        """Counts, with a row for each true class and a column for each predicted one."""
        return self._scored.confusion_matrix()

    def _rows(self) -> list[tuple[str, str]]:
        if self.against is None:
            return super()._rows()
        return [*super()._rows(), ("against", " ".join([f"{self.against['model']}.", *comparison_notes(self.against)]))]

    def _repr_html_(self) -> str:
        if len(self.classes) > _MOST_ROWS:
            return super()._repr_html_()
        rows = ([name, *counts] for name, counts in zip(self.classes, self.confusion_matrix.tolist(), strict=True))
        return super()._repr_html_() + html_table([["true \\ predicted", *self.classes], *rows])


class Calibration(Result):
    temperature: float
    calibration_error_before: float
    calibration_error: float
    split: str


class Review(Result):
    """Each list has its worst entry first. `review["outliers"]` is short for `review.metrics["outliers"]`."""

    conflicts: list[list[dict[str, Any]]]
    label_issues: list[dict[str, Any]]
    near_duplicates: list[list[str]]
    outliers: list[dict[str, Any]]
    confused_classes: list[dict[str, Any]]
    unlabelled: list[dict[str, Any]] | None  # the most useful first

    def __getitem__(self, name: str) -> Any:
        return self.metrics[name]


class Inspection(Result):
    layout: str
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


class Prediction(TypedDict):
    label: str
    score: float
    applies: NotRequired[bool]  # from a multi-label model


class Answer(TypedDict):
    """A line of `vitkit predict --json`. It has either predictions, the best first, or an error."""

    path: str  # "image 3" for the third, if that is in memory
    id: NotRequired[str | int | None]  # These three are for an image from a table.
    source: NotRequired[str]
    row: NotRequired[int]
    predictions: NotRequired[list[Prediction]]
    status: NotRequired[str]
    sorted_to: NotRequired[list[str]]
    error: NotRequired[str]


class Answers(Result):
    """One answer for each image, in order."""

    count: int
    unreadable: dict[str, str]  # path -> why
    drift: bool  # whether the images, taken together, are unlike the training images

    def __init__(self, answers: list[Answer], drift: bool, output: str | Path | None) -> None:
        unreadable = {each["path"]: each["error"] for each in answers if "error" in each}
        super().__init__({"count": len(answers), "unreadable": unreadable, "drift": drift}, output)
        self.answers = answers

    @property
    def labels(self) -> list[str | None]:
        """Each image's best label, or None if it could not be read."""
        return [each["predictions"][0]["label"] if "predictions" in each else None for each in self]

    def __len__(self) -> int:
        return len(self.answers)

    def __iter__(self) -> Iterator[Answer]:
        return iter(self.answers)

    def __getitem__(self, index: int) -> Answer:
        return self.answers[index]

    def _rows(self) -> list[tuple[str, str]]:
        rows = [(each["path"], answer_text(each)) for each in self.answers[:_MOST_ROWS]]
        return [*rows, ("...", f"{len(self):,} in all")] if len(self) > _MOST_ROWS else rows


class StoredAnswers(Answers):
    """Those of a job. They stay in its Parquet files until they are asked for, and a loop holds only a few."""

    def __init__(self, metrics: dict[str, Any], output: str | Path) -> None:
        self.metrics, self.output = metrics, Path(output)
        self.count, self.drift = metrics["count"], metrics["drift"]
        self._folder = self.output.absolute()

    @cached_property
    def answers(self) -> list[Answer]:  # type: ignore[override]
        return list(self)

    @cached_property
    def unreadable(self) -> dict[str, str]:  # type: ignore[override]
        return {each["path"]: each["error"] for each in self if "error" in each}

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Any]:
        from ..jobs.parts import read_rows

        for row in read_rows(self._folder, ["id", "source", "row", "predictions", "status", "error"]):
            yield {"path": str(row["id"])} | {name: cell for name, cell in row.items() if cell is not None}

    def _rows(self) -> list[tuple[str, str]]:
        return [(name, _shown(value)) for name, value in self.metrics.items()]


def answer_text(answer: Answer) -> str:
    if "error" in answer:
        return f"error: {answer['error']}"
    said = _listed([each for each in answer["predictions"] if each.get("applies", True)]) or "no label"
    if others := _listed([each for each in answer["predictions"] if not each.get("applies", True)]):
        said += f" | not: {others}"
    return f"{said} ({answer['status']})" if "status" in answer else said


def _listed(predictions: list[Prediction]) -> str:
    return "; ".join(f"{each['label']} {each['score']:.3f}" for each in predictions)


class Explanation(Result):
    label: str
    score: float
    method: str

    @property
    def heat(self) -> list[list[float]]:
        """Each patch's relevance, row by row."""
        return self.metrics["heat"]

    @property
    def similar(self) -> list[dict[str, Any]]:
        """With `train_data`, the file, label and similarity of the training photos that are most like this one."""
        return self.metrics.get("similar", [])

    def _repr_html_(self) -> str:
        from ..pages.rendering import thumbnail

        return f'<img src="{thumbnail(self.output, 448)}" alt="{html.escape(self.label)}">{super()._repr_html_()}'


class Embeddings(Result):
    count: int
    width: int
    unreadable: list[str]  # the files that have no vector


class StoredEmbeddings(Embeddings):
    """Those of a job. `count` includes the rows that hold an error."""

    def __init__(self, metrics: dict[str, Any], output: str | Path) -> None:
        self.metrics, self.output = metrics, Path(output)
        self.count, self.width = metrics["count"], metrics["width"]
        self._folder = self.output.absolute()

    @cached_property
    def unreadable(self) -> list[str]:  # type: ignore[override]
        from ..jobs.parts import read_rows

        return [str(row["id"]) for row in read_rows(self._folder, ["id", "error"]) if row["error"]]

    def _rows(self) -> list[tuple[str, str]]:
        return [(name, _shown(value)) for name, value in self.metrics.items()]


class Cache(Result):
    folder: str
    images: int
    bytes: int
    limit_bytes: int
    archive_bytes: int


class Costs(Result):
    grid_h: int
    grid_w: int
    num_patches: int
    seq_len: int
    proj_params: int
    total_params: int
    macs: int
    flops: int
    context_tokens: int | None  # with several frames


class Optimization(Result):
    chosen: str
    improved: bool
    speedup: float
    drop: float  # in points of accuracy
    most_drop: float | None  # to expect on new images
    judged_on: str
    candidates: list[dict[str, Any]]


class Export(Result):
    format: str
    max_logit_difference: float


class Push(Result):
    url: str
    visibility: str
    files: list[str]
    deleted: list[str]
    space_url: str | None

    def __init__(self, metrics: dict[str, Any], lines: Sequence[str]) -> None:
        super().__init__(metrics)
        self.lines = lines  # what was sent, and who can see it, in words


class Refresh(Result):
    refreshed: list[str]
