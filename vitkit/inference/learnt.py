"""Which of some images a model has learnt from, as those very files or as copies."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from ..data.audit import audit
from ..data.duplicates.fingerprints import are_copies, fingerprints_of
from ..data.duplicates.sketches import Sketch
from ..data.options import ReadOptions
from ..data.sources import load_data
from ..repository import expanded, read_json
from ..support.global_state import logging_off
from ..support.ownership import RUN_FILE
from .training_set import TrainingSet


def learnt_digests(source: str, known: TrainingSet | None, sketches: Mapping[int, Sketch]) -> np.ndarray | None:
    """Those of the model's training images, and of any copies of them among the `sketches`. None if it cannot tell."""
    record = Path(expanded(source), RUN_FILE)
    settings = read_json(record).get("settings", {}) if record.is_file() else {}
    if known is None or not known.knows_images:
        return np.empty(0, np.uint64) if settings.get("method") == "zero-shot" else None
    originals = _from_the_data(settings, known) if known.fingerprints is None else known.fingerprints
    digests = np.array(list(sketches), np.uint64)
    return np.union1d(known.digests, digests[are_copies(list(sketches.values()), originals)])


def _from_the_data(settings: dict, known: TrainingSet) -> np.ndarray:
    """A training set of model format 2 has no fingerprints. Its photos may still lie where the run found them."""
    data, sketches = settings.get("data") or [], {}
    if data and all(Path(each).exists() for each in ([data] if isinstance(data, str) else data)):
        with suppress(OSError, ValueError), logging_off():
            found = load_data(data, ReadOptions(**settings.get("reading", {})))
            found.splits = {"train": found.splits["train"]} if "train" in found.splits else found.splits
            sketches = audit(found, with_sketches=True).sketches
    return fingerprints_of([sketches[digest] for digest in known.digests.tolist() if digest in sketches])
