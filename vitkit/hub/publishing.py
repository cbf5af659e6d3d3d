"""Share a model folder on the Hugging Face Hub."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, constants, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError

from .. import ownership
from ..modeling import ViTModel
from ..ownership import CARD, RECEIPT
from ..repository import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from ..text import first_few
from .card import for_repository
from .refresh import is_vitkit_model, write_fresh_files

# Never checkpoints, logs or run.json (which holds local paths), nor whatever else the user keeps there.
_PUBLIC = (
    *("config.json", "preprocessor_config.json", "model*.safetensors", "model.safetensors.index.json"),
    *(CARD, ownership.LICENCE, ownership.CURVES_CHART, ownership.CONFUSION_CHART),
    *(ownership.SEARCH_RECORD, ownership.INT8_GRAPH, ownership.TRAINING_SET, ADAPTER_CONFIG, ADAPTER_WEIGHTS),
)
_LOADED_FIRST = {"model.safetensors", ADAPTER_CONFIG}  # Left in a repository, these would change a new model's answers.


def prepare_repo(repo: str, private: bool, kind: str = "model") -> str:
    """Create the model or "space" if need be and prove that we may write to it; return its full id."""
    with explained(repo):
        if get_token() is None:
            raise PermissionError(f"cannot push to {repo} without a Hub token; run `hf auth login` or set HF_TOKEN")
        api, sdk = HfApi(), "gradio" if kind == "space" else None
        repo = api.create_repo(repo, private=private or None, exist_ok=True, repo_type=kind, space_sdk=sdk).repo_id
        api.preupload_lfs_files(repo, [CommitOperationAdd(CARD, b"\n")], repo_type=kind)  # Asks, but uploads nothing.
        if private and api.repo_info(repo, repo_type=kind).private is False:
            raise PermissionError(f"{repo} exists and is public; make it private in its settings, or drop --private")
        return repo


def push(folder: Path, repo: str, private: bool = False) -> str:
    """Upload the model with this release's code, in one commit that also removes our earlier files."""
    if not folder.is_dir():
        raise NotADirectoryError(f"{folder} is not a folder; give the one that `vitkit train` wrote")
    ViTModel.from_pretrained(folder)  # A model that does not load must not replace one that does.
    repo = prepare_repo(repo, private)
    with tempfile.TemporaryDirectory() as scratch, explained(repo):
        files = files_to_upload(folder, repo, Path(scratch, "upload"))
        stale = _stale_files(repo, set(files), Path(scratch, "download"))
        additions = [CommitOperationAdd(name, file) for name, file in sorted(files.items())]
        deletions = [CommitOperationDelete(name) for name in sorted(stale)]
        HfApi().create_commit(repo, [*additions, *deletions], commit_message="Upload model")
    return f"{constants.ENDPOINT}/{repo}"


def files_to_upload(folder: Path, repo: str, scratch: Path) -> dict[str, Path]:
    scratch.mkdir()
    if (folder / "config.json").exists() and is_vitkit_model(folder):
        write_fresh_files(folder, scratch)
    if (folder / CARD).exists():
        (scratch / CARD).write_text(for_repository((folder / CARD).read_text("utf-8"), repo), "utf-8")
    files = {file.name: file for pattern in _PUBLIC for file in folder.glob(pattern)}
    files |= {file.name: file for file in scratch.iterdir()}
    (scratch / RECEIPT).write_bytes(ownership.receipt_for(files.values()))
    return files | {RECEIPT: scratch / RECEIPT}


def _stale_files(repo: str, uploading: set[str], cache: Path) -> set[str]:
    api = HfApi()
    present = set(api.list_repo_files(repo))

    def read(name: str) -> bytes:
        return Path(api.hf_hub_download(repo, name, cache_dir=cache)).read_bytes()

    ours = ownership.owned_in_repository(present, read)
    in_the_way = (present & _LOADED_FIRST) - uploading - ours
    if in_the_way:
        raise FileExistsError(
            f"{repo} holds {first_few(sorted(in_the_way))}, which vitkit did not put there, and which would be "
            "loaded in place of this model; delete that, or push to another repository"
        )
    return ours - uploading


@contextmanager
def explained(repo: str) -> Iterator[None]:
    try:
        yield
    except HFValidationError:
        raise ValueError(f"{repo!r} is not a valid repository name; use the form your-name/model-name") from None
    except HfHubHTTPError as error:
        status = error.response.status_code
        cause = {
            401: "the Hub rejected your token; run `hf auth login` again",
            403: "your token has no permission to write there; use a write token and a namespace of yours",
        }.get(status, f"the Hub answered {status} {error.server_message or ''}; try `vitkit push` again later")
        raise OSError(f"cannot push to {repo}: {cause}") from error
    except Exception as error:
        # The client's HTTP library differs between its versions, so its errors are known by name.
        if not {"TransportError", "ConnectionError"} & {kind.__name__ for kind in type(error).__mro__}:
            raise
        raise OSError(f"cannot push to {repo}: could not reach {constants.ENDPOINT}; check the network") from error
