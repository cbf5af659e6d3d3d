"""A model that is made from another goes beside what it is made from, never over or around it."""

from collections.abc import Iterable
from pathlib import Path

from ..repository import ADAPTER_CONFIG, read_json
from ..support.ownership import model_files


def model_paths(source: str | Path) -> list[str | Path]:
    """The folder and files of a local model, and of the base that its adapter needs."""
    adapter = Path(source, ADAPTER_CONFIG).expanduser()
    base = read_json(adapter).get("base_model_name_or_path") if adapter.is_file() else None
    folders = [Path(folder).expanduser() for folder in (source, base) if folder]
    return [*folders, *(file for folder in folders for file in model_files(folder))]


def require_apart(output: Path, inputs: Iterable[str | Path]) -> None:
    if not output.exists():
        return
    checked: set[Path] = set()
    for each in inputs:
        path = Path(each).expanduser().resolve()
        if not path.exists():
            continue
        if output.samefile(path):
            raise ValueError(f"{output} is also an input of this command; choose another output")
        if any(output.samefile(folder) for folder in set(path.parents) - checked):
            raise ValueError(f"{output} holds {each}, which is also an input of this command; choose another output")
        checked.update(path.parents)
