"""One walk through a folder, which every layout then looks at."""

import os
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from ..files import is_litter, walk_images


@dataclass
class Survey:
    root: Path
    images: list[str]
    ignored: dict[str, str]  # every other file -> why
    is_whole: bool = True  # or only some files were given

    @classmethod
    def of(cls, root: Path) -> "Survey":
        ignored: dict[str, str] = {}
        return cls(root, list(walk_images(str(root), ignored)), ignored)

    @cached_property
    def by_folder(self) -> dict[str, list[str]]:
        """The images under each subfolder, and under "" those that lie directly in the root."""
        start, found = len(os.path.join(self.root, "")), defaultdict(list)  # noqa: PTH118  (with one last slash)
        for image in self.images:
            top, slash, _ = image[start:].partition(os.sep)  # pathlib is ten times slower, on every file.
            found[top if slash else ""].append(image)
        return dict(found)

    @cached_property
    def subfolders(self) -> dict[str, "Survey"]:
        """Those that hold images."""
        folders = self.by_folder.items()
        return {name: replace(self, root=self.root / name, images=images) for name, images in folders if name}

    @property
    def loose(self) -> list[str]:
        return self.by_folder.get("", [])

    @property
    def only_folders(self) -> bool:
        return bool(self.subfolders) and not self.loose

    @cached_property
    def other_files(self) -> list[Path]:
        """At any depth."""
        start = os.path.join(self.root, "")  # noqa: PTH118
        return [Path(file) for file, why in self.ignored.items() if why == "not an image" and file.startswith(start)]

    def files_here(self, suffixes: Collection[str]) -> list[Path]:
        files = (file for file in self.other_files if file.parent == self.root and file.suffix.lower() in suffixes)
        return [file for file in files if not is_litter(file.name)]
