"""A run's settings, and run.json, which records them so that the run can be resumed or repeated."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ..data.columns import ReadOptions
from ..outputs import staged_file
from ..repository import read_json
from .recipe import Recipe, get_recipe

RUN_FILE = "run.json"
RUN_FORMAT = 1


@dataclass(frozen=True)
class Settings:
    """Everything that decides a run's weights. None leaves the choice to `plan`."""

    data: str
    reading: ReadOptions = field(default_factory=ReadOptions)
    skip_unreadable: bool = False
    unlabelled: str | None = None
    model: str | None = None
    teacher: str | None = None
    method: str = "auto"
    image_size: int | list[int] | None = None
    channels: int | None = None
    seed: int = 0
    recipe: Recipe | None = None

    @classmethod
    def from_file(cls, path: Path) -> "Settings":
        saved = read_run(path)["settings"]
        try:
            return cls(
                **saved | {"reading": ReadOptions(**saved.get("reading", {})), "recipe": get_recipe(saved["recipe"])}
            )
        except (TypeError, KeyError) as error:
            raise ValueError(f"{path} has a missing or unknown setting ({error}); start from a run.json") from None


def read_run(path: Path) -> dict[str, Any]:
    record = read_json(path)
    if "settings" not in record or not isinstance(record.get("format_version"), int):
        raise ValueError(f"{path} is not the run.json of a vitkit run; give the one in a run's output folder")
    if record["format_version"] > RUN_FORMAT:
        raise ValueError(f"{path} has format version {record['format_version']}, newer than this vitkit; upgrade it")
    return record


def new_record(settings: Settings, data: dict[str, Any], skipped: dict[str, str]) -> dict[str, Any]:
    record = {"format_version": RUN_FORMAT, "settings": asdict(settings), "data": data, "skipped": skipped}
    return dict(json.loads(json.dumps(record)))


def write_run(folder: Path, record: dict[str, Any]) -> None:
    with staged_file(folder / RUN_FILE) as draft:
        draft.write_text(json.dumps(record, indent=2) + "\n")


def require_same_run(folder: Path, old: dict[str, Any], new: dict[str, Any]) -> None:
    """Refuse to resume with other settings or data. The data may have moved, but not changed."""

    def flat(record: dict[str, Any]) -> dict[str, Any]:
        settings = record["settings"]
        named = {
            name: value for name, value in settings.items() if name not in ("data", "unlabelled", "reading", "recipe")
        }
        return named | settings["recipe"] | record["data"]

    was, now = flat(old), flat(new)
    changes = [
        f"the {name.removesuffix('_fingerprint')} data has other images or labels"
        if name.endswith("_fingerprint")
        else f"{name} was {was.get(name)} and is now {now.get(name)}"
        for name in was | now
        if was.get(name) != now.get(name)
    ]
    if changes:
        raise ValueError(f"cannot resume {folder}: {'; '.join(changes)}. Undo that, or use --overwrite instead")
