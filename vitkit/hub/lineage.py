"""Where a model's weights come from, told only by names that are on the Hub."""

import logging
import os.path
import re
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_url

from ..repository import expanded
from ..support.ownership import CARD, CHECKPOINT, LICENCE
from ..support.presets import PRESETS
from .card_text import card_metadata

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
logger = logging.getLogger("vitkit")


@dataclass(frozen=True)
class Lineage:
    """The Hub models that the weights descend from, and their licence, which binds them too."""

    base_models: list[str] = field(default_factory=list)
    licence: dict[str, Any] = field(default_factory=dict)  # as card metadata
    was_read: bool = True  # Otherwise there may be a licence all the same.

    def metadata(self) -> dict[str, Any]:
        return {"base_model": one_or_many(self.base_models), **self.licence}


def one_or_many(names: list[str]) -> str | list[str] | None:
    return names[0] if len(names) == 1 else names or None


def model_names(stated: Any) -> list[str]:
    """A card or a record may state one, several or none."""
    return [name for name in (stated if isinstance(stated, list) else [stated]) if name and isinstance(name, str)]


def cached_repository(folder: Path) -> str | None:
    """The Hub id of a download in the Hub client's cache."""
    found = re.search(r"/models--([^/]+?)--([^/]+)/snapshots/", folder.absolute().as_posix())
    return "/".join(found.groups()) if found else None


def is_on_hub(source: str) -> bool:
    """A folder of that name comes first, as it does when a model is loaded."""
    return bool(HUB_ID.fullmatch(source)) and not Path(source).exists()


def lineage_of(source: str, folder: Path) -> Lineage:
    """A licence file that the source links to is copied to `folder`."""
    if source in PRESETS:
        return Lineage()
    source = expanded(source)
    try:
        stated = _stated(source)
    except Exception as error:  # The network's errors share no base class, and none may cost a finished run.
        cause = str(error).strip().partition("\n")[0]
        logger.warning(
            f"could not read the card of {source} ({cause}), so its licence is missing from the model's README.md; "
            "add it there before you share the model"
        )
        return Lineage([source] if is_on_hub(source) else [], was_read=False)
    bases = [source] if is_on_hub(source) else _hub_ancestors(Path(source), stated, frozenset())
    licence: dict[str, Any] = {key: stated[key] for key in ("license", "license_name") if key in stated}
    link = _licence_link(str(stated["license_link"]), source, bases, folder) if stated.get("license_link") else None
    if link:
        licence["license_link"] = link
    if bases and not licence:
        logger.warning(f"found no licence for {source}; add it to the model's README.md before you share it")
    return Lineage(bases, licence)


def hub_bases(stated: dict[str, Any], home: Path, seen: frozenset[Path] = frozenset()) -> list[str]:
    """The `base_model` of a card in the folder `home`. A local one gives way to its own bases on the Hub."""
    bases = []
    for name in model_names(stated.get("base_model")):
        folder = _local_folder(name, home)
        if folder is None and HUB_ID.fullmatch(name):
            bases.append(name)
        elif folder is not None and folder not in seen:
            bases += _hub_ancestors(folder, _stated_if_readable(folder), seen | {folder})
    return list(dict.fromkeys(bases))


def _hub_ancestors(folder: Path, stated: dict[str, Any], seen: frozenset[Path]) -> list[str]:
    cached = cached_repository(folder)
    return [cached] if cached else hub_bases(stated, folder, seen)


def _local_folder(name: str, home: Path) -> Path | None:
    """A relative path began wherever the card's writer was run: most likely here, or above the card."""
    starts = Path.cwd(), home.resolve(), *home.resolve().parents
    paths = (start / expanded(name) for start in starts)
    return next((path.resolve() for path in paths if os.path.isdir(path)), None)  # noqa: PTH112  (never raises)


def _stated(source: str) -> dict[str, Any]:
    """A checkpoint has the card of its run."""
    folder = Path(source)
    is_checkpoint = folder.is_dir() and CHECKPOINT.fullmatch(folder.name) and not (folder / CARD).is_file()
    return card_metadata(folder.parent if is_checkpoint else source)


def _stated_if_readable(folder: Path) -> dict[str, Any]:
    try:
        return _stated(str(folder))
    except (OSError, ValueError) as error:
        logger.warning(f"could not read the card of {folder} ({error}); add its base_model to the model's README.md")
        return {}


def _licence_link(link: str, source: str, bases: list[str], folder: Path) -> str | None:
    """A link such as LICENSE.md leads somewhere only from the card that it was written in."""
    if link.startswith(("https://", "http://")):
        return link
    if is_on_hub(source):
        return hf_hub_url(source, link)
    file = Path(source, Path(link).name)
    if file.is_file():
        shutil.copyfile(file, folder / LICENCE)
        return LICENCE
    return hf_hub_url(bases[0], file.name) if bases else None
