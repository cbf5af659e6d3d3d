"""Find the local file that a table's cell names, though the cell be a URL or a path from another computer."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from ...support.text import clean_label, first_few
from ..files import has_image_suffix, walk_images
from ..options import ReadOptions
from ..splits import Claim, split_mentioned, split_named
from .columns import IMAGE_FOLDERS, is_named

_MOST_NAMESAKES = 10
_URL = re.compile(r"[a-z][a-z0-9]+://", re.IGNORECASE)
_SERVED_FILE = re.compile(r"/\?d=([^&]+)")  # Label Studio's address for a file in local storage,
_UPLOAD = re.compile(r"(?:^|/)upload/(?:\d+/)?[0-9a-f]{8}-([^/]+)$")  # and for one that was uploaded
logger = logging.getLogger("vitkit")


def holds_paths(cells: Sequence[Any]) -> bool:
    return 2 * sum(isinstance(cell, str) and has_image_suffix(_path_in(cell.strip())) for cell in cells) > len(cells)


def finder_for(folder: Path, options: ReadOptions, claims: dict[str, Claim]) -> "FileFinder":
    """For a table that lies in `folder`."""
    if options.image_folder:
        return FileFinder(Path(options.image_folder).expanduser(), claims, is_sole_place=True)
    return FileFinder(folder, claims)


def require_one_claim(place: str, file: str, claim: Claim, earlier: Claim) -> None:
    if earlier.address != claim.address and (earlier.is_partial or claim.is_partial):
        raise ValueError(
            f"{place}: {claim.address} and {earlier.address} would both be {file}; "
            "keep the images in the folders that their addresses name, or correct the paths"
        )


class FileFinder:
    """Finds a listed file as written, or else the only one whose path ends as the address does.

    Case, the form of accents and a missing extension do not matter. `claims` is shared by the tables of a dataset.
    """

    def __init__(self, folder: Path, claims: dict[str, Claim], is_sole_place: bool = False) -> None:
        self.folder, self.claims, self.is_sole_place = folder, claims, is_sole_place

    def find_all(self, cells: Sequence[Any], where: Callable[[int], str], splits: Sequence[str]) -> list[str]:
        """Where train/ and test/ both hold a name, the row's split tells which is meant."""
        addresses = ["" if cell is None else str(cell).strip() for cell in cells]
        found = self._matches(addresses, splits)
        if not self.is_sole_place and not any(paths for paths, _ in found) and not self._index:
            found = (self._next_door(addresses, splits) or self)._matches(addresses, splits)
        faults = [row for row, (paths, _) in enumerate(found) if len(paths) != 1]
        if faults:
            raise self._fault(where(faults[0]), [addresses[row] for row in faults], found[faults[0]][0])
        for row, ((file,), claim) in enumerate(found):
            require_one_claim(where(row), file, claim, self.claims.setdefault(file, claim))
        return [paths[0] for paths, _ in found]

    def find_present(self, addresses: list[str]) -> list[str]:
        """Those that are there, of files that need not be."""
        return [paths[0] for paths, _ in self._matches(addresses, ["train"] * len(addresses)) if len(paths) == 1]

    def _fault(self, place: str, addresses: list[str], candidates: list[str]) -> Exception:
        address, *others = addresses
        if candidates:
            return ValueError(
                f"{place}: {address} could be {first_few(candidates)}; give its whole path, or pass --image-folder"
            )
        if _URL.match(address):
            return ValueError(
                f"{place} names a URL, {address}, and vitkit fetches none; download the images into {self.folder}, "
                "or pass --image-folder with the folder that holds them"
            )
        also = f" (nor {first_few(others)})" if others else ""
        return FileNotFoundError(
            f"{place}: there is no file {address or '(blank)'}{also} under {self.folder}; "
            "correct the path or remove the row, or pass --image-folder if the images have moved"
        )

    def _next_door(self, addresses: list[str], splits: Sequence[str]) -> "FileFinder | None":
        """As for annotations/labels.csv beside images/. One folder must hold them all."""
        finders = (FileFinder(folder, self.claims) for folder in self._neighbours(addresses[0]))
        complete = [each for each in finders if all(len(paths) == 1 for paths, _ in each._matches(addresses, splits))]
        if len(complete) != 1:
            return None
        logger.info(f"the images are in {complete[0].folder}; if those are the wrong ones, pass --image-folder")
        return complete[0]

    def _matches(self, addresses: list[str], splits: Sequence[str]) -> list[tuple[list[str], Claim]]:
        return [self._match(address, split) for address, split in zip(addresses, splits, strict=True)]

    def _neighbours(self, address: str) -> Iterator[Path]:
        """The folders beside this one that are named as folders of images are, or as one in the address is."""
        parent = self.folder / ".." if self.folder.name in ("", "..") else self.folder.parent
        named = _path_in(address).split("/")[:-1]
        if os.access(parent, os.R_OK):
            for entry in sorted(parent.iterdir()):
                if (is_named(entry.name, IMAGE_FOLDERS) or entry.name in named[:1]) and entry.is_dir():
                    yield entry

    def _match(self, address: str, split: str) -> tuple[list[str], Claim]:
        path = _path_in(address)
        paths = self._as_written(address) or self._index.get(_key(path), [])
        claim = Claim(path, is_partial=not paths)
        paths = paths or self._ending_alike(path) or self._before_upload(path)
        if 1 < len(paths) <= _MOST_NAMESAKES:
            paths = [each for each in paths if split_mentioned("/".join(self._folders_of(each))) == split] or paths
        return paths, claim

    def _as_written(self, address: str) -> list[str]:
        for spelling in address, address.replace("\\", "/"):
            path = self.folder / spelling
            is_elsewhere = self.is_sole_place and not path.is_relative_to(self.folder)
            if not is_elsewhere and os.path.isfile(path):  # noqa: PTH113  (never raises, whatever the cell holds)
                return [str(path)]
        return []

    def _ending_alike(self, path: str) -> list[str]:
        """The files that share the longest tail with the path, unless their folders say that they are others."""
        folders = _key(path).split("/")
        tail = folders.pop()
        stated_split = _innermost_split(folders)
        if tail not in self._index:
            return []
        while folders and f"{folders[-1]}/{tail}" in self._index:
            tail = f"{folders.pop()}/{tail}"
        if "/" not in tail and folders and folders[-1] in self._folder_names and not _UPLOAD.search(path):
            return []  # cat/ is here and lacks 1.jpg, so dog/1.jpg is another photo.
        files = self._index[tail]
        if stated_split is None or len(files) > _MOST_NAMESAKES:
            return files
        return [file for file in files if _innermost_split(self._folders_of(file)) in (None, stated_split)]

    def _before_upload(self, path: str) -> list[str]:
        upload = _UPLOAD.search(path)
        return self._uploaded_names.get(_key(upload[1]), []) if upload else []

    def _folders_of(self, file: str) -> Sequence[str]:
        return Path(file).parent.relative_to(self.folder).parts

    @cached_property
    def _files(self) -> Iterable[str]:
        return list(walk_images(str(self.folder), {}))

    @cached_property
    def _folder_names(self) -> set[str]:
        return {_key(name) for file in self._files for name in self._folders_of(file)[-1:]}

    @cached_property
    def _index(self) -> Mapping[str, list[str]]:
        return self._indexed((key, file) for file in self._files for key in self._keys_of(file))

    def _keys_of(self, file: str) -> set[str]:
        path = Path(file).relative_to(self.folder)
        tails = [Path(*path.parts[i:]) for i in range(len(path.parts))]
        return {_key(tail.as_posix()) for tail in tails + [tail.with_suffix("") for tail in tails]}

    @cached_property
    def _uploaded_names(self) -> Mapping[str, list[str]]:
        """An upload's name has underscores for spaces, and loses other marks."""
        names = ((_key(Path(file).name).replace(" ", "_"), file) for file in self._files)
        return self._indexed((re.sub(r"[^-\w.]", "", name), file) for name, file in names)

    def _indexed(self, pairs: Iterable[tuple[str, str]]) -> Mapping[str, list[str]]:
        index = defaultdict(list)
        for key, file in pairs:
            index[key].append(file)
        return index


def _path_in(address: str) -> str:
    """With forward slashes, and without a web address's query and escapes."""
    if served := _SERVED_FILE.search(address):
        address = unquote(served[1])
    elif address.lower().startswith(("http://", "https://", "file://", "/data/upload/")):
        address = unquote(re.split(r"[?#]", address)[0])
    return address.replace("\\", "/").removeprefix("./")


def _innermost_split(folders: Sequence[str]) -> str | None:
    return next(filter(None, map(split_named, reversed(folders))), None)


def _key(name: str) -> str:
    return clean_label(name).casefold()
