"""Evaluation that streams: each image counted once over all processes, and no logits kept unless they are asked for."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...architecture import Architecture, problem_type_of
from ...evaluation.metrics import Scorecard
from ...heads.tasks import classification_if_any
from ...modeling import task_loss
from ...results.serialising import to_dict
from ...support.machine import batched, map_ahead
from ..objective import label_rows
from .examples import Examples, Item, Loaded


@dataclass
class EvaluationBatches:
    """This process's part of each batch, padded to one length for all processes, and the true size of the batch."""

    examples: Examples
    batch_size: int
    rank: int
    processes: int
    keep_logits: bool

    def __len__(self) -> int:
        return math.ceil(len(self.examples.split) / self.batch_size / self.processes)

    def __iter__(self) -> Iterator[tuple[Loaded, int]]:
        return map_ahead(self._load, batched(self.examples.split.visit(), self.batch_size * self.processes))

    def _load(self, items: list[Item]) -> tuple[Loaded, int]:
        each = math.ceil(len(items) / self.processes)
        padded = items + items[-1:] * self.processes
        return self.examples.load(padded[self.rank * each : (self.rank + 1) * each]), len(items)


class RunningScores:
    """The scores of the batches so far."""

    def __init__(self, config: Architecture, keep_logits: bool) -> None:
        self.problem_type, self.keep_logits, task = problem_type_of(config), keep_logits, classification_if_any(config)
        self.scorecard = Scorecard(config.labels, task) if task else None
        self.count = 0
        self._losses: list[float] = []  # the sum over each labelled batch
        self._logits: list[Tensor] = []
        self._labels: list[Tensor] = []

    def add(self, logits: Tensor, labels: Tensor | None) -> None:
        self.count += len(logits)
        if self.keep_logits:
            self._logits.append(logits)
        if labels is None:
            return
        if self.keep_logits:
            self._labels.append(labels)
        self._losses.append(len(logits) * task_loss(logits, labels, self.problem_type).item())
        if self.scorecard:
            rows, _ = label_rows(labels, logits.shape[1], self.scorecard.task)
            self.scorecard.add(logits.float().numpy(), rows.numpy())

    @property
    def logits(self) -> np.ndarray | None:
        return torch.cat(self._logits).numpy() if self._logits else None

    @property
    def labels(self) -> np.ndarray | None:
        return torch.cat(self._labels).numpy() if self._labels else None

    def metrics(self) -> dict[str, Any]:
        """`score` picks the best checkpoint: accuracy or F1, with the loss to break ties; or else the loss alone."""
        if not self._losses:
            return {}
        loss = sum(self._losses) / self.count
        if self.scorecard is None:
            return {"loss": loss, "count": self.count, "score": -loss}
        scores = {name: value for name, value in to_dict(self.scorecard.summary()).items() if isinstance(value, float)}
        del scores["largest_class_share"]  # It is the same at every evaluation.
        headline = scores[self.scorecard.task.headline_metric]
        return {"loss": loss, "count": self.count, **scores, "score": headline - 1e-7 * loss}
