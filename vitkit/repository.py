"""The files of a model repository: finding them, reading them safely, and shipping our code in one."""

import importlib
import json
import shutil
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from transformers.utils import cached_file

SHIPPED = (
    "configuration.py",
    "image_processing.py",
    "image_reading.py",
    "loading.py",
    "losses.py",
    "merging.py",
    "modeling.py",
    "pipelines.py",
    "repository.py",
    "vit.py",
)
_HUB_OPTIONS = "cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token"


def hub_options(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Those of `from_pretrained`'s arguments that say where files come from."""
    return {name: kwargs[name] for name in _HUB_OPTIONS if kwargs.get(name) is not None}


def find_file(source: str | Path, name: str, **hub: Any) -> Path | None:
    """A file of a folder or Hub repository, or None if it has none of that name."""
    if Path(source).is_dir():
        path = Path(source, hub.get("subfolder", ""), name)
        return path if path.is_file() else None
    try:
        found = cached_file(str(source), name, _raise_exceptions_for_missing_entries=False, **hub)
    except (OSError, ValueError) as error:
        raise OSError(
            f"{source} is not a folder, nor a Hub model within reach; check the name, the connection "
            f"and `hf auth login` ({str(error).strip().splitlines()[0]})"
        ) from error
    return Path(found) if found else None


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON ({error}); restore or download it again") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object; restore or download it again")
    return content


def read_config(source: str | Path, **hub: Any) -> dict[str, Any]:
    path = Path(source) if Path(source).is_file() else find_file(source, "config.json", **hub)
    if path is None and not Path(source).is_dir():
        raise OSError(f"{source} is not a folder, nor a Hub model within reach; check the name and the connection")
    if path is None:
        raise OSError(f"found no config.json in {source}; give a model's folder or Hub id")
    return read_json(path)


def read_weights(source: str | Path, allow_pickle: bool, variant: str | None, **hub: Any) -> dict[str, torch.Tensor]:
    """Every tensor of a checkpoint, sharded or not."""
    for stem, suffix in ("model", "safetensors"), ("pytorch_model", "bin"):
        tag = f".{variant}" if variant else ""
        whole = find_file(source, f"{stem}{tag}.{suffix}", **hub)
        index = None if whole else find_file(source, f"{stem}.{suffix}.index{tag}.json", **hub)
        if not (whole or index):
            continue
        if suffix == "bin" and not allow_pickle:
            raise ValueError(
                f"{source} has only pickled weights (pytorch_model.bin), not safetensors; if you trust it, "
                "pass use_safetensors=False in Python or --allow-pickle to `vitkit train`"
            )
        shards = sorted(set(read_json(index)["weight_map"].values())) if index else [f"{stem}{tag}.{suffix}"]
        state: dict[str, torch.Tensor] = {}
        for shard in shards:
            path = whole or find_file(source, shard, **hub)
            if path is None:
                raise OSError(f"{source} lacks the weight file {shard}; copy or download the model again")
            try:
                if suffix == "bin":
                    state |= torch.load(path, "cpu", weights_only=True)
                else:  # Not mapped: a tensor that is converted or packed must give its memory back.
                    state |= load_file(path, backend="pread")
            except (SafetensorError, RuntimeError, EOFError) as error:
                raise OSError(f"{path} is truncated or damaged ({error}); copy or download it again") from error
        return state
    raise OSError(f"found no model.safetensors in {source}; give the folder of a saved model")


def ship_code(folder: Path, overwrite: bool = True) -> None:
    """Copy the code that `trust_remote_code` runs next to the weights."""
    for name in SHIPPED:
        ours, theirs = Path(__file__).with_name(name), folder / name
        if not theirs.exists() or (overwrite and not ours.samefile(theirs)):
            shutil.copyfile(ours, theirs)


def importers() -> ModuleType:
    """The one seam from shipped code to the installed package, for other libraries' checkpoints."""
    try:
        return importlib.import_module("vitkit.checkpoints.importing")
    except ImportError as error:
        raise ImportError("this checkpoint was not saved by vitkit; install vitkit to convert it") from error
