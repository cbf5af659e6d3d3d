"""What `train`, `evaluate` and `review` return."""

import html
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True, repr=False)
class Result:
    """`metrics` is what the command prints with --json. `output` is the model's folder, or the report, if any."""

    metrics: dict[str, Any]
    output: Path | None

    @property
    def accuracy(self) -> float | None:
        """None if there were no images to score."""
        return self.metrics.get("accuracy")

    def _rows(self) -> dict[str, str]:
        metrics = self.metrics
        rows = {}
        if "accuracy" in metrics:
            low, high = metrics["accuracy_interval"]
            rows["accuracy"] = f"{metrics['accuracy']:.1%} (95% interval {low:.1%} to {high:.1%})"
            if "largest_class_share" in metrics:  # An older run.json lacks it.
                rows["largest class"] = f"{metrics['largest_class_share']:.1%} of the images"
            rows["macro F1"] = f"{metrics['f1']:.1%}"
            rows["images scored"] = str(metrics["count"])
        rows |= {
            name.replace("_", " "): str(metrics[name])
            for name in ("scored_by", "split", "model", "method", "url")
            if name in metrics
        }
        if self.output is not None:
            rows["output"] = str(self.output)
        return rows

    def __repr__(self) -> str:
        return "\n".join(f"{name:<13} {value}" for name, value in self._rows().items())

    def _repr_html_(self) -> str:
        rows = (f"<tr><th>{name}</th><td>{html.escape(value)}</td></tr>" for name, value in self._rows().items())
        return f"<table>{''.join(rows)}</table>"


class Review(Result):
    """Each list has its worst entry first. `review["outliers"]` is short for `review.metrics["outliers"]`."""

    def __getitem__(self, name: str) -> Any:
        return self.metrics[name]

    @property
    def label_issues(self) -> list[dict[str, Any]]:
        return self["label_issues"]

    @property
    def near_duplicates(self) -> list[list[str]]:
        return self["near_duplicates"]

    @property
    def outliers(self) -> list[dict[str, Any]]:
        return self["outliers"]

    def _rows(self) -> dict[str, str]:
        lists = "label_issues", "near_duplicates", "outliers", "confused_classes"
        return {name.replace("_", " "): str(len(self[name])) for name in lists} | super()._rows()
