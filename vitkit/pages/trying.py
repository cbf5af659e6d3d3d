"""What the page for trying a model says about it. A server or the visitor's own browser gives the answers."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..architecture import PRECISION_KEY, problem_type_of
from ..data.files import IMAGE_SUFFIXES, LITTER
from ..formats.opening import read_architecture
from ..heads.tasks import MULTI_LABEL, classification_if_any
from ..hub.scores import StoredScores
from ..repository import ADAPTER_CONFIG, TRAINING_SET, find_file, read_config, read_json, read_tensors
from ..results.scores import wilson_interval
from ..support.answers import USUAL_TOP_K
from ..support.image_files import UNSUPPORTED_SUFFIXES
from ..support.ownership import SEARCH_RECORD, was_trained_further

# By the `judged_on` of optimized.json
_JUDGING_PHOTOS = {
    "new": "The model had not learnt from them.",
    "left out": "This is an estimate: they include training photos, each judged by a fit that had not seen it.",
    "learnt": "The model had learnt from them, so this flatters it.",
    "unknown": "If the model had learnt from them, which is not known, this flatters it.",
}


def describe_model(source: str | Path, name: str) -> dict[str, Any]:
    """The `content` of `trying.html.jinja`. It holds no path, since the page may be published."""
    architecture, was_changed = read_architecture(source), was_trained_further(source)
    thresholds = find_file(source, TRAINING_SET)
    return {
        "name": name,
        "labels": architecture.labels,
        "task": problem_type_of(architecture).value,
        "multi_label": classification_if_any(architecture) is MULTI_LABEL,
        "can_abstain": thresholds is not None and "vectors" in read_tensors(thresholds) and not was_changed,
        "has_interval": architecture.quantity is not None,
        "has_patch_scores": bool(architecture.patch_blocks),
        "score": None if was_changed else _optimized_score(source) or _stored_score(source),
        "top_k": USUAL_TOP_K,
        "suffixes": sorted(IMAGE_SUFFIXES | UNSUPPORTED_SUFFIXES),
        "litter": sorted(LITTER),
    }


def _optimized_score(source: str | Path) -> dict[str, Any] | None:
    """Saving a model again takes the precision out of its config, and may leave the record of the search behind."""
    is_optimized = not find_file(source, ADAPTER_CONFIG) and PRECISION_KEY in read_config(source)
    file = find_file(source, SEARCH_RECORD) if is_optimized else None
    if file is None:
        return None
    search = read_json(file)
    measured = next(each.get("overall") for each in search["candidates"] if each["name"] == search["chosen"])
    if measured is None:  # An older record lacks it.
        return None
    count = measured["count"]
    basis = {
        "scored_on": f"the {count:,} photos that chose this variant of the model",
        "notes": [_JUDGING_PHOTOS[search.get("judged_on", "unknown")]],
    }
    if "accuracy" not in measured:  # The photos had no labels.
        return basis | {"changed": measured["changed"] / 100}
    interval = wilson_interval(measured["accuracy"] * count, count)
    return basis | {"accuracy": measured["accuracy"], "accuracy_interval": interval}


def _stored_score(source: str | Path) -> dict[str, Any] | None:
    scores = StoredScores.of_model(source)
    return asdict(scores) if scores else None
