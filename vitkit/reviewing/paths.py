"""The paths in a page and its manifest. They are relative, so they hold after a move and on another computer."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..data.splits import LabelledData, Split

MANIFEST = "reviewed.jsonl"


@dataclass(frozen=True)
class Paths:
    page: Path
    start: Path  # the folder in which the manifest belongs
    is_beside_page: bool
    folders: Mapping[str, Path]  # each folder of images as it was read -> the way to it from the start

    @classmethod
    def for_page(cls, page: Path, data: LabelledData, pool: Split) -> "Paths":
        """They start at the page, unless the way from there leads over the root or through the user's name."""
        labelled = [file for split in data.splits.values() for file in split.files()] + data.dropped
        sets = [_folders_of(files, data.archives) for files in (labelled, list(pool.files())) if files]
        folders = {name: folder for each in sets for name, folder in each.items()}
        beside_page = _absolute(page.parent)
        starts = [beside_page, *(start for each in sets for start in _starts_near(list(each.values())))]
        ways = {start: {name: _way(start, folder) for name, folder in folders.items()} for start in starts}
        start = min(starts, key=lambda start: _faults(start, list(ways[start].values())))
        return cls(page, page.parent if start == beside_page else start, start == beside_page, ways[start])

    @property
    def manifest(self) -> Path:
        return self.start / MANIFEST

    @property
    def landmark(self) -> str | None:
        """Something in the start that a page can name it by."""
        return next((way.parts[0] for way in self.folders.values() if way.parts and way.parts[0] != ".."), None)

    def of(self, file: str) -> str:
        folder, name = os.path.split(file)
        return (self.folders[folder] / name).as_posix()


def _absolute(path: str | Path) -> Path:
    """Links stay as they are, since a link to the photos moves with its folder."""
    tidied = Path(os.path.abspath(path))  # noqa: PTH100
    return tidied if tidied.resolve() == Path(path).resolve() else Path(path).resolve()


def _folders_of(files: list[str], archives: Mapping[Path, Path]) -> dict[str, Path]:
    """One that was unpacked into the cache is named as a folder inside its archive."""

    def located(folder: Path) -> Path:
        for content, archive in archives.items():
            if folder.is_relative_to(_absolute(content)):
                return _absolute(archive) / folder.relative_to(_absolute(content))
        return folder

    return {name: located(_absolute(name)) for name in dict.fromkeys(map(os.path.dirname, files))}


def _starts_near(folders: list[Path]) -> Iterator[Path]:
    with suppress(ValueError):  # They are on different drives.
        common = Path(os.path.commonpath(folders))
        for start in common.parent, common:
            yield next(each for each in (start, *start.parents) if each.is_dir())  # not inside an archive


def _way(start: Path, folder: Path) -> Path:
    if start.anchor != folder.anchor:  # No relative path leads to another drive.
        return folder
    way = Path(os.path.relpath(folder, start))
    is_right = (start / way).resolve() == folder.resolve()  # After a link, ".." leads elsewhere.
    return way if is_right else Path(os.path.relpath(folder, start.resolve()))


def _faults(start: Path, ways: list[Path]) -> tuple[int, int]:
    """How often they name the user, and how many lead over the root, as an absolute path does."""
    over_root = sum(way.is_absolute() or way.parts.count("..") >= len(start.parents) for way in ways)
    user = Path.home().name
    return sum(way.parts.count(user) for way in ways), over_root
