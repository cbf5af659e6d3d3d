"""run.json, which records a run so that it can be resumed or repeated."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..repository import read_json
from ..support.ownership import NEXT_RUN_FILE, RUN_FILE
from .settings import SEARCHED, Settings

RUN_FORMAT = 4
Record = dict[str, Any]
logger = logging.getLogger("vitkit")


def new_record(settings: Settings, data: dict[str, Any], skipped: dict[str, str]) -> Record:
    return {"format_version": RUN_FORMAT, "settings": settings.record(), "data": data, "skipped": skipped}


def latest_record_file(folder: Path) -> Path | None:
    return next((folder / name for name in (NEXT_RUN_FILE, RUN_FILE) if (folder / name).is_file()), None)


def read_record(path: Path) -> Record:
    record = read_json(path)
    if "settings" not in record or not isinstance(record.get("format_version"), int):
        raise ValueError(f"{path} is not the run.json of a vitkit run; give the one in a run's output folder")
    if record["format_version"] > RUN_FORMAT:
        raise ValueError(f"{path} has format version {record['format_version']}, newer than this vitkit; upgrade it")
    try:
        return migrated(record)
    except (TypeError, KeyError) as error:
        raise ValueError(f"{path} has a missing or unknown setting ({error}); start from a run.json") from None


def migrated(record: Record) -> Record:
    """With every setting of this release. A new one whose default is not what older runs did is set here."""
    switched_off = dict.fromkeys(("groups_near_duplicates", "finds_occasions", "pad"), False)
    saved = {"centre_crop": True, "bit_depth": 16, "bicubic_positions": True} | switched_off | record["settings"]
    saved["reading"] = {"exact_labels": True} | saved.get("reading", {})
    return record | {"settings": Settings.of_record(saved).record()}


def read_settings(path: Path) -> Settings:
    return Settings.of_record(read_record(path)["settings"])


def repeated_settings(record: Record, is_same_data: Callable[[Settings], bool]) -> Settings:
    """What `--settings` starts from. An earlier release's way to read and group images holds for its own data alone."""
    saved = replace(Settings.of_record(record["settings"]), bicubic_positions=False)
    if saved.finds_groups or is_same_data(saved):
        return saved
    logger.info("these are other images than that older run's, so they are read and grouped by today's rules")
    if saved.recipe and saved.recipe.flip is True:  # It was the default.
        saved = replace(saved, recipe=saved.recipe.changed(flip="auto"))
    return replace(
        saved,
        reading=replace(saved.reading, exact_labels=False),
        groups_near_duplicates=True,
        finds_groups=True,
        centre_crop=saved.centre_crop and record["format_version"] > 1,
        pad=None,
        bit_depth=None,
    )


def resumed(asked: Settings, earlier: Record) -> Settings:
    """What is left open was settled when the run began, perhaps by a search, or by a release with other defaults."""
    saved = Settings.of_record(earlier["settings"])
    may_be_open = "model", "normal", "image_size", "recipe", "centre_crop", "pad", "bit_depth"
    left_open = [name for name in may_be_open if getattr(asked, name) is None]
    if asked.method == "auto":
        left_open.append("method")
    if asked.recipe and saved.recipe and asked.recipe.flip == "auto":
        asked = replace(asked, recipe=asked.recipe.changed(flip=saved.recipe.flip))
    never_asked = *SEARCHED, "groups_near_duplicates", "finds_groups", "bicubic_positions"
    asked = replace(asked, reading=replace(asked.reading, exact_labels=saved.reading.exact_labels))
    return replace(asked, **{name: getattr(saved, name) for name in (*left_open, *never_asked)})


def has_same_images(record: Record, data: dict[str, Any]) -> bool:
    return record.get("data", {}).get("train_fingerprint") == data.get("train_fingerprint")


def require_same_run(folder: Path, old: Record, new: Record) -> None:
    """Refuse to resume with other settings or data. The data may have moved, but not changed."""
    was, now = _identity(old), _identity(new)
    changes = []
    for name in was | now:
        if was.get(name) == now.get(name):
            continue
        if name.endswith("_fingerprint"):
            changes.append(f"the {name.removesuffix('_fingerprint')} data has other images or labels")
        else:
            changes.append(f"{name} was {was.get(name)} and is now {now.get(name)}")
    if changes:
        raise ValueError(f"cannot resume {folder}: {'; '.join(changes)}. Undo that, or use --overwrite instead")


def _identity(record: Record) -> dict[str, Any]:
    settings = record["settings"]
    places = "data", "unlabelled", "reading", "recipe"
    decisive = {name: value for name, value in settings.items() if name not in places}
    return decisive | {"group_column": settings["reading"]["group_column"]} | settings["recipe"] | record["data"]
