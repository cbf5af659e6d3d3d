"""Which files of a folder vitkit wrote. It replaces and deletes no others."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ..preprocessor import PROCESSOR_FILE
from ..repository import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    GIT_IGNORE,
    NOT_FOR_THE_HUB,
    SHIPPED,
    expanded,
    find_file,
    is_our_code,
    read_tensors,
)
from ..repository import TRAINING_SET as TRAINING_SET
from .digests import digest

RECEIPT = ".vitkit.json"  # {"files": {name: SHA-256}}, left with whatever vitkit writes
CARD = "README.md"
LICENCE = "LICENSE"
CONFUSION_CHART, CURVES_CHART = "confusion_matrix.png", "learning_curves.png"
SEARCH_RECORD, INT8_GRAPH = "optimized.json", "model.onnx"
GRAPH_FOLDER = "onnx"  # where transformers.js looks; it is owned, and replaced, as a whole
SCORES_FILE = "vitkit_scores.json"
RUN_FILE = "run.json"
NEXT_RUN_FILE = "next-run.json"  # a run's record, while the folder still holds the model of an earlier one
JOB_RECORD = ".vitkit-job.json"  # marks the folder of a large job
MODEL_FILES = "config.json", PROCESSOR_FILE, "model.safetensors", *SHIPPED
WEIGHTS = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors|model\.safetensors\.index\.json")
CHECKPOINT = re.compile(r"checkpoint-\d+")
_CARD_MARKS = b"It was trained with vitkit", b"`vitkit optimize` chose"


def owned_in_folder(folder: Path) -> set[str]:
    """A file that was changed after vitkit wrote it, such as an edited card, is the user's."""
    names = {entry.name for entry in folder.iterdir()} if folder.is_dir() else set()
    files = {name for name in names if (folder / name).is_file()}
    owned = _recognised(folder, files)
    receipt = read_receipt(folder / RECEIPT)
    owned |= {name for name in (receipt.keys() & files) - owned if receipt[name] == digest(folder / name)}
    graphs = _by_name([folder / GRAPH_FOLDER])
    if graphs and all(file.is_file() and receipt.get(name) == digest(file) for name, file in graphs.items()):
        owned.add(GRAPH_FOLDER)
    if owned & {RUN_FILE, NEXT_RUN_FILE}:
        owned |= set(filter(CHECKPOINT.fullmatch, names))
    return owned


def model_files(source: str | Path) -> Iterator[Path]:
    """The files that make up the model, if it is a local one."""
    folder = Path(expanded(source))
    if folder.is_dir():
        names = {*MODEL_FILES, CARD, RUN_FILE, TRAINING_SET, RECEIPT}
        names |= {ADAPTER_CONFIG, ADAPTER_WEIGHTS, "pytorch_model.bin"}
        if (folder / SEARCH_RECORD).exists():
            names |= {SEARCH_RECORD, INT8_GRAPH}
        yield from (file for file in folder.iterdir() if file.name in names or WEIGHTS.fullmatch(file.name))


def receipt_for(files: Iterable[Path]) -> bytes:
    return receipt_for_names(
        {name: file for name, file in _by_name(files).items() if file.is_file() and name != RECEIPT}
    )


def _by_name(entries: Iterable[Path]) -> dict[str, Path]:
    """With what the folder of graphs holds in its place."""
    named = {entry.name: entry for entry in entries if entry.exists()}
    if GRAPH_FOLDER in named and named[GRAPH_FOLDER].is_dir():
        named |= {f"{GRAPH_FOLDER}/{entry.name}": entry for entry in named.pop(GRAPH_FOLDER).iterdir()}
    return named


def receipt_for_names(files: dict[str, Path]) -> bytes:
    listed = {name: digest(files[name]) for name in sorted(files)}
    return (json.dumps({"files": listed}, indent=2) + "\n").encode()


def read_receipt(file: Path) -> dict[str, str]:
    listed = _json(file).get("files")
    return listed if isinstance(listed, dict) else {}


def was_trained_further(source: str | Path) -> bool:
    """Then the thresholds and scores beside the weights are those of earlier ones."""
    thresholds = find_file(source, TRAINING_SET)
    if thresholds is None:
        return False
    weights = find_file(source, "model.safetensors")
    if weights is None or find_file(source, ADAPTER_CONFIG):
        return True
    return json.loads(read_tensors(thresholds, as_arrays=True)["notes"].tobytes())["weights"] != digest(weights)


def is_our_card(content: bytes) -> bool:
    return any(mark in content for mark in _CARD_MARKS)


def _recognised(folder: Path, names: set[str]) -> set[str]:
    """By content, since `save_pretrained` leaves no receipt, and nor did the first release."""
    owned = {RECEIPT, SCORES_FILE}
    if _json(folder / "config.json").get("model_type") == "vitkit":
        owned |= {"config.json", PROCESSOR_FILE, TRAINING_SET, *filter(WEIGHTS.fullmatch, names)}
        owned |= {name for name in names if is_our_code(folder / name)}
    for record in RUN_FILE, NEXT_RUN_FILE:
        if _json(folder / record).keys() >= {"format_version", "settings", "data"}:
            owned.add(record)
    if GIT_IGNORE in names and (folder / GIT_IGNORE).read_bytes() == NOT_FOR_THE_HUB:
        owned.add(GIT_IGNORE)
    if RECEIPT not in names:
        if CARD in names and is_our_card((folder / CARD).read_bytes()):
            owned |= {CARD, CONFUSION_CHART, CURVES_CHART}
        search = _json(folder / SEARCH_RECORD)
        if "candidates" in search:
            owned |= {SEARCH_RECORD, INT8_GRAPH} if search.get("precision") == "int8" else {SEARCH_RECORD}
    return owned & names


def _json(file: Path) -> dict[str, Any]:
    """Empty unless the file is there and holds an object; anything else is not ours."""
    try:
        content = json.loads(file.read_bytes()) if file.is_file() else None
    except (ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}
