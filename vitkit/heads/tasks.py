"""What a model is asked for each image, and so what its logits mean.

`logits` and `labels` are (images, classes). A row of labels has ones for its classes, or a teacher's chances.
For regression, both are one column of values.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..architecture import ProblemType, problem_type_of

if TYPE_CHECKING:
    from scipy.sparse import csr_array

    from ..data.splits import Split


class Task(ABC):
    problem_type: ProblemType
    is_multi_label: bool

    @abstractmethod
    def labels(self, images: "Split", classes: Sequence[str]) -> Any: ...

    @abstractmethod
    def as_json(self, names: Sequence[str]) -> Any:
        """One image's labels, from their text."""


class Regression(Task):
    """Each image has a value. Its one class is the name of what was measured."""

    problem_type, is_multi_label = ProblemType.REGRESSION, False

    def labels(self, images: "Split", classes: Sequence[str]) -> np.ndarray:
        return np.asarray(images.values)[:, None]

    def as_json(self, names: Sequence[str]) -> float:
        return float(names[0])


class Classification(Task):
    headline_metric: str

    def labels(self, images: "Split", classes: Sequence[str]) -> "csr_array":
        """Sparse, since there may be thousands of classes. Every image must have a label."""
        return self.label_rows(images.targets(classes, self), len(classes))

    def label_rows(self, targets: Any, classes: int) -> "csr_array":
        """From class ids, or from rows."""
        from scipy.sparse import csr_array, eye_array  # Slow to import, and predicting does without.

        rows = csr_array(targets) if targets.ndim == 2 else eye_array(classes, format="csr")[targets]
        return rows.astype(np.float32)

    def is_right(self, logits: np.ndarray, labels: Any) -> np.ndarray:
        """Per image, for its whole answer."""
        return (self.decide(logits) == self.applying(dense(labels))).all(1)

    def accuracy(self, logits: np.ndarray, labels: Any) -> float:
        return float(self.is_right(logits, labels).mean())

    def answers(self, logits: np.ndarray, classes: Sequence[str]) -> list[tuple[str, ...]]:
        return [tuple(classes[i] for i in np.flatnonzero(row).tolist()) for row in self.decide(logits)]

    @abstractmethod
    def choices(self, classes: int) -> int:
        """How many outcomes a chance is shared among."""

    @abstractmethod
    def chances(self, logits: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def logits_of(self, chances: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def decide(self, logits: np.ndarray) -> np.ndarray:
        """True for each class of an image's answer."""

    @abstractmethod
    def leads(self, logits: np.ndarray) -> np.ndarray:
        """For each class, how far its logit lies above the point at which it joins the answer."""

    @abstractmethod
    def applying(self, labels: np.ndarray) -> np.ndarray:
        """True for each class that an image has, or that its teacher gives it."""

    @abstractmethod
    def confidence(self, logits: np.ndarray) -> np.ndarray:
        """The chance that each image's whole answer is right."""

    @abstractmethod
    def closest_call(self, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Per image, for its least sure decision: the chance of what was chosen, and of the next best."""

    @abstractmethod
    def margins(self, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Per image: how far a logit may move before the answer is wrong. It is negative if the answer is."""

    @abstractmethod
    def log_losses(self, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Per image."""

    @abstractmethod
    def log_loss_slopes(self, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Of each image's loss, by each of its logits."""

    @abstractmethod
    def metrics(self, logits: np.ndarray, labels: np.ndarray) -> dict[str, np.ndarray]:
        """Per image, those that only this task has."""

    @abstractmethod
    def usual_heights(self, logits: np.ndarray) -> np.ndarray:
        """(2,): what `misfit` needs to know of right answers."""

    @abstractmethod
    def misfit(self, logits: np.ndarray, heights: np.ndarray) -> np.ndarray:
        """Per image: how far its logits are from those of a clean answer."""

    @abstractmethod
    def label_likelihoods(self, logits: np.ndarray, labels: np.ndarray, noise: float) -> tuple[np.ndarray, np.ndarray]:
        """(images, decisions): the chance of each label as a true one, and as a slip, if that share are slips."""


class SingleLabel(Classification):
    """Each image has exactly one class."""

    problem_type, is_multi_label, headline_metric = ProblemType.SINGLE_LABEL, False, "accuracy"

    def as_json(self, names: Sequence[str]) -> str:
        return names[0]

    def choices(self, classes: int) -> int:
        return classes

    def chances(self, logits: np.ndarray) -> np.ndarray:
        odds = np.exp(logits - logits.max(-1, keepdims=True))
        return odds / odds.sum(-1, keepdims=True)

    def logits_of(self, chances: np.ndarray) -> np.ndarray:
        return np.log(chances.clip(1e-300))

    def decide(self, logits: np.ndarray) -> np.ndarray:
        return np.arange(logits.shape[1]) == logits.argmax(1, keepdims=True)

    def leads(self, logits: np.ndarray) -> np.ndarray:
        second, best = np.partition(logits, -2)[:, -2:].T[..., None]
        return logits - np.where(self.decide(logits), second, best)

    def applying(self, labels: np.ndarray) -> np.ndarray:
        return self.decide(labels)

    def confidence(self, logits: np.ndarray) -> np.ndarray:
        return self.chances(logits).max(1)

    def closest_call(self, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        ascending = np.sort(self.chances(logits))
        return ascending[:, -1], ascending[:, -2]

    def margins(self, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        is_true = self.applying(labels)
        return logits[is_true] - np.where(is_true, -np.inf, logits).max(1)

    def log_losses(self, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return -(_log_softmax(logits) * labels).sum(1)

    def log_loss_slopes(self, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return self.chances(logits) * labels.sum(1, keepdims=True) - labels

    def metrics(self, logits: np.ndarray, labels: np.ndarray) -> dict[str, np.ndarray]:
        top = np.argsort(-logits, axis=1, kind="stable")[:, :5]
        return {"top5_accuracy": np.take_along_axis(labels, top, 1).max(1)}

    def usual_heights(self, logits: np.ndarray) -> np.ndarray:
        """How far the top logit lies above the rest."""
        return _lower_median(_above_the_rest(logits)[:, -1]).repeat(2)

    def misfit(self, logits: np.ndarray, heights: np.ndarray) -> np.ndarray:
        """A clean answer has one logit high, and all the others level."""
        gaps = _above_the_rest(logits)
        gaps[:, -1] = (heights[0] - gaps[:, -1]).clip(0)
        return np.linalg.norm(gaps, axis=1)

    def label_likelihoods(self, logits: np.ndarray, labels: np.ndarray, noise: float) -> tuple[np.ndarray, np.ndarray]:
        """A slip is a label drawn at random, a common class more often than a rare one. It may be the true one."""
        classes = labels.shape[1]
        belief = (self.chances(logits) * labels).sum(1, keepdims=True)
        drawn = (labels @ labels.mean(0))[:, None]
        redrawn = noise * classes / (classes - 1)
        return belief * (1 - redrawn * (1 - drawn)), (1 - belief) * redrawn * drawn


class MultiLabel(Classification):
    """Each class applies to an image or not, whatever the others do."""

    problem_type, is_multi_label, headline_metric = ProblemType.MULTI_LABEL, True, "f1"

    def as_json(self, names: Sequence[str]) -> list[str]:
        return list(names)

    def choices(self, classes: int) -> int:
        return 2

    def chances(self, logits: np.ndarray) -> np.ndarray:
        return np.exp(-_softplus(-logits))

    def logits_of(self, chances: np.ndarray) -> np.ndarray:
        return np.log(chances.clip(1e-12) / (1 - chances).clip(1e-12))

    def decide(self, logits: np.ndarray) -> np.ndarray:
        return logits > 0

    def leads(self, logits: np.ndarray) -> np.ndarray:
        return logits

    def applying(self, labels: np.ndarray) -> np.ndarray:
        return labels > 0.5

    def confidence(self, logits: np.ndarray) -> np.ndarray:
        return self.chances(abs(logits)).prod(1)

    def closest_call(self, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        chance = self.chances(abs(logits).min(1))
        return chance, 1 - chance

    def margins(self, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return np.where(self.applying(labels), logits, -logits).min(1)

    def log_losses(self, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return (_softplus(logits) - labels * logits).mean(1)

    def log_loss_slopes(self, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return (self.chances(logits) - labels) / labels.shape[1]

    def metrics(self, logits: np.ndarray, labels: np.ndarray) -> dict[str, np.ndarray]:
        return {}

    def usual_heights(self, logits: np.ndarray) -> np.ndarray:
        """How far a logit lies above 0, and how far below."""
        return np.array([_lower_median(side[side > 0]) for side in (logits, -logits)], logits.dtype)

    def misfit(self, logits: np.ndarray, heights: np.ndarray) -> np.ndarray:
        """A clean answer has every logit far from 0."""
        gaps = np.where(logits > 0, heights[0] - logits, heights[1] + logits).clip(0)
        return np.linalg.norm(gaps, axis=1)

    def label_likelihoods(self, logits: np.ndarray, labels: np.ndarray, noise: float) -> tuple[np.ndarray, np.ndarray]:
        """A slip adds or drops one class."""
        belief, flipped = self.chances(np.where(labels > 0, logits, -logits)), noise / labels.shape[1]
        return belief * (1 - flipped), (1 - belief) * flipped


SINGLE_LABEL, MULTI_LABEL, REGRESSION = TASKS = SingleLabel(), MultiLabel(), Regression()


def task_for(problem_type: ProblemType) -> Task:
    for task in TASKS:
        if task.problem_type is problem_type:
            return task
    raise ValueError(f"this vitkit knows no task for {problem_type.value}; upgrade it")


def classification_if_any(config: Any) -> Classification | None:
    task = task_for(problem_type_of(config))
    return task if isinstance(task, Classification) else None


def classification_of(config: Any) -> Classification:
    if task := classification_if_any(config):
        return task
    raise ValueError("this is a regression model, and that needs classes; give a classifier")


def dense(rows: Any) -> np.ndarray:
    return rows if isinstance(rows, np.ndarray) else rows.toarray()


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def _softplus(logits: np.ndarray) -> np.ndarray:
    """`np.logaddexp(0, logits)`, which takes several times as long."""
    return logits.clip(0) + np.log1p(np.exp(-abs(logits)))


def _above_the_rest(logits: np.ndarray) -> np.ndarray:
    """In ascending order, less the mean of all but the top one."""
    ascending = np.sort(logits, axis=1)
    return ascending - ascending[:, :-1].mean(1, keepdims=True)


def _lower_median(values: np.ndarray) -> np.floating:
    return np.quantile(values, 0.5, method="lower") if len(values) else np.float32(0)
