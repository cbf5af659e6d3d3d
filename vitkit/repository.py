"""The files of a model repository: finding them, reading them safely, and shipping our code in one."""

import hashlib
import inspect
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from pickle import UnpicklingError
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

if TYPE_CHECKING:
    from torch import Tensor

SHIPPED = (
    *("modeling.py", "configuration.py"),  # transformers' classes
    *("architecture.py", "network.py", "head.py", "quantity.py", "vit.py"),  # the network
    *("image_processing.py", "preprocessor.py", "image_reading.py", "pipelines.py"),  # from files to pixels
    *("weights.py", "positions.py", "repository.py"),  # loading and saving
)
# Earlier releases shipped these too.
RETIRED = (
    *("adapters.py", "checkpoint.py", "compatibility.py", "framing.py", "loading.py", "losses.py"),
    *("merging.py", "nesting.py", "pooling.py", "pretrained.py", "task.py"),
)
# A file of ours is known by its name and its first line. When either changes, the old `_mark` goes here.
_EARLIER_MARKS = """
    00fa639e 108215cc 1a1f0106 1bb675aa 499e950c 513f830e 62961a6c
    6a2d8a6a 6ef9f695 ad1b17e3 c936cbef ef133120 f9da5d5d 05ac16ad
"""
_CODE = Path(__file__).parent
TRAINING_SET = "training_set.safetensors"
GIT_IGNORE = ".gitignore"
NOT_FOR_THE_HUB = (
    f"# Written by vitkit: records of single photos, and local paths.\n/{TRAINING_SET}\n/run.json\n".encode()
)
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
HUB_OPTIONS = "cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token"
DEEPEST = 32  # levels of JSON. Python copies, compares and prints such values by recursion.
_MOST_JSON_BYTES = 2**26
State = dict[str, "Tensor"]


class NeedsVitkit(ImportError):
    """A file of another library's format, met by the code of a saved model."""


converters: Any = None  # for other libraries' checkpoints. A saved model has none; the package puts its own here.


def converters_for(source: str | Path) -> Any:
    if converters is None:
        raise NeedsVitkit(f"{source} was not saved by vitkit; load it with the classes of the vitkit package")
    return converters


def hub_options(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Those of `from_pretrained`'s arguments that say where files come from."""
    return {name: kwargs[name] for name in HUB_OPTIONS if kwargs.get(name) is not None}


def expanded(source: str | Path) -> str:
    """A Hub id as it is, and a path with its `~` spelled out."""
    return os.path.expanduser(source)  # noqa: PTH111  (never raises, and keeps a leading ./)


_found_on_hub: ContextVar[dict[Any, Path | None] | None] = ContextVar("found_on_hub", default=None)


@contextmanager
def asking_hub_once() -> Iterator[None]:
    """Within it, the Hub is asked about each file only the first time."""
    token = _found_on_hub.set({})
    try:
        yield
    finally:
        _found_on_hub.reset(token)


def find_file(source: str | Path, name: str, **hub: Any) -> Path | None:
    """A file of a folder or Hub repository, or None if it has none of that name."""
    source = expanded(source)
    if Path(source).is_dir():
        path = Path(source, hub.get("subfolder", ""), name)
        return path if path.is_file() else None
    found, key = _found_on_hub.get(), (source, name, *hub.items())
    if found is None:
        return _download(source, name, hub)
    if key not in found:
        found[key] = _download(source, name, hub)
    return found[key]


def _download(source: str, name: str, hub: dict[str, Any]) -> Path | None:
    from huggingface_hub import constants, hf_hub_download  # A folder does without, and opens sooner.
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    try:
        return Path(hf_hub_download(source, name, **hub))
    except LocalEntryNotFoundError as error:  # Raised for an outage too, and for a mirror's bare 404.
        is_offline = hub.get("local_files_only") or constants.HF_HUB_OFFLINE  # Then the cache is all that there is.
        if is_offline or status_of(error.__cause__) == 404 or _was_absent(source, name, hub):
            return None
        raise OSError(download_fault(source, name, error.__cause__ or error)) from error
    except EntryNotFoundError:
        return None
    except Exception as error:
        if not (isinstance(error, OSError | ValueError) or is_lost_connection(error)):
            raise
        raise OSError(download_fault(source, name, error)) from error


def _was_absent(repo: str, name: str, hub: dict[str, Any]) -> bool:
    """Whether the cache remembers a 404 for the file, in the revision that it holds."""
    from huggingface_hub import try_to_load_from_cache

    path = Path(hub.get("subfolder", ""), name).as_posix()
    cached = try_to_load_from_cache(repo, path, hub.get("cache_dir"), hub.get("revision"))
    return cached is not None and not isinstance(cached, str)


def download_fault(source: str, name: str, error: BaseException) -> str:
    from huggingface_hub import constants
    from huggingface_hub.errors import GatedRepoError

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


def require_shallow(content: Any, levels: int = DEEPEST) -> None:
    """Raises RecursionError, as the JSON parser itself does at far greater depth."""
    if isinstance(content, dict | list):
        if not levels:
            raise RecursionError
        for value in content.values() if isinstance(content, dict) else content:
            require_shallow(value, levels - 1)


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


def read_tensors(
    path: Path, pickled: bool | None = None, unread: tuple[str, ...] = (), as_arrays: bool = False
) -> dict[str, Any]:
    """By default, the name tells whether the file is a pickle. Safetensors that start with `unread` are passed over.

    `as_arrays`, they are read for numpy, and need no torch.
    """
    if pickled is None:
        pickled = path.suffix == ".bin"
    try:
        if not pickled:
            return _read_safetensors(path, unread, "np" if as_arrays else "pt")
        import torch

        return torch.load(path, "cpu", weights_only=True)
    except (SafetensorError, UnpicklingError, RuntimeError, EOFError) as error:
        raise OSError(f"{path} is truncated or damaged ({error}); copy or download it again") from error


def _read_safetensors(path: Path, unread: tuple[str, ...], framework: str) -> dict[str, Any]:
    """Unmapped where safetensors can (from 0.8), so that a tensor that is converted or packed frees its memory."""
    from safetensors.numpy import load_file

    options: Any = {"backend": "pread"} if "backend" in inspect.signature(load_file).parameters else {}
    with safe_open(path, framework, **options) as file:
        names = file.keys()
        return {name: file.get_tensor(name) for name in names if not name.startswith(unread)}


def is_our_code(file: Path) -> bool:
    """Whether a file is one that this release or an earlier one shipped."""
    if file.name not in (*SHIPPED, *RETIRED) or not file.is_file():
        return False
    mark = _mark(file)
    return mark in _EARLIER_MARKS.split() or (file.name in SHIPPED and mark == _mark(_CODE / file.name))


def _mark(file: Path) -> str:
    with file.open("rb") as code:
        title = code.readline(1000).strip().strip(b'"')
    return hashlib.sha256(file.name.encode() + b" " + title).hexdigest()[:8]


def files_in_the_way(folder: Path) -> list[str]:
    """The user's own files that saving a model here would replace. An empty one is what a killed save leaves."""
    files = (folder / name for name in (*SHIPPED, "config.json"))
    present = (file for file in files if file.exists() and file.stat().st_size)
    return [file.name for file in present if not (is_our_code(file) or _is_model_config(file))]


def _is_model_config(file: Path) -> bool:
    try:
        return file.name == "config.json" and bool(read_json(file).keys() & {"model_type", "architecture"})
    except ValueError:
        return False


def require_room(folder: Path) -> None:
    if names := files_in_the_way(folder):
        raise FileExistsError(
            f"{folder.resolve()} holds {', '.join(names)}, which vitkit did not write, and a saved model has "
            "files of the same names; save into a folder of its own"
        )


def ship_code(folder: Path, overwrite: bool = True) -> None:
    """Copy the code that `trust_remote_code` runs next to the weights, by default in place of an earlier release's."""
    require_room(folder)
    for name in SHIPPED:
        ours, theirs = _CODE / name, folder / name
        if not theirs.exists() or (overwrite and not ours.samefile(theirs)):
            shutil.copyfile(ours, theirs)
    for name in RETIRED:
        if overwrite and is_our_code(folder / name):
            (folder / name).unlink()
    keep_records_at_home(folder)


def keep_records_at_home(folder: Path) -> None:
    """Trainer, `hf upload` and git would otherwise send the records of single photos along with the model."""
    if not (folder / TRAINING_SET).exists():
        return
    file = folder / GIT_IGNORE
    theirs = file.read_bytes() if file.exists() else b""
    if NOT_FOR_THE_HUB not in theirs:
        with file.open("ab") as rules:
            rules.write(b"\n" * bool(theirs) + NOT_FOR_THE_HUB)
