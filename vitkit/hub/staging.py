"""The files of a push: the model's own, with no record of any one photo and no local name."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from PIL import Image
from safetensors import safe_open
from safetensors.torch import save_file

from ..architecture import PRECISION_KEY
from ..preprocessor import PROCESSOR_FILE
from ..repository import ADAPTER_CONFIG, ADAPTER_WEIGHTS, expanded, has_weights, read_json, read_tensors
from ..support.outputs import write_json
from ..support.ownership import (
    CARD,
    CONFUSION_CHART,
    CURVES_CHART,
    INT8_GRAPH,
    LICENCE,
    RECEIPT,
    SEARCH_RECORD,
    TRAINING_SET,
    receipt_for_names,
)
from .card import for_repository
from .card_text import read_card
from .refresh import is_vitkit_model, write_fresh_files
from .scores import copy_scores

_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_LOADED_FROM = "_name_or_path", "name_or_path"

WriteSummary = Callable[[Path, Path, Path], None]  # `inference.training_set.write_published`


def stage(folder: Path, repo: str, scratch: Path, write_summary: WriteSummary) -> dict[str, Path]:
    """By their names in the repository. Those that differ from the folder's are written in `scratch`."""
    scratch.mkdir()
    if (folder / "config.json").exists() and is_vitkit_model(folder):
        write_fresh_files(folder, scratch)
    _write_settings(folder, repo, scratch)
    if (card := read_card(folder)) is not None:
        (scratch / CARD).write_text(for_repository(card, repo, folder), "utf-8")
    for name in CONFUSION_CHART, CURVES_CHART:
        if (folder / name).exists():
            with Image.open(folder / name) as chart:
                chart.save(scratch / name)  # Without its text and EXIF.
    files = {name: folder / name for name in _unchanged_names(folder) if (folder / name).is_file()}
    files |= {name: _without_notes(folder / name, scratch / name) for name in _weight_names(folder)}
    if _WHOLE in files:
        write_summary(folder, scratch / TRAINING_SET, files[_WHOLE])
    copy_scores(folder, scratch)
    return files | {file.name: file for file in scratch.iterdir()}


def with_receipt(files: dict[str, Path], scratch: Path) -> dict[str, Path]:
    (scratch / RECEIPT).write_bytes(receipt_for_names(files))
    return files | {RECEIPT: scratch / RECEIPT}


def require_portable(folder: Path) -> None:
    if not (folder / ADAPTER_CONFIG).exists() or has_weights(folder):
        return
    base = read_json(folder / ADAPTER_CONFIG)["base_model_name_or_path"]
    if Path(expanded(base)).exists():
        raise ValueError(
            f"{folder / ADAPTER_CONFIG} names the local model {base}, which nobody else could load; push that, and "
            "give its Hub id as base_model_name_or_path, or copy its files beside the adapter"
        )


def _write_settings(folder: Path, repo: str, scratch: Path) -> None:
    for name in "config.json", PROCESSOR_FILE:
        file = scratch / name if (scratch / name).exists() else folder / name
        if file.exists():
            write_json(scratch / name, json.loads(file.read_bytes(), object_hook=_without_origin))
    if (folder / ADAPTER_CONFIG).exists():
        adapter = read_json(folder / ADAPTER_CONFIG)
        if adapter.get("auto_mapping"):  # Its module may be named after a local folder.
            adapter["auto_mapping"]["parent_library"] = "vitkit.modeling"
        if has_weights(folder):
            adapter |= {"base_model_name_or_path": repo, "revision": None}
        write_json(scratch / ADAPTER_CONFIG, adapter)


def _without_origin(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name not in _LOADED_FROM}


def _unchanged_names(folder: Path) -> list[str]:
    """An exported model.onnx is not the model's own, and holds its local card."""
    config = read_json(folder / "config.json") if (folder / "config.json").exists() else {}
    names = [LICENCE]
    if not (folder / _WHOLE).exists():
        names.append(_INDEX)
    if PRECISION_KEY in config:
        names.append(SEARCH_RECORD)
    if config.get(PRECISION_KEY) == "int8":
        names.append(INT8_GRAPH)
    return names


def _weight_names(folder: Path) -> set[str]:
    """Those that loading reads."""
    names = {ADAPTER_WEIGHTS} if (folder / ADAPTER_CONFIG).exists() else set()
    if (folder / _WHOLE).exists():
        return names | {_WHOLE}
    if (folder / _INDEX).exists():
        names |= set(read_json(folder / _INDEX)["weight_map"].values())
    if outside := sorted(name for name in names if Path(name).name != name):
        raise ValueError(f"{folder / _INDEX} names {outside[0]}, which is not beside it; save the model again")
    return names


def _without_notes(weights: Path, copy: Path) -> Path:
    """Other tools note paths and names in the header. Our own files go as they are."""
    with safe_open(weights, "pt") as file:
        notes = file.metadata() or {}
    if notes.keys() <= {"format"}:
        return weights
    save_file(read_tensors(weights), copy, metadata={"format": "pt"})
    return copy
