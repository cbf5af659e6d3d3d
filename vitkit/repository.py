"""The files of a model repository: finding them, reading them safely, and shipping our code in one."""

import inspect
import json
import os
import shutil
from pathlib import Path
from pickle import UnpicklingError
from typing import Any, Protocol

import torch
from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, GatedRepoError, LocalEntryNotFoundError
from safetensors import SafetensorError
from safetensors.torch import load_file

from .nesting import DEEPEST, require_shallow

SHIPPED = (
    "architecture.py",
    "compatibility.py",
    "configuration.py",
    "framing.py",
    "image_processing.py",
    "image_reading.py",
    "modeling.py",
    "nesting.py",
    "network.py",
    "pipelines.py",
    "pretrained.py",
    "repository.py",
    "vit.py",
    "weights.py",
)
# A shipped file is known by its first line. When one changes, its old one goes here.
_EARLIER_TITLES = {"losses.py": (b"The loss that a classifier's labels call for.",)}
TRAINING_SET = "training_set.safetensors"
GIT_IGNORE = ".gitignore"
# Trainer uploads its whole output folder, except what this file lists.
NOT_FOR_THE_HUB = (
    f"# Written by vitkit: records of single photos, and local paths.\n/{TRAINING_SET}\n/run.json\n".encode()
)
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
HUB_OPTIONS = "cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token"
_MOST_JSON_BYTES = 2**26
State = dict[str, torch.Tensor]


class Converters(Protocol):
    """Reads other libraries' checkpoints. Saved models do not carry this code; the package hands it over."""

    def convert_config(self, config: dict[str, Any], source: str | Path) -> dict[str, Any]: ...

    def convert_weights(self, state: State, config: dict[str, Any], source: str | Path) -> State: ...

    def convert_preprocessing(self, settings: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]: ...


class NeedsVitkit(ImportError):
    """A file of another library's format, met by the code of a saved model."""


_converters: Converters | None = None


def set_converters(converters: Converters) -> None:
    global _converters
    _converters = converters


def converters_for(source: str | Path) -> Converters:
    if _converters is None:
        raise NeedsVitkit(f"{source} was not saved by vitkit; load it with the classes of the vitkit package")
    return _converters


def hub_options(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Those of `from_pretrained`'s arguments that say where files come from."""
    return {name: kwargs[name] for name in HUB_OPTIONS if kwargs.get(name) is not None}


def expanded(source: str | Path) -> str:
    """A Hub id as it is, and a path with its `~` spelled out."""
    return os.path.expanduser(source)  # noqa: PTH111  (never raises, and keeps a leading ./)


def find_file(source: str | Path, name: str, **hub: Any) -> Path | None:
    """A file of a folder or Hub repository, or None if it has none of that name."""
    source = expanded(source)
    if Path(source).is_dir():
        path = Path(source, hub.get("subfolder", ""), name)
        return path if path.is_file() else None
    try:
        return Path(hf_hub_download(source, name, **hub))
    except LocalEntryNotFoundError as error:  # Raised for an outage too, and for a mirror's bare 404.
        is_offline = hub.get("local_files_only") or constants.HF_HUB_OFFLINE  # Then the cache is all that there is.
        if is_offline or status_of(error.__cause__) == 404 or _was_absent(source, name, hub):
            return None
        raise OSError(_download_fault(source, name, error.__cause__ or error)) from error
    except EntryNotFoundError:
        return None
    except Exception as error:
        if not (isinstance(error, OSError | ValueError) or is_lost_connection(error)):
            raise
        raise OSError(_download_fault(source, name, error)) from error


def _was_absent(repo: str, name: str, hub: dict[str, Any]) -> bool:
    """Whether the cache remembers a 404 for the file, in the revision that it holds."""
    path = Path(hub.get("subfolder", ""), name).as_posix()
    cached = try_to_load_from_cache(repo, path, hub.get("cache_dir"), hub.get("revision"))
    return cached is not None and not isinstance(cached, str)


def _download_fault(source: str, name: str, error: BaseException) -> str:
    status = status_of(error)
    said = getattr(error, "server_message", None) or str(error).strip().partition("\n")[0]
    if isinstance(error, GatedRepoError):
        return f"{source} is gated ({said}); ask for access at {constants.ENDPOINT}/{source}, and run `hf auth login`"
    if status not in (None, 401, 404):
        cure = "try again later, or set HF_HUB_OFFLINE=1 if the model is in the cache"
        return f"the Hub answered {status} for {name} of {source} ({said}); {cure}"
    return (
        f"{source} is not a folder, nor a Hub model within reach ({said}); check the name, the connection "
        "and `hf auth login`, or set HF_HUB_OFFLINE=1 if the model is in the cache"
    )


def status_of(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def is_lost_connection(error: BaseException) -> bool:
    """The Hub client's HTTP library differs between its versions, so its errors are known by name."""
    return any(kind.__name__ in ("TransportError", "ConnectionError") for kind in type(error).__mro__)


def read_json(path: Path) -> dict[str, Any]:
    if path.stat().st_size > _MOST_JSON_BYTES:
        raise ValueError(f"{path} is past the limit of {_MOST_JSON_BYTES // 2**20} MiB for settings; restore it")
    try:
        content = json.loads(path.read_bytes())
        require_shallow(content)
    except RecursionError:
        raise ValueError(f"{path} is nested more than {DEEPEST} deep; restore or download it again") from None
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON ({error}); restore or download it again") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object; restore or download it again")
    return content


def read_config(source: str | Path, **hub: Any) -> dict[str, Any]:
    source = expanded(source)
    path = Path(source) if Path(source).is_file() else find_file(source, "config.json", **hub)
    if path is None and not Path(source).is_dir():
        raise OSError(f"{source} is not a folder, nor a Hub model within reach; check the name and the connection")
    if path is None:
        raise OSError(f"found no config.json in {source}; give a model's folder or Hub id")
    return read_json(path)


def has_weights(source: str | Path, **hub: Any) -> bool:
    """Whether a model's safetensors are there."""
    return any(find_file(source, name, **hub) for name in ("model.safetensors", "model.safetensors.index.json"))


def read_weights(source: str | Path, allow_pickle: bool, variant: str | None, **hub: Any) -> State:
    """Every tensor of a checkpoint, sharded or not."""
    tag = f".{variant}" if variant else ""
    for stem, suffix in ("model", "safetensors"), ("pytorch_model", "bin"):
        whole = find_file(source, f"{stem}{tag}.{suffix}", **hub)
        index = None if whole else find_file(source, f"{stem}.{suffix}.index{tag}.json", **hub)
        if (whole or index) and suffix == "bin" and not allow_pickle:
            raise ValueError(
                f"{source} has only pickled weights (pytorch_model.bin), not safetensors; if you trust it, "
                "pass use_safetensors=False in Python or --allow-pickle to `vitkit train`"
            )
        if whole:
            return read_tensors(whole)
        if index:
            return _read_shards(source, index, **hub)
    raise OSError(f"found no model.safetensors in {source}; give the folder of a saved model")


def _read_shards(source: str | Path, index: Path, **hub: Any) -> State:
    state: State = {}
    for shard in sorted(set(read_json(index)["weight_map"].values())):
        path = find_file(source, shard, **hub)
        if path is None:
            raise OSError(f"{source} lacks the weight file {shard}; copy or download the model again")
        state |= read_tensors(path, pickled=".bin." in index.name)
    return state


def read_tensors(path: Path, pickled: bool | None = None) -> State:
    """By default, the name tells whether the file is a pickle."""
    if pickled is None:
        pickled = path.suffix == ".bin"
    try:
        return torch.load(path, "cpu", weights_only=True) if pickled else _read_safetensors(path)
    except (SafetensorError, UnpicklingError, RuntimeError, EOFError) as error:
        raise OSError(f"{path} is truncated or damaged ({error}); copy or download it again") from error


def _read_safetensors(path: Path) -> State:
    """Unmapped where safetensors can (from 0.8), so that a tensor that is converted or packed frees its memory."""
    if "backend" in inspect.signature(load_file).parameters:
        return load_file(path, backend="pread")
    return load_file(path)


def is_our_code(file: Path) -> bool:
    """Whether a file with a shipped name is that file, of this release or an earlier one."""
    titles = _title(Path(__file__).with_name(file.name)), *_EARLIER_TITLES.get(file.name, ())
    return file.is_file() and _title(file) in titles


def _title(file: Path) -> bytes:
    with file.open("rb") as code:
        return code.readline(1000).strip().strip(b'"')


def files_in_the_way(folder: Path) -> list[str]:
    """The user's own files that saving a model here would replace. An empty one is what a killed save leaves."""
    present = [
        name for name in (*SHIPPED, "config.json") if (folder / name).exists() and (folder / name).stat().st_size
    ]
    return [name for name in present if not (is_our_code if name in SHIPPED else _is_model_config)(folder / name)]


def _is_model_config(file: Path) -> bool:
    try:
        return bool(read_json(file).keys() & {"model_type", "architecture"})
    except ValueError:
        return False


def require_room(folder: Path) -> None:
    if names := files_in_the_way(folder):
        raise FileExistsError(
            f"{folder.resolve()} holds {', '.join(names)}, which vitkit did not write, and a saved model has "
            "files of the same names; save into a folder of its own"
        )


def ship_code(folder: Path, overwrite: bool = True) -> None:
    """Copy the code that `trust_remote_code` runs next to the weights."""
    require_room(folder)
    for name in SHIPPED:
        ours, theirs = Path(__file__).with_name(name), folder / name
        if not theirs.exists() or (overwrite and not ours.samefile(theirs)):
            shutil.copyfile(ours, theirs)


def keep_records_local(folder: Path) -> None:
    """In a folder that `vitkit train` wrote, and that a stock Trainer may be about to upload."""
    if (folder / TRAINING_SET).exists() and not (folder / GIT_IGNORE).exists():
        (folder / GIT_IGNORE).write_bytes(NOT_FOR_THE_HUB)
