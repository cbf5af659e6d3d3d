"""training_set.safetensors: a model's abstainer, and what lets it know its training images again."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from ..formats.opening import open_model, read_architecture
from ..heads.abstainer import Abstainer
from ..heads.class_means import FEWEST_IN_A_MEAN, ClassMeans, KnownRegion
from ..heads.out_of_distribution import OutOfDistribution
from ..heads.tasks import Classification, classification_if_any, classification_of
from ..repository import find_file, read_tensors
from ..support.digests import digest
from ..support.ownership import TRAINING_SET, was_trained_further

# Each attribute of an `OutOfDistribution`, and its tensor
_DETECTOR = {name: f"habits.{name}" for name in ("heights", "usual", "counts", "weights", "centre")}
_DETECTOR["threshold"] = "habits.most"
_FEWEST_OLD_ROWS = 10  # `calibrate` took no fewer images.


class NoTrainingSet(ValueError):
    pass


@dataclass(frozen=True)
class HeadSettings:
    """What fits a head again, if labels and a frozen backbone were all that it took."""

    views: list[str]
    balance: bool
    target_accuracy: float


@dataclass(frozen=True)
class TrainingSet:
    """Only its abstainer is ever published."""

    abstainer: Abstainer | None  # None for values, with no defects to judge by, or with too few images to hide each
    digests: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))  # none, if it was trained elsewhere
    fingerprints: np.ndarray | None = None  # for `data.duplicates.fingerprints`
    head_settings: HeadSettings | None = None

    @property
    def knows_images(self) -> bool:
        """If not, nobody can tell whether the model was trained on an image."""
        return len(self.digests) > 0

    def save(self, folder: Path) -> None:
        """Beside the weights that it belongs to."""
        self.write(folder / TRAINING_SET, folder / "model.safetensors")

    def write(self, file: Path, weights: Path) -> None:
        notes: dict[str, Any] = {
            "lesson": self.head_settings and asdict(self.head_settings),
            "weights": digest(weights),
        }
        tensors = {"digests": np.unique(self.digests).view(np.int64)}
        if self.fingerprints is not None:
            tensors["fingerprints"] = self.fingerprints
        if abstainer := self.abstainer:
            least = abstainer.least_confidence
            notes |= {"farthest": abstainer.region.radius, "least_confidence": float(least.max())}
            tensors |= {"vectors": abstainer.region.means, "is_summary": np.array(True), "least_confidences": least}
            if detector := abstainer.out_of_distribution:
                tensors |= {key: np.array(getattr(detector, name), np.float32) for name, key in _DETECTOR.items()}
                tensors["habits.means"] = abstainer.region.means
                if detector.leads is not None:
                    tensors["habits.leads"] = detector.leads.astype(np.float32)
        save_file(tensors | {"notes": np.frombuffer(json.dumps(notes).encode(), np.uint8)}, file)

    @classmethod
    def of_model(cls, source: str | Path) -> "TrainingSet":
        file = find_file(source, TRAINING_SET)
        weights = find_file(source, "model.safetensors") if file else None  # A backbone's may not be needed whole.
        if file is None or weights is None:
            raise NoTrainingSet(f"{source} lacks {TRAINING_SET}, which holds the thresholds for abstaining")
        try:
            tensors = read_tensors(file, as_arrays=True)
            notes = json.loads(tensors["notes"].tobytes())
            if not was_trained_further(source):
                abstainer = _abstainer_in(tensors, notes, source) if "vectors" in tensors else None
                head_settings = notes["lesson"] and HeadSettings(**notes["lesson"])
                return cls(abstainer, tensors["digests"].view(np.uint64), tensors.get("fingerprints"), head_settings)
        except (KeyError, ValueError, TypeError) as error:
            raise OSError(f"{file} is damaged ({error!r}); copy or download it again") from error
        raise NoTrainingSet(f"the weights of {source} have changed since its {TRAINING_SET} was made")

    @classmethod
    def if_any(cls, source: str | Path) -> "TrainingSet | None":
        try:
            return cls.of_model(source)
        except NoTrainingSet:
            return None


def abstainer_of(source: str | Path) -> Abstainer | None:
    known = TrainingSet.if_any(source)
    return known.abstainer if known else None


def require_abstainer(source: str | Path) -> Abstainer:
    config = read_architecture(source)
    if classification_if_any(config) is None:
        raise ValueError(f"{source} predicts values, which have an interval and no status; drop --abstain")
    try:
        if abstainer := TrainingSet.of_model(source).abstainer:
            return abstainer
        cause = f"{source} has learnt from fewer than {FEWEST_IN_A_MEAN} images"
        cause = f"{source} has seen no defects, so it cannot tell when it is sure" if config.normal_label else cause
    except NoTrainingSet as error:
        cause = str(error)
    raise ValueError(f"{cause}; run `vitkit calibrate MODEL DATA`, or drop --abstain")


def write_published(folder: Path, file: Path, weights: Path) -> None:
    """What a push sends in place of the folder's training set, if anything. `weights` are those that it sends."""
    if abstainer := abstainer_of(folder):
        TrainingSet(abstainer).write(file, weights)


def _abstainer_in(tensors: dict[str, np.ndarray], notes: dict[str, Any], source: str | Path) -> Abstainer | None:
    config = read_architecture(source)
    task, detector = classification_of(config), None
    if "habits.means" in tensors:
        saved: dict[str, Any] = {name: tensors[key][()] for name, key in _DETECTOR.items()}
        detector = OutOfDistribution(task, **saved, leads=tensors.get("habits.leads"))
    vectors = tensors["vectors"].astype(np.float32)
    region: KnownRegion | None = KnownRegion(tensors.get("habits.means", vectors), notes["farthest"])
    if "is_summary" not in tensors and _has_a_row_a_photo(tensors):
        region = _migrated_region(vectors, tensors.get("habits.means"), notes["farthest"], source, task)
    least = tensors.get("least_confidences", np.full(config.num_labels, notes["least_confidence"]))
    return Abstainer(task, region, least, detector) if region else None


# Releases before run format 4 kept each photo's vector at home, and published class means under the same name.


@dataclass(frozen=True, kw_only=True)
class _RegionAroundPhotos(KnownRegion):
    """It answers as it did. Like any region, it is saved and published as its means and radius alone."""

    photos: KnownRegion

    def holds(self, pooled: np.ndarray) -> np.ndarray:
        return self.photos.holds(pooled)


def _has_a_row_a_photo(tensors: dict[str, np.ndarray]) -> bool:
    if len(tensors["digests"]):
        return True
    if "habits.means" in tensors:
        return not np.array_equal(tensors["vectors"], tensors["habits.means"].astype(np.float16))
    return len(tensors["vectors"]) >= _FEWEST_OLD_ROWS


def _migrated_region(
    vectors: np.ndarray, means: np.ndarray | None, radius: float, source: str | Path, task: Classification
) -> KnownRegion | None:
    """Any `means` stay, since two sets of them that differ by one image would give that image away."""
    classes = _answered_classes(vectors, source, task) if means is None else (vectors @ means.T).argmax(1).tolist()
    if (found := ClassMeans.fit(vectors, classes, groups=np.arange(len(vectors)))) is None:
        return None
    region = found.region()
    means = region.means if means is None else means
    return _RegionAroundPhotos(means, max(region.radius, radius), photos=KnownRegion(vectors, radius))


def _answered_classes(vectors: np.ndarray, source: str | Path, task: Classification) -> list[Any]:
    """The vectors were stored with no labels, and without their length, which a final norm makes alike for all."""
    import torch

    model = open_model(source)
    blank = model.outputs(torch.zeros(1, model.config.num_channels, *model.image_processor.output_size)).pooled
    logits = model.plain_logits(torch.from_numpy(vectors) * blank.norm())
    return [()] * len(vectors) if logits is None else task.answers(logits.numpy(), model.config.labels)
