"""What the page for trying a model says about it. A server or the visitor's own browser gives the answers."""

import json
import re
from pathlib import Path
from typing import Any

from ..architecture import PRECISION_KEY, Architecture, Task
from ..data.files import IMAGE_SUFFIXES, LITTER
from ..repository import ADAPTER_CONFIG, TRAINING_SET, find_file, read_config, read_json, read_tensors
from ..support.answers import USUAL_TOP_K
from ..support.image_files import UNSUPPORTED_SUFFIXES
from ..support.ownership import CARD, RUN_FILE, SEARCH_RECORD, digest
from ..support.score_notes import score_notes

_SCORED_ON = {
    "cross-validation": "{} training photos, each scored by a fit that had not seen it",
    "held out": "{} photos held out from its training data",
    "validation": "{} validation photos",
}
# By the `judged_on` of optimized.json
_JUDGING_PHOTOS = {
    "new": "The model had not learnt from them.",
    "left out": "This is an estimate: they include training photos, each judged by a fit that had not seen it.",
    "learnt": "The model had learnt from them, so this flatters it.",
    "unknown": "If the model had learnt from them, which is not known, this flatters it.",
}
# As hub/card.md.jinja writes them.
_CARD_RESULTS = re.compile(
    r"^## Results\s+(?P<opening>By cross-validation on|On) (?P<count>\d+) \w+ images(?P<held_out>, held out)?.*\s+"
    r"(?:\|.*\n)*?\| Accuracy[^|]*\| (?P<accuracy>[\d.]+)% \(95% interval (?P<low>[\d.]+)% to (?P<high>[\d.]+)%\).*\n"
    r"(?:\|.*\n)*(?P<notes>(?:[^!#\n].*\n|\n)*)",
    re.MULTILINE,
)


def describe(source: str | Path, name: str) -> dict[str, Any]:
    """The `content` of `trying.html.jinja`. It holds no path, since the page may be published."""
    architecture, thresholds = _labelled(source), find_file(source, TRAINING_SET)
    was_changed = thresholds is not None and not _belongs_to(thresholds, source)
    return {
        "name": name,
        "labels": architecture.labels,
        "task": architecture.task.value,
        "multi_label": architecture.task is Task.MULTI_LABEL,
        "can_abstain": thresholds is not None and not was_changed,
        "score": None if was_changed else _optimized_score(source) or _recorded_score(source) or _card_score(source),
        "top_k": USUAL_TOP_K,
        "suffixes": sorted(IMAGE_SUFFIXES | UNSUPPORTED_SUFFIXES),
        "litter": sorted(LITTER),
    }


def _belongs_to(thresholds: Path, source: str | Path) -> bool:
    """If not, the weights were trained further, and the recorded score is that of the earlier ones too."""
    weights = find_file(source, "model.safetensors")
    if weights is None or find_file(source, ADAPTER_CONFIG):
        return False
    return json.loads(read_tensors(thresholds)["notes"].numpy().tobytes())["weights"] == digest(weights)


def _labelled(source: str | Path) -> Architecture:
    """An architecture with the model's labels and task. An ordinary folder needs no transformers for that."""
    config = _own_config(source)
    if config.get("model_type") != "vitkit" or "id2label" not in config:
        from ..weights import Checkpoint

        return Checkpoint.find(source).changed_config({})[0]
    architecture = Architecture()
    architecture.id2label = {int(index): label for index, label in config["id2label"].items()}
    architecture.num_labels, architecture.problem_type = len(architecture.id2label), config.get("problem_type")
    return architecture


def _own_config(source: str | Path) -> dict[str, Any]:
    """Beside an adapter, config.json is that of its base."""
    return read_config(source) if find_file(source, ADAPTER_CONFIG) is None else {}


def _optimized_score(source: str | Path) -> dict[str, Any] | None:
    """Saving a model again takes the precision out of its config, and may leave the record of the search behind."""
    file = find_file(source, SEARCH_RECORD) if PRECISION_KEY in _own_config(source) else None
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
    from scipy.stats import binomtest  # Slow to import.

    interval = binomtest(round(measured["accuracy"] * count), count).proportion_ci(method="wilson")
    return basis | {"accuracy": measured["accuracy"], "interval": [float(end) for end in interval]}


def _recorded_score(source: str | Path) -> dict[str, Any] | None:
    file = find_file(source, RUN_FILE)
    results = (read_json(file).get("results") or {}) if file else {}
    if not results.keys() >= {"accuracy", "accuracy_interval", "count"}:
        return None
    return {
        "accuracy": results["accuracy"],
        "interval": results["accuracy_interval"],
        "scored_on": _SCORED_ON[results.get("scored_by", "validation")].format(f"{results['count']:,}"),
        "notes": score_notes(results),
    }


def _card_score(source: str | Path) -> dict[str, Any] | None:
    """run.json is never pushed, so a model on the Hub has only its card."""
    file = find_file(source, CARD)
    found = _CARD_RESULTS.search(file.read_text("utf-8", "replace")) if file else None
    if found is None:
        return None
    scored_by = "cross-validation" if found["opening"] != "On" else "held out" if found["held_out"] else "validation"
    return {
        "accuracy": float(found["accuracy"]) / 100,
        "interval": [float(found["low"]) / 100, float(found["high"]) / 100],
        "scored_on": _SCORED_ON[scored_by].format(f"{int(found['count']):,}"),
        "notes": [re.sub(r"\\(.)", r"\1", line) for line in found["notes"].splitlines() if line],
    }
