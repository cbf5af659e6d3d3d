"""What to do about drift, as a command that can be pasted."""

import os
import shlex
from pathlib import Path
from typing import Any

from ..support.text import printable

_CAUSE = (
    "taken together, these photos are unlike the training photos, so the model may be wrong more often than its score "
    "says"
)


def program() -> str:
    return os.environ.get("VITKIT_COMMAND", "vitkit")  # ./run, in a checkout


def drift_advice(model: str | Path, photos: Any) -> str:
    """Only a model's own folder says what it was trained on."""
    from ..formats.opening import read_architecture
    from ..heads.tasks import SINGLE_LABEL, classification_if_any
    from ..repository import expanded, read_json
    from ..support.ownership import RUN_FILE

    file, config = Path(expanded(model), RUN_FILE), read_architecture(model)
    record = read_json(file) if file.is_file() else {}
    settings = record.get("settings", {})
    old = _paths(settings.get("data")) or ["OLD-PHOTOS"]
    flags = ["--output", "adapted"]
    if old != ["OLD-PHOTOS"] and settings.get("method") == "head" and not settings.get("teacher"):
        flags = ["--settings", *_paths(file), *flags]  # It has the backbone, and how the data was read.
    can_adapt = classification_if_any(config) is SINGLE_LABEL and not config.normal_label
    if not can_adapt or record.get("results", {}).get("adapted_to"):
        return f"{_CAUSE}; label a few of each class, and train on both: {_train(*old, 'NEW-LABELLED-PHOTOS', *flags)}"
    folders = _paths(photos)
    new = folders[0] if len(folders) == 1 and Path(folders[0]).is_dir() else "NEW-PHOTOS"
    command = _train(*old, "--unlabelled", new, *flags)
    return f"{_CAUSE}. A few labels of each class help most; with none, adapt it: {command}"


def _train(*words: str) -> str:
    return printable(shlex.join([program(), "train", *words]))


def _paths(given: Any) -> list[str]:
    """None, unless all of them are paths that exist."""
    each = given if isinstance(given, list | tuple) else [given]
    are_there = all(isinstance(path, str | Path) and os.path.exists(path) for path in each)  # noqa: PTH110  (never raises)
    return [f"./{path}" if str(path).startswith("-") else str(path) for path in each] if are_there else []
