"""Share a model folder on the Hugging Face Hub."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import CommitOperationAdd, HfApi, constants, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError

from ..modeling import ViTModel
from ..repository import SHIPPED

# Never checkpoints, logs or run.json (which holds local paths), nor whatever else the user keeps there.
_PUBLIC = (
    *SHIPPED,
    *("config.json", "preprocessor_config.json", "model*.safetensors", "model.safetensors.index.json"),
    *("README.md", "learning_curves.png", "confusion_matrix.png", "optimized.json", "model.onnx"),
)


def prepare_repo(repo: str, private: bool) -> str:
    """Create the repository if need be and prove that we may write to it; return its full id."""
    with _explained(repo):
        if get_token() is None:
            raise PermissionError(f"cannot push to {repo} without a Hub token; run `hf auth login` or set HF_TOKEN")
        api = HfApi()
        repo = api.create_repo(repo, private=private or None, exist_ok=True).repo_id
        api.preupload_lfs_files(repo, [CommitOperationAdd("README.md", b"\n")])  # Asks, but uploads nothing.
        if private and api.model_info(repo).private is False:
            raise PermissionError(f"{repo} exists and is public; make it private in its settings, or drop --private")
        return repo


def push(folder: Path, repo: str, private: bool = False) -> str:
    """Upload the model in one commit, and return its address."""
    if not folder.is_dir():
        raise NotADirectoryError(f"{folder} is not a folder; give the one that `vitkit train` wrote")
    ViTModel.from_pretrained(folder)  # A model that does not load must not replace one that does.
    repo = prepare_repo(repo, private)
    files: dict[str, Path | bytes] = {file.name: file for pattern in _PUBLIC for file in folder.glob(pattern)}
    if (card := folder / "README.md").exists():  # The card's example should load the copy on the Hub.
        files[card.name] = re.sub(r'(?m)^repo = ".*"$', f'repo = "{repo}"', card.read_text("utf-8")).encode()
    with _explained(repo):
        operations = [CommitOperationAdd(name, content) for name, content in sorted(files.items())]
        HfApi().create_commit(repo, operations, commit_message="Upload model")
    return f"{constants.ENDPOINT}/{repo}"


@contextmanager
def _explained(repo: str) -> Iterator[None]:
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
