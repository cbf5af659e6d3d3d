"""Which files of a folder or Hub repository vitkit wrote. It replaces and deletes no others."""

import hashlib
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from .repository import ADAPTER_CONFIG, ADAPTER_WEIGHTS, SHIPPED

RECEIPT = ".vitkit.json"  # {"files": {name: SHA-256}}, left with whatever vitkit writes
CARD = "README.md"
LICENCE = "LICENSE"
CONFUSION_CHART, CURVES_CHART = "confusion_matrix.png", "learning_curves.png"
SEARCH_RECORD, INT8_GRAPH = "optimized.json", "model.onnx"
TRAINING_SET = "training_set.safetensors"
RUN_FILE = "run.json"
NEXT_RUN_FILE = "next-run.json"  # a run's record, while the folder still holds the model of an earlier one
MODEL_FILES = "config.json", "preprocessor_config.json", "model.safetensors", *SHIPPED
WEIGHTS = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors|model\.safetensors\.index\.json")
CHECKPOINT = re.compile(r"checkpoint-\d+")
_CARD_SIGNS = b"It was trained with vitkit", b"`vitkit optimize` chose"
_NOT_IN_SECOND_RELEASE = {"architecture.py", "framing.py", "nesting.py", "network.py"}
_NOT_IN_FIRST_RELEASE = {"adapters.py", "checkpoint.py", "compatibility.py", "pooling.py", "pretrained.py", "task.py"}

Reader = Callable[[str], bytes]


def owned_in_folder(folder: Path) -> set[str]:
    """A file that was changed after vitkit wrote it, such as an edited card, is the user's."""
    names = {entry.name for entry in folder.iterdir()} if folder.is_dir() else set()
    files = {name for name in names if (folder / name).is_file()}

    def read(name: str) -> bytes:
        return (folder / name).read_bytes()

    owned = _recognised(files, read)
    receipt = _receipt(files, read)
    owned |= {name for name in receipt.keys() - owned if receipt[name] == digest(folder / name)}
    if owned & {RUN_FILE, NEXT_RUN_FILE}:
        owned |= set(filter(CHECKPOINT.fullmatch, names))
    return owned


def owned_in_repository(names: Collection[str], read: Reader) -> set[str]:
    return _recognised(names, read) | _receipt(names, read).keys()


def model_files(source: str | Path) -> Iterator[Path]:
    """The files that make up the model, if it is a local one."""
    folder = Path(source)
    if folder.is_dir():
        names = {
            *MODEL_FILES,
            CARD,
            RUN_FILE,
            TRAINING_SET,
            RECEIPT,
            ADAPTER_CONFIG,
            ADAPTER_WEIGHTS,
            "pytorch_model.bin",
        }
        if (folder / SEARCH_RECORD).exists():
            names |= {SEARCH_RECORD, INT8_GRAPH}
        yield from (file for file in folder.iterdir() if file.name in names or WEIGHTS.fullmatch(file.name))


def receipt_for(files: Iterable[Path]) -> bytes:
    listed = {file.name: digest(file) for file in sorted(files) if file.is_file() and file.name != RECEIPT}
    return (json.dumps({"files": listed}, indent=2) + "\n").encode()


def digest(file: Path) -> str:
    with file.open("rb") as handle:
        return hashlib.file_digest(handle, "sha256").hexdigest()


def is_our_card(content: bytes) -> bool:
    return any(sign in content for sign in _CARD_SIGNS)


def _receipt(names: Collection[str], read: Reader) -> dict[str, str]:
    listed = _json(RECEIPT, names, read).get("files")
    return {name: listed[name] for name in names if name in listed} if isinstance(listed, dict) else {}


def _recognised(names: Collection[str], read: Reader) -> set[str]:
    """By content, since `save_pretrained` leaves no receipt, and nor did the first release."""
    owned = {RECEIPT}
    config = _json("config.json", names, read)
    if config.get("model_type") == "vitkit":
        owned |= {*MODEL_FILES, TRAINING_SET, *filter(WEIGHTS.fullmatch, names)}
        if "configuration.ViTConfig" in str(config.get("auto_map")):
            owned -= _NOT_IN_FIRST_RELEASE
        if "modeling.py" in names and b"from .network import" not in read("modeling.py"):
            owned -= _NOT_IN_SECOND_RELEASE
    for record in RUN_FILE, NEXT_RUN_FILE:
        if _json(record, names, read).keys() >= {"format_version", "settings", "data"}:
            owned.add(record)
    if RECEIPT not in names:
        if CARD in names and is_our_card(read(CARD)):
            owned |= {CARD, CONFUSION_CHART, CURVES_CHART}
        search = _json(SEARCH_RECORD, names, read)
        if "candidates" in search:
            owned |= {SEARCH_RECORD, INT8_GRAPH} if search.get("precision") == "int8" else {SEARCH_RECORD}
    return owned.intersection(names)


def _json(name: str, names: Collection[str], read: Reader) -> dict[str, Any]:
    """Empty unless the file is there and holds an object; anything else is not ours."""
    try:
        content = json.loads(read(name)) if name in names else None
    except (ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}
