"""Every result shows as a table, in a terminal and in a notebook."""

from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

from ..support.buckets import AnyPath
from ..support.text import first_few, html_table, printable
from .scores import Errors, Scores
from .serialising import INLINE, to_dict


@dataclass(repr=False, eq=False)
class Result:
    """`metrics` is what the command prints with --json."""

    output: AnyPath | None = field(default=None, kw_only=True)  # the folder or file that it wrote

    @cached_property
    def metrics(self) -> dict[str, Any]:
        return to_dict(self)

    def _shown(self) -> dict[str, Any]:
        """The rows of its table."""
        shown = (each.name for each in fields(self) if each.repr and not each.metadata)
        return {name.replace("_", " "): getattr(self, name) for name in shown}

    def _rows(self) -> list[tuple[str, str]]:
        return [(name, _short(value)) for name, value in self._shown().items() if value is not None]

    def __repr__(self) -> str:
        rows = [(printable(name), printable(value)) for name, value in self._rows()]
        width = max((len(name) for name, _ in rows), default=0)
        return "\n".join(f"{name:<{width}} {value}" for name, value in rows)

    def _repr_html_(self) -> str:
        return html_table(self._rows())


@dataclass(repr=False, eq=False)
class ScoredResult(Result):
    scores: Scores | None = field(default=None, kw_only=True, metadata=INLINE)  # None if there were no images to score
    errors: Errors | None = field(default=None, kw_only=True, metadata=INLINE)  # in their place, for a regression

    @property
    def accuracy(self) -> float | None:
        return self.scores.accuracy if self.scores else None

    @property
    def mae(self) -> float | None:
        return self.errors.mae if self.errors else None

    def _shown(self) -> dict[str, Any]:
        if self.errors:
            return {"error": self.errors.headline(), "notes": " ".join(self.errors.notes()) or None} | super()._shown()
        return (_score_rows(self.scores) if self.scores else {}) | super()._shown()


def _score_rows(scores: Scores) -> dict[str, Any]:
    (low, high), largest = scores.accuracy_interval, scores.largest_class_share
    return {
        "accuracy": f"{scores.accuracy:.1%} (95% interval {low:.1%} to {high:.1%})",
        "largest class": largest and f"{largest:.1%} of the images",
        "macro F1": f"{scores.f1:.1%}",
        "images scored": scores.count,
        "scored by": scores.basis.scored_by,
        "notes": " ".join(scores.notes()) or None,
    }


def _short(value: Any) -> str:
    """A long list is cut short, and a list of records is counted."""
    if isinstance(value, dict):
        return first_few(f"{name}: {_short(each)}" for name, each in value.items()) or "none"
    if isinstance(value, list):
        return first_few(value) or "none" if all(isinstance(each, str | int) for each in value) else str(len(value))
    if isinstance(value, float):
        return f"{value:.3g}"
    return f"{value:,}" if type(value) is int else str(value)
