"""The page of `vitkit serve` as a Hub Space. It carries its own copy of the model and of vitkit, and needs no token."""

from importlib import metadata
from pathlib import Path

from huggingface_hub import SpaceCardData

from ..formats.opening import optimized_precision
from ..hub.publishing import Upload, plan_upload
from ..hub.refresh import is_vitkit_model
from ..hub.remote import Remote, Visibility
from ..hub.staging import with_receipt
from ..support.ownership import CARD, RECEIPT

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
_HUBS_OWN_CARD = b"spaces-config-reference"  # The README.md that a new Space starts with links to that page.


def require_servable(folder: Path) -> None:
    if not (folder / "config.json").is_file() or not is_vitkit_model(folder):
        raise ValueError(f"--space needs a folder that `vitkit train` or `optimize` wrote, and {folder} is none")
    _gradio_version()


def space_upload(model: Upload, overwrite: bool) -> Upload:
    """Create the Space if need be. It gives away the weights, so it is never more visible than their repository."""
    repo, visibility = model.remote.repo, model.remote.visibility
    is_restricted = visibility is not Visibility.PUBLIC
    space = Remote.create(repo, is_restricted or None, model.remote.scratch / "space", kind="space")
    if is_restricted and space.visibility is not Visibility.PRIVATE:
        raise PermissionError(
            f"the Space {repo} is public, and would give away a model that is {visibility}; "
            "make the Space private in its settings, or drop --space"
        )
    if not overwrite and space.files.keys() - {CARD, ".gitattributes"} and not _holds_our_app(space):
        raise FileExistsError(f"the Space {repo} holds another app; push under another name, or pass --overwrite")
    files = _files(model, space.scratch)
    ours = space.written(files) if RECEIPT in space.files else _written_without_receipt(space, files)
    return plan_upload(space, files, ours, overwrite, model_folder="model/")


def _files(model: Upload, scratch: Path) -> dict[str, Path]:
    repo = model.remote.repo
    files = {f"model/{name}": file for name, file in model.files.items()}
    sources = (file for file in _PACKAGE.rglob("*") if file.is_file() and "__pycache__" not in file.parts)
    files |= {file.relative_to(_PACKAGE.parent).as_posix(): file for file in sources}
    requirements = _requirements(model.files["config.json"].parent)
    for name, text in {"app.py": _APP.format(title=repo), "requirements.txt": requirements, CARD: _card(repo)}.items():
        files[name] = scratch / name
        files[name].write_bytes(text.encode())
    return with_receipt(files, scratch)


def _holds_our_app(space: Remote) -> bool:
    return "app.py" in space.files and space.read("app.py").startswith(_SIGN.encode())


def _written_without_receipt(space: Remote, files: dict[str, Path]) -> set[str]:
    """In a new Space, or in one from a release that left a receipt only for the model."""
    if not _holds_our_app(space):
        return {CARD} if CARD in space.files and _HUBS_OWN_CARD in space.read(CARD) else set()
    ours = {name for name in space.files if name.startswith("vitkit/") or name == "requirements.txt"}
    for name in space.files.keys() & {"app.py", CARD}:
        added = set(space.read(name).splitlines()) - set(files[name].read_bytes().splitlines())
        if all(line.startswith(b"sdk_version:") for line in added):
            ours.add(name)
    if f"model/{RECEIPT}" in space.files:
        return ours | space.written(files, "model/")
    return ours | {name for name in space.files if name.startswith("model/")}


def _gradio_version() -> str:
    try:
        return metadata.version("gradio")
    except metadata.PackageNotFoundError:
        raise ImportError("--space needs the extra vitkit[serve]; run `pip install gradio`") from None


def _requirements(folder: Path) -> str:
    """The Space installs Gradio itself."""
    lines = [line for line in metadata.requires("vitkit") or () if "extra ==" not in line]
    lines += ["pillow-heif", "onnxruntime"] if optimized_precision(folder) == "int8" else ["pillow-heif"]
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
