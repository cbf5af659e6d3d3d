"""Whether the models that a model was made from, its base and its teacher, are open to everyone."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import HfApi
from huggingface_hub.errors import HfHubHTTPError, HFValidationError

from ..repository import ADAPTER_CONFIG, expanded, read_json, status_of
from ..support.ownership import CHECKPOINT, RUN_FILE
from ..support.presets import PRESETS
from .card_text import card_metadata
from .lineage import HUB_ID, cached_repository, model_names
from .remote import Visibility

_DOWNLOAD_NOTES = ".cache/huggingface"  # `hf download --local-dir` leaves these, and they do not name the repository.


@dataclass(frozen=True)
class Restriction:
    source: str
    visibility: Visibility | None  # None if it cannot be looked up

    @property
    def is_of_hub_model(self) -> bool:
        return bool(HUB_ID.fullmatch(self.source))

    def __str__(self) -> str:
        state = f"is {self.visibility}" if self.visibility else "cannot be looked up on the Hub, and may be private"
        return f"the model comes from {self.source}, which {state}"


def restrictions(sources: Iterable[str]) -> list[Restriction]:
    """Of these folders, Hub ids and presets, and of all that they come from in turn."""
    seen: set[str] = set()
    return [each for source in sources for each in _restrictions(expanded(source), seen)]


def _restrictions(source: str, seen: set[str]) -> Iterator[Restriction]:
    if source in PRESETS or source in seen:
        return
    seen.add(source)
    if Path(source).is_dir():
        folder = Path(source).resolve()
        if any(str(key).startswith("extra_gated") for key in card_metadata(folder)):
            yield Restriction(str(folder), Visibility.GATED)
        elif (folder / _DOWNLOAD_NOTES).is_dir():
            yield Restriction(str(folder), None)
        for origin in _origins(folder):
            yield from _restrictions(expanded(origin), seen)
    elif (on_hub := _restrictions_on_hub(source, seen)) is not None:
        yield from on_hub
    else:
        yield Restriction(source, None)


def _restrictions_on_hub(repo: str, seen: set[str]) -> list[Restriction] | None:
    """None if the Hub shows us no such model. A public model's own base counts only if it can be looked up."""
    if not HUB_ID.fullmatch(repo):
        return None
    try:
        info = HfApi().model_info(repo)
    except (HfHubHTTPError, HFValidationError) as error:
        if status_of(error) not in (None, 401, 403, 404):
            raise
        return None
    if Visibility.of(info) is not Visibility.PUBLIC:
        return [Restriction(repo, Visibility.of(info))]
    bases = set(model_names(info.card_data and info.card_data.get("base_model"))) - seen
    seen |= bases
    return [each for base in sorted(bases) for each in _restrictions_on_hub(base, seen) or ()]


def _origins(folder: Path) -> Iterator[str]:
    """Every model that a folder names as its base, its teacher or its original."""
    yield from model_names(card_metadata(folder).get("base_model"))
    if cached := cached_repository(folder):
        yield cached
    if CHECKPOINT.fullmatch(folder.name):
        yield str(folder.parent)
    if (folder / ADAPTER_CONFIG).is_file():
        yield from model_names(read_json(folder / ADAPTER_CONFIG).get("base_model_name_or_path"))
    if (folder / RUN_FILE).is_file():
        settings = read_json(folder / RUN_FILE).get("settings", {})
        yield from model_names([settings.get("model"), settings.get("teacher")])
