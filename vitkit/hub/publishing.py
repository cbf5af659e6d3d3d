"""Share a model folder on the Hugging Face Hub."""

import logging
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ..modeling import ViTModel
from ..repository import ADAPTER_CONFIG, ADAPTER_WEIGHTS, GIT_IGNORE, NOT_FOR_THE_HUB, RETIRED, expanded
from ..results.sharing import Push
from ..support.ownership import (
    CARD,
    CONFUSION_CHART,
    CURVES_CHART,
    LICENCE,
    MODEL_FILES,
    SCORES_FILE,
    TRAINING_SET,
    WEIGHTS,
)
from ..support.text import first_few
from .bases import Restriction, restrictions
from .card_text import card_metadata
from .refresh import require_folder
from .remote import Remote, Visibility, naming_push_faults
from .staging import WriteSummary, require_portable, stage, with_receipt

# Left in a repository, these and any weights would be taken for a part of the new model.
_MODEL_PARTS = ADAPTER_CONFIG, ADAPTER_WEIGHTS, TRAINING_SET, SCORES_FILE
logger = logging.getLogger("vitkit")


@dataclass(frozen=True)
class Upload:
    """One commit, which nothing stands in the way of."""

    remote: Remote
    files: dict[str, Path]
    deletions: set[str]

    def send(self) -> Push:
        self.remote.commit(self.files, self.deletions)
        return Push(self.remote.url, self.remote.visibility.value, sorted(self.files), sorted(self.deletions))


@contextmanager
def prepared(
    folder: Path, repo: str, private: bool | None, write_summary: WriteSummary, overwrite: bool = False
) -> Iterator[Upload]:
    """The upload of the model with this release's code. It also removes our earlier files."""
    require_folder(folder)
    ViTModel.from_pretrained(folder).image_processor  # noqa: B018  (a broken model must not replace one that works)
    require_portable(folder)
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        remote = _open(repo, private, [str(folder.resolve())], scratch)
        files = stage(folder, remote.repo, scratch / "model", write_summary)
        ours = remote.written(files)
        files = with_receipt(files, scratch)
        if GIT_IGNORE in remote.files and NOT_FOR_THE_HUB in (rules := remote.read(GIT_IGNORE)):
            # It came with an upload of the whole folder, and by it the Hub would drop the class means.
            ours.add(GIT_IGNORE)
            files[GIT_IGNORE] = scratch / GIT_IGNORE
            files[GIT_IGNORE].write_bytes(rules.replace(NOT_FOR_THE_HUB, b"\n"))
        yield plan_upload(remote, files, ours, overwrite)


def prepare_for_training(repo: str, private: bool | None, sources: list[str], output: Path) -> None:
    """Create the repository, and refuse whatever the push of a model made from `sources` would."""
    names = [*MODEL_FILES, CARD, CONFUSION_CHART, CURVES_CHART]
    base = Path(expanded(sources[0]))
    licence_link = card_metadata(base).get("license_link") if base.is_dir() else None
    if (output / LICENCE).exists() or (licence_link and "://" not in str(licence_link)):
        names.append(LICENCE)
    with tempfile.TemporaryDirectory() as scratch:
        remote = _open(repo, private, sources, Path(scratch))
        _refuse(remote, _displaced(remote, names) - remote.written({}))


def plan_upload(
    remote: Remote, files: dict[str, Path], ours: set[str], overwrite: bool, replaced: Collection[str] = ()
) -> Upload:
    """`ours` are the repository's files that we wrote. Of the others, only those in the way go, and only if asked.

    `replaced` are in the way whatever their names.
    """
    displaced = _displaced(remote, [*files, *replaced])
    if not overwrite:
        _refuse(remote, displaced - ours)
    return Upload(remote, files, (ours | displaced) - files.keys())


def _displaced(remote: Remote, names: Collection[str]) -> set[str]:
    parts = {name for name in remote.files if name in _MODEL_PARTS or WEIGHTS.fullmatch(name)}
    retired = remote.files.keys() & RETIRED
    return parts | set(filter(remote.is_our_code, retired)) | remote.files.keys() & names


def _refuse(remote: Remote, clashes: set[str]) -> None:
    if clashes:
        most_telling = sorted(clashes, key=lambda name: (name.endswith(".py"), name))
        raise FileExistsError(
            f"{remote.title} holds {first_few(most_telling, 8)}, which vitkit did not write or someone has changed, "
            "and which would be replaced; choose another repository, or use `vitkit push --overwrite`"
        )


def _open(repo: str, private: bool | None, sources: list[str], scratch: Path) -> Remote:
    """As visible as the user asked, or else as the model's sources allow. An existing one is never changed."""
    with naming_push_faults(repo):
        limits = restrictions(sources) if private is None else []
    remote = Remote.create(repo, True if limits else private, scratch)
    is_private = remote.visibility is Visibility.PRIVATE
    if private and not is_private:
        raise PermissionError(f"{remote.repo} exists and is public; make it private in its settings, or drop --private")
    if private is False and is_private:
        raise PermissionError(f"{remote.repo} exists and is private; make it public in its settings, or drop --public")
    for limit in limits:
        if is_private:
            logger.info(f"{remote.repo} is private, since {limit}")
            break
        if not _is_settled(limit, remote):
            raise PermissionError(
                f"{remote.repo} is {remote.visibility}, but {limit}; make the repository private in its settings, "
                "or pass --public if you may share it"
            )
    return remote


def _is_settled(limit: Restriction, remote: Remote) -> bool:
    """A source that is merely out of sight does not stop the update of a model that is published with it already."""
    if limit.source == remote.repo:
        return True
    if limit.visibility is not None or "config.json" not in remote.files:
        return False
    return not limit.is_of_hub_model or (CARD in remote.files and limit.source.encode() in remote.read(CARD))
