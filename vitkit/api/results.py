"""What the commands return. Those that are not in `results/` hold parts of the run, and read them on demand."""

import html
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ..results.base import Result, ScoredResult
from ..results.serialising import to_dict
from ..support.answers import Answer, answer_text
from ..support.text import html_table

if TYPE_CHECKING:
    import numpy as np

    from ..evaluation.comparison import Comparison
    from ..evaluation.estimates import Estimates
    from ..evaluation.metrics import Scorecard
    from ..evaluation.scoring import Scored
    from ..jobs.run import JobCounts

_MOST_ROWS = 30


@dataclass(repr=False, eq=False)
class Evaluation(ScoredResult):
    split: str
    data: str
    drift: bool | None  # whether the images, taken together, are unlike the training images; None for a regression
    trained_on: int | None  # how many of them are the very files that a model learnt, if it can tell
    skipped: list[str]
    _scored: "Scored | Estimates" = field(repr=False)
    comparison: "Comparison | None" = field(repr=False)

    @cached_property
    def metrics(self) -> dict[str, Any]:
        metrics = to_dict(self, without=("_scored", "comparison", "output"))
        return metrics | {"against": self.comparison.record()} if self.comparison else metrics

    @property
    def against(self) -> dict[str, Any] | None:
        """The comparison with an older model, if one was given: its `verdict`, what was `mended`, what `broke`."""
        return self.metrics.get("against")

    @property
    def answers(self) -> list[Any]:
        """The file, label, predicted label and any score of each image. `pandas.DataFrame` takes them."""
        return self._scored.answers

    @property
    def classes(self) -> list[str]:
        """The rows and columns of the confusion matrix. With several labels an image, the last is "(no label)"."""
        card = self._scorecard
        return [*card.classes, "(no label)"] if card.task.is_multi_label else card.classes

    @property
    def _scorecard(self) -> "Scorecard":
        from ..evaluation.scoring import Scored

        if isinstance(self._scored, Scored):
            return self._scored.scorecard
        raise AttributeError("a regression has no classes; see `mae` and `answers`")

    @cached_property
    def confusion_matrix(self) -> "np.ndarray":
        """Counts, with a row for each true class and a column for each predicted one."""
        from ..evaluation.confusion import Confusion

        return Confusion(self._scorecard).matrix(range(len(self.classes)))

    def _shown(self) -> dict[str, Any]:
        against = self.comparison and " ".join([f"{self.comparison.model}.", *self.comparison.notes()])
        return super()._shown() | {"against": against}

    def _repr_html_(self) -> str:
        if self.errors or len(self.classes) > _MOST_ROWS:
            return super()._repr_html_()
        rows = ([name, *counts] for name, counts in zip(self.classes, self.confusion_matrix.tolist(), strict=True))
        return super()._repr_html_() + html_table([["true \\ predicted", *self.classes], *rows])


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

    def _shown(self) -> dict[str, Any]:
        return self.metrics

    def _rows(self) -> list[tuple[str, str]]:
        if self.job:
            return super()._rows()
        rows = [(each["path"], answer_text(each)) for each in self.answers[:_MOST_ROWS]]
        return [*rows, ("...", f"{len(self):,} in all")] if len(self) > _MOST_ROWS else rows


@dataclass(repr=False, eq=False)
class EmbeddedImages(Result):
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
