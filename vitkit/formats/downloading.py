"""Download a backbone. Of SigLIP or CLIP, only the image tower: the text tower is in the same file, and far larger."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock
from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.file_download import are_symlinks_supported
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff, http_stream_backoff, tqdm

from ..repository import download_fault, expanded, find_file, has_weights, is_lost_connection, read_json
from ..support.outputs import move, writing

_WHOLE, _TOWER = "model.safetensors", "vitkit_image_tower.safetensors"
_LENGTH_BYTES = 8  # A safetensors file is its header's length, the header in JSON, and then the tensors.
_MOST_HEADER_BYTES = 10**8  # safetensors' own limit
_PIECE_BYTES = 2**24  # A lost connection costs one piece.
_PARTIAL_CONTENT = 206


def download_weights(source: str | Path, with_text_tower: bool = False) -> bool:
    """Have a model's weights at hand, for `open_model`. Returns whether it has any as safetensors."""
    return (not with_text_tower and image_tower_file(source) is not None) or has_weights(source)


def image_tower_file(source: str | Path, **hub: Any) -> Path | None:
    """A file with the image tower of a model that has two. None leaves the weights to the ordinary download.

    It lies beside config.json in the Hub client's cache, and so is found offline, and deleted with the rest.
    """
    config = find_file(source, "config.json", **hub)
    if config is None or read_json(config).get("model_type") not in ("siglip", "clip"):
        return None
    whole, tower = config.with_name(_WHOLE), config.with_name(_TOWER)
    if Path(expanded(source)).is_dir() or whole.is_file() or hub.get("subfolder") or hub.get("force_download"):
        return find_file(source, _WHOLE, **hub)
    if not (tower.is_file() or hub.get("local_files_only") or constants.HF_HUB_OFFLINE):
        _download_tower(str(source), tower, hub.get("token"))
    return tower if tower.is_file() else None


def _download_tower(repo: str, tower: Path, token: Any) -> None:
    """It is kept among the blobs by the whole file's ETag, so that a commit with the same weights finds it there."""
    snapshot = tower.parent  # CACHE/models--OWNER--NAME/snapshots/COMMIT
    blobs = snapshot.parents[1] / "blobs"
    lock = snapshot.parents[2] / ".locks" / snapshot.parents[1].name / "tower.lock"
    remote = _RemoteFile(hf_hub_url(repo, _WHOLE, revision=snapshot.name), build_hf_headers(token=token))
    try:
        with FileLock(lock):
            if tower.is_file() or not remote.serves_ranges():  # Another process may just have written it.
                return
            etag = Path(get_hf_file_metadata(remote.url, token=token).etag or snapshot.name).name
            if (blobs / etag).is_file():  # Both towers are here.
                return
            if not (blob := blobs / f"{etag}.tower").is_file():
                _copy_tower(remote, blob, repo)
            _link(tower, blob)
    except Exception as error:
        if not (isinstance(error, HfHubHTTPError) or is_lost_connection(error)):
            raise
        raise OSError(download_fault(repo, _WHOLE, error)) from error


def _link(tower: Path, blob: Path) -> None:
    """As the Hub's client does."""
    tower.unlink(missing_ok=True)
    if are_symlinks_supported(blob.parent):
        tower.symlink_to(os.path.relpath(blob, tower.parent))
    else:
        blob.rename(tower)


@dataclass(frozen=True)
class _RemoteFile:
    url: str
    headers: dict[str, str]

    def serves_ranges(self) -> bool:
        with http_stream_backoff("GET", self.url, **self._asking_for(0, _LENGTH_BYTES)) as response:
            return response.status_code == _PARTIAL_CONTENT

    def read(self, start: int, stop: int) -> bytes:
        response = http_backoff("GET", self.url, **self._asking_for(start, stop))
        hf_raise_for_status(response)
        if len(response.content) != stop - start:
            raise OSError(f"{self.url} is truncated, or the server sent other bytes than were asked for; try again")
        return response.content

    def pieces(self, start: int, stop: int) -> Iterator[bytes]:
        return (self.read(at, min(at + _PIECE_BYTES, stop)) for at in range(start, stop, _PIECE_BYTES))

    def _asking_for(self, start: int, stop: int) -> dict[str, Any]:
        headers = self.headers | {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        return {"headers": headers, "timeout": constants.HF_HUB_DOWNLOAD_TIMEOUT}


def _copy_tower(remote: _RemoteFile, tower: Path, repo: str) -> None:
    length = int.from_bytes(remote.read(0, _LENGTH_BYTES), "little")
    data = _LENGTH_BYTES + length
    try:
        if not 0 < length <= _MOST_HEADER_BYTES:
            raise ValueError(f"a header of {length} bytes")
        header, start, stop = _tower_header(json.loads(remote.read(_LENGTH_BYTES, data)))
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise OSError(f"{_WHOLE} of {repo} is damaged, or has no image tower ({error}); choose another model") from None
    head, draft = len(header).to_bytes(_LENGTH_BYTES, "little") + header, tower.with_name(f"{tower.name}.incomplete")
    with writing(tower):
        tower.parent.mkdir(exist_ok=True)
        with draft.open("ab") as file:  # It goes on from where an earlier try broke off.
            file.write(head[file.tell() :])
            done = file.tell() - len(head)
            with tqdm(desc=f"{repo}, image tower", total=stop - start, initial=done, unit="B", unit_scale=True) as bar:
                for piece in remote.pieces(data + start + done, data + stop):
                    bar.update(file.write(piece))
        move(draft, tower)


def _tower_header(tensors: dict[str, Any]) -> tuple[bytes, int, int]:
    """The header of a file that holds the stretch of tensors with the image tower, and where that starts and stops."""
    tensors.pop("__metadata__", None)
    places = {name: tensor["data_offsets"] for name, tensor in tensors.items()}
    # Tensors are sorted by type and then by name, so the unused whole numbers lie apart from the rest.
    needed = [places[name] for name in places if name.startswith("vision_model.") and "position_ids" not in name]
    start, stop = min(needed)[0], max(needed)[1]
    kept = {
        name: tensors[name] | {"data_offsets": [first - start, last - start]}
        for name, (first, last) in places.items()
        if start <= first and last <= stop
    }
    header = json.dumps(kept).encode()
    return header + b" " * (-len(header) % _LENGTH_BYTES), start, stop  # The padding aligns the tensors.
