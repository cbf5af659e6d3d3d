"""What a model keeps of its training images: enough to know them again, and to tell when it should not answer."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor

from ..architecture import Task
from ..repository import ADAPTER_CONFIG, find_file, read_tensors
from ..support.answers import STATUSES
from ..support.ownership import TRAINING_SET, digest
from .class_means import ClassMeans
from .habits import Drift, Habits

if TYPE_CHECKING:
    from ..data.splits import Split

SURE, UNSURE, UNKNOWN = STATUSES
MOST_VECTORS, FEWEST_TO_CALIBRATE = 4000, 10
_SUMMARY_KEY = "is_summary"
_HEAD_SETTINGS_KEY = "lesson"  # in the stored notes
_USUAL_SHARE = 0.95
# Later photos are taken in other light, on other days, so they may lie well beyond the usual distance: three times as
# far, or a quarter of the way to an unrelated picture, whichever is less.
_ALLOWANCE, _WAY_TO_UNRELATED = 3.0, 0.25


class NoTrainingSet(ValueError):
    pass


@dataclass(frozen=True)
class TrainingSet:
    """It may hold a row for each photo, so it stays at home. Only its `summary` is ever published."""

    digests: np.ndarray  # of every training image, or none if the model was trained elsewhere
    vectors: Tensor  # (some of the images, width): pooled, at unit length
    farthest: float  # An image at a greater cosine distance from all of those is unknown.
    least_confidence: float  # Below this an answer is unsure.
    head_settings: dict[str, Any] | None  # what fits the head again, if labels and a frozen backbone were all it took
    habits: Habits | None = None  # None with very few images, and in files of earlier releases
    fingerprints: np.ndarray | None = None  # of the training images, for `data.duplicates.fingerprints`
    is_summary: bool = False  # It was read from a published model, and its vectors are class means.

    @property
    def knows_images(self) -> bool:
        """If not, nobody can tell whether the model was trained on an image."""
        return len(self.digests) > 0

    def distances(self, pooled: Tensor) -> Tensor:
        return 1 - (F.normalize(pooled) @ self.vectors.T).amax(1)

    def status(self, logits: Tensor, pooled: Tensor, task: Task, drift: Drift | None = None) -> str:
        """Of one image, which is also added to `drift`. deploying/status_graph.py follows this."""
        if drift and self.habits:
            drift.add(self.habits, logits, pooled, task)
        if self.distances(pooled[None]) > self.farthest:
            return UNKNOWN
        distances = None if self.habits is None else self.habits.distances(pooled[None])
        return SURE if self.is_sure(logits[None], distances, task) else UNSURE

    def is_sure(self, logits: Tensor, distances: Tensor | None, task: Task) -> Tensor:
        """Per image. `distances` are to the nearest class mean."""
        is_confident = confidence(logits, task) >= self.least_confidence
        if self.habits is None or distances is None:
            return is_confident
        return is_confident & (self.habits.strangeness(logits, distances, task) <= self.habits.most)

    def save(self, folder: Path) -> None:
        """Beside the weights that it belongs to."""
        self.write(folder / TRAINING_SET, folder / "model.safetensors")

    def write(self, file: Path, weights: Path) -> None:
        notes: dict[str, Any] = {
            "farthest": self.farthest,
            "least_confidence": self.least_confidence,
            _HEAD_SETTINGS_KEY: self.head_settings,
        }
        notes["weights"] = digest(weights)
        tensors = {
            "digests": torch.from_numpy(np.unique(self.digests).view(np.int64)),
            "vectors": self.vectors.half().contiguous(),
            "notes": torch.tensor(list(json.dumps(notes).encode()), dtype=torch.uint8),
        }
        if self.fingerprints is not None:
            tensors["fingerprints"] = torch.from_numpy(self.fingerprints)
        if self.is_summary:
            tensors[_SUMMARY_KEY] = torch.tensor(True)
        save_file(tensors | (self.habits.tensors() if self.habits else {}), file)

    @classmethod
    def of_model(cls, source: str | Path) -> "TrainingSet":
        file = find_file(source, TRAINING_SET)
        weights = find_file(source, "model.safetensors") if file else None  # A backbone's may not be needed whole.
        cure = "run `vitkit calibrate MODEL DATA`, or drop --abstain"
        if file is None or weights is None:
            raise NoTrainingSet(f"{source} lacks {TRAINING_SET}, which holds the thresholds for abstaining; {cure}")
        try:
            tensors = read_tensors(file)
            notes = json.loads(tensors["notes"].numpy().tobytes())
            made_for, notes["head_settings"] = notes.pop("weights"), notes.pop(_HEAD_SETTINGS_KEY)
            digests, habits = tensors["digests"].numpy().view(np.uint64), Habits.among(tensors)
            is_summary = _SUMMARY_KEY in tensors or _is_unmarked_summary(digests, tensors["vectors"], habits)
            notes["fingerprints"] = tensors["fingerprints"].numpy() if "fingerprints" in tensors else None
            found = cls(digests, tensors["vectors"].float(), **notes, habits=habits, is_summary=is_summary)
        except (KeyError, ValueError, TypeError) as error:
            raise OSError(f"{file} is damaged ({error!r}); copy or download it again") from error
        if made_for != digest(weights) or find_file(source, ADAPTER_CONFIG):
            raise NoTrainingSet(f"the weights of {source} have changed since its {TRAINING_SET} was made; {cure}")
        return found

    @classmethod
    def if_any(cls, source: str | Path) -> "TrainingSet | None":
        try:
            return cls.of_model(source)
        except NoTrainingSet:
            return None


def _is_unmarked_summary(digests: np.ndarray, vectors: Tensor, habits: Habits | None) -> bool:
    """Files of model format 2 do not say. Those that `calibrate` made have no digests either, but a row a photo."""
    are_means = len(vectors) < FEWEST_TO_CALIBRATE if habits is None else torch.equal(vectors, habits.means.half())
    return are_means and not len(digests)


def confidence(logits: Tensor, task: Task) -> Tensor:
    """The chance that each image's whole answer is right."""
    return logits.abs().sigmoid().prod(1) if task is Task.MULTI_LABEL else logits.softmax(1).amax(1)


@dataclass(frozen=True)
class LeftOut:
    """A model's answers to images that it has not learnt from. Its thresholds are fitted to these."""

    logits: Tensor
    right: Tensor
    distances: Tensor | None = None  # to the nearest of the `means`
    means: Tensor | None = None

    def thresholds(self, task: Task, target_accuracy: float) -> tuple[float, Habits | None]:
        least = least_confidence(confidence(self.logits, task).numpy(), self.right.numpy(), target_accuracy)
        if self.distances is None or self.means is None:
            return least, None
        return least, Habits.of(self.logits, self.right, self.distances, self.means, task, target_accuracy)


def least_confidence(confidences: np.ndarray, right: np.ndarray, target: float) -> float:
    """The lowest threshold above which the answers reach the target: as they turned out, and by their own scores."""
    order = np.argsort(-confidences, kind="stable")
    counts = np.arange(1, len(order) + 1)
    accuracies = np.minimum(np.cumsum(right[order]), np.cumsum(confidences[order], dtype=float)) / counts
    ends_a_tie = np.append(np.diff(confidences[order]) < 0, True)
    enough = np.flatnonzero((accuracies >= target) & ends_a_tie)
    threshold = float(confidences[order[enough[-1]]]) if len(enough) else 2.0  # No score reaches that.
    # A few images may hold no high score at all. Scores from here to 1 average the target, unless they prove wrong.
    high = 2 * target - 1
    is_high = confidences >= high
    return min(threshold, high) if right[is_high].sum() >= target * is_high.sum() and high > 0.5 else threshold


def distances_to_other_groups(vectors: Tensor, groups: np.ndarray, reference: np.ndarray, count: int = 1) -> Tensor:
    """From each of the unit vectors to the `count` nearest `reference` ones outside its own group, on average."""
    numbers = torch.from_numpy(np.unique(groups, return_inverse=True)[1])
    distances = []
    for part, own in zip(vectors.split(1024), numbers.split(1024), strict=True):
        cosines = (part @ vectors[reference].T).masked_fill_(own[:, None] == numbers[reference], 0)
        distances.append(1 - cosines.topk(min(count, len(reference))).values.mean(1))
    return torch.cat(distances)


def class_means_of(examples: "Split", pooled: Tensor) -> ClassMeans | None:
    kept = _kept(examples)
    labels = [frozenset(examples.labels[index] or ()) for index in kept.tolist()]
    return ClassMeans.of(pooled[kept], labels, np.asarray(examples.groups)[kept])


def _kept(examples: "Split") -> np.ndarray:
    return np.sort(examples.even_order(seed=0)[:MOST_VECTORS])


def known_region(examples: "Split", pooled: Tensor, held_out: Tensor | None = None) -> tuple[Tensor, float]:
    """The `vectors` and `farthest` of a training set, from the pooled vectors of its images and of any others."""
    kept = _kept(examples)
    vectors = F.normalize(pooled[kept])
    distances = [distances_to_other_groups(vectors, np.asarray(examples.groups)[kept], np.arange(len(kept)))]
    if held_out is not None:
        distances.append(1 - (F.normalize(held_out[:MOST_VECTORS]) @ vectors.T).amax(1))
    return vectors, max(map(farthest_known, distances))


def farthest_known(distances: Tensor) -> float:
    """From the distances of held-out images to their nearest training image."""
    usual = max(float(distances.quantile(_USUAL_SHARE)), 1e-3)  # The vectors are stored in half precision.
    return min(_ALLOWANCE * usual, usual + _WAY_TO_UNRELATED * (1 - usual))
