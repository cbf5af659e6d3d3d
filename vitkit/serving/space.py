"""The page of `vitkit serve` as a Hub Space. It carries its own copy of the model and of vitkit, and needs no token."""

import tempfile
from importlib import metadata
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, SpaceCardData, constants

from ..formats.plain_loading import optimized_precision
from ..hub.publishing import explained, files_to_upload, prepare_repo
from ..hub.refresh import is_vitkit_model
from ..ownership import CARD

_SIGN = "# Written by `vitkit push --space`."
_APP = (
    _SIGN
    + """
import os
from pathlib import Path

from vitkit.serving.server import serving, wait_for_interrupt

# A Space sets these variables.
host = os.environ.get("GRADIO_SERVER_NAME", "127.0.0.1")
port = int(os.environ.get("GRADIO_SERVER_PORT", "7860"))
with serving(Path(__file__).with_name("model"), host, port, title={title!r}) as url:
    print(f"Serving at {{url}}", flush=True)
    wait_for_interrupt()
"""
)
_PACKAGE = Path(__file__).parents[1]


def prepare_space(folder: Path, repo: str, private: bool) -> str:
    """Create the Space if need be, and refuse one that holds another app. Returns its full id."""
    if not (folder / "config.json").is_file() or not is_vitkit_model(folder):
        raise ValueError(f"--space needs a folder that `vitkit train` or `optimize` wrote, and {folder} is none")
    _gradio_version()
    repo, api = prepare_repo(repo, private, "space"), HfApi()
    with tempfile.TemporaryDirectory() as scratch, explained(repo):
        present = set(api.list_repo_files(repo, repo_type="space")) - {CARD, ".gitattributes"}
        app = api.hf_hub_download(repo, "app.py", repo_type="space", cache_dir=scratch) if "app.py" in present else None
        if present and not (app and Path(app).read_bytes().startswith(_SIGN.encode())):
            raise FileExistsError(f"the Space {repo} holds another app; delete that, or push under another name")
    return repo


def push_space(folder: Path, repo: str) -> str:
    """To a Space that `prepare_space` has returned."""
    api = HfApi()
    with tempfile.TemporaryDirectory() as scratch, explained(repo):
        model = files_to_upload(folder, repo, Path(scratch, "model"))
        files: dict[str, Path | bytes] = {f"model/{name}": file for name, file in model.items()}
        sources = (file for file in _PACKAGE.rglob("*") if file.is_file() and "__pycache__" not in file.parts)
        files |= {file.relative_to(_PACKAGE.parent).as_posix(): file for file in sources}
        texts = {"app.py": _APP.format(title=repo), "requirements.txt": _requirements(folder), CARD: _card(repo)}
        files |= {name: text.encode() for name, text in texts.items()}
        present = api.list_repo_files(repo, repo_type="space")
        stale = [name for name in present if name.startswith(("model/", "vitkit/")) and name not in files]
        additions = [CommitOperationAdd(name, content) for name, content in files.items()]
        deletions = [CommitOperationDelete(name) for name in stale]
        api.create_commit(repo, [*additions, *deletions], repo_type="space", commit_message="Upload page and model")
    return f"{constants.ENDPOINT}/spaces/{repo}"


def _gradio_version() -> str:
    try:
        return metadata.version("gradio")
    except metadata.PackageNotFoundError:
        raise ImportError("--space needs the extra vitkit[serve]; run `pip install gradio`") from None


def _requirements(folder: Path) -> str:
    """The Space installs Gradio itself."""
    lines = [line for line in metadata.requires("vitkit") or () if "extra ==" not in line]
    lines += ["pillow-heif", *["onnxruntime"] * (optimized_precision(folder) == "int8")]
    return "\n".join(lines) + "\n"


def _card(repo: str) -> str:
    settings = SpaceCardData(
        title=repo.partition("/")[2],
        sdk="gradio",
        sdk_version=_gradio_version(),
        python_version="3.11",
        app_file="app.py",
        models=[repo],
    )
    about = f"Try the image classifier `{repo}`. Its card, with its licence, is in model/README.md."
    return f"---\n{settings.to_yaml()}\n---\n\n{about}\n"
