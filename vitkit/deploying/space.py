"""The site of a model as a static Hub Space. It carries its own copy of the weights, and needs no token."""

import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import SpaceCardData

from ..hub.publishing import Upload, plan_upload
from ..hub.remote import Remote, Visibility
from ..hub.staging import with_receipt
from ..support.ownership import CARD, LICENCE, RECEIPT
from .site import PAGE, write_site

# The Hub sends a browser on to these for a large file.
_FILE_HOSTS = "https://huggingface.co", "https://*.huggingface.co", "https://*.hf.co"
_NEW_CARD, _NEW_PAGE = b"spaces-config-reference", b"Welcome to your static Space!"  # in what a new Space starts with
_GRADIO_MARK = b"# Written by `vitkit push --space`."
_GRADIO_FILES = re.compile(r"app\.py|requirements\.txt|(model|vitkit)/.*")


@contextmanager
def built_site(folder: Path, repo: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as site:
        write_site(folder, Path(site), repo.rpartition("/")[2], _FILE_HOSTS)
        if (folder / LICENCE).is_file():
            shutil.copyfile(folder / LICENCE, Path(site, LICENCE))
        yield Path(site)


def space_upload(site: Path, model: Remote, overwrite: bool) -> Upload:
    """Create the Space if need be. It gives away the weights, so it is never more visible than their repository."""
    is_restricted = model.visibility is not Visibility.PUBLIC
    space = Remote.create(model.repo, is_restricted or None, model.scratch / "space", kind="space")
    if is_restricted and space.visibility is not Visibility.PRIVATE:
        raise PermissionError(
            f"the Space {model.repo} is {space.visibility}, and would give away a model that is {model.visibility}; "
            "make the Space private in its settings, or drop --space"
        )
    (site / CARD).write_text(_card(model), "utf-8")
    files = {file.relative_to(site).as_posix(): file for file in site.rglob("*") if file.is_file()}
    files = with_receipt(files, space.scratch)
    if RECEIPT in space.files:
        ours = space.written(files)
    else:
        ours = _starting_files(space)
        if not overwrite and space.files.keys() - ours - {CARD, ".gitattributes"}:
            raise FileExistsError(
                f"the Space {model.repo} holds another app; push under another name, or pass --overwrite"
            )
    return plan_upload(space, files, ours, overwrite, replaced=_gradio_app(space))


def _starting_files(space: Remote) -> set[str]:
    names = {CARD} if CARD in space.files and _NEW_CARD in space.read(CARD) else set()
    if PAGE in space.files and _NEW_PAGE in space.read(PAGE):
        names |= space.files.keys() & {PAGE, "style.css"}
    return names


def _gradio_app(space: Remote) -> set[str]:
    """What 0.2 pushed. Left behind, its copy of the model would go on publishing a record of each training photo."""
    is_ours = "app.py" in space.files and space.read("app.py").startswith(_GRADIO_MARK)
    return set(filter(_GRADIO_FILES.fullmatch, space.files)) if is_ours else set()


def _card(model: Remote) -> str:
    settings = SpaceCardData(title=model.repo.partition("/")[2], sdk="static", app_file=PAGE, models=[model.repo])
    about = f"Try the image classifier [{model.repo}]({model.url}) in your browser. Its card gives its licence."
    return f"---\n{settings.to_yaml()}\n---\n\n{about}\n"
