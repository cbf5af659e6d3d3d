"""The commands that prepare a model for other people."""

from contextlib import nullcontext
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Annotated

from ..results.sharing import Push, Refresh
from ..support.common_options import Private
from ..support.options import path, switch, text
from .arguments import Arguments, command

_Folder = Annotated[str | Path, path("a model's folder", "DIR")]


@dataclass(frozen=True)
class PushArgs(Arguments):
    folder: _Folder
    repo: Annotated[str, text("your-name/model-name", "REPO")]
    _: KW_ONLY
    private: Private = None
    overwrite: Annotated[bool, switch("replace files in REPO that vitkit did not write")] = False
    space: Annotated[bool, switch("also publish a page that runs the model in a browser, as a static Space")] = False


@command(PushArgs)
def push(args: PushArgs) -> Push:
    """Share a model folder on the Hugging Face Hub."""
    from ..deploying.space import built_site, space_upload
    from ..formats import registration  # noqa: F401  (so that an export loads too)
    from ..hub import publishing
    from ..inference.training_set import write_published

    folder = Path(args.folder)
    publishing.require_folder(folder)
    with (
        built_site(folder, args.repo) if args.space else nullcontext() as site,
        publishing.prepared(folder, args.repo, args.private, write_published, args.overwrite) as model,
    ):
        # It may refuse, so before any upload.
        space = space_upload(site, model.remote, args.overwrite) if site else None
        pushed = model.send()
        return replace(pushed, space=space.send()) if space else pushed


@dataclass(frozen=True)
class RefreshArgs(Arguments):
    folder: _Folder


@command(RefreshArgs)
def refresh(args: RefreshArgs) -> Refresh:
    """Replace a saved model's code with this release's; its answers stay."""
    from ..hub.refresh import refresh

    return Refresh(list(map(str, refresh(Path(args.folder)))), output=Path(args.folder))
