"""Find the local file that a table's cell names, though the cell be a URL or a path from another computer."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from ...support.text import clean_label, first_few
from ..archives import ARCHIVE_SUFFIXES, unpacked
from ..disk_index import DiskIndex
from ..files import has_image_suffix, walk_images
from ..options import ReadOptions
from ..splits import Claim, split_mentioned, split_named
from .columns import IMAGE_FOLDERS, is_named
from .table import Rows, Table

_MOST_NAMESAKES, _ADDRESSES_TO_TRY = 10, 100
_URL = re.compile(r"[a-z][a-z0-9]+://", re.IGNORECASE)
_SERVED_FILE = re.compile(r"/\?d=([^&]+)")  # Label Studio's address for a file in local storage,
_UPLOAD = re.compile(r"(?:^|/)upload/(?:\d+/)?[0-9a-f]{8}-([^/]+)$")  # and for one that was uploaded
_IN_ARCHIVE = re.compile(rf"(.+?(?:{'|'.join(map(re.escape, ARCHIVE_SUFFIXES))}))/(.+)", re.IGNORECASE)
logger = logging.getLogger("vitkit")


def holds_paths(cells: Sequence[Any]) -> bool:
    return 2 * sum(isinstance(cell, str) and has_image_suffix(_path_in(cell.strip())) for cell in cells) > len(cells)


class FileFinder:
    """Finds the files of one table, a piece at a time. Two addresses must not take one file, so `claims` is shared."""

    def __init__(self, table: Table, column: str, options: ReadOptions, claims: dict[str, Claim] | DiskIndex) -> None:
        self._table, self._column, self._options, self._claims = table, column, options, claims
        start = Path(options.image_folder).expanduser() if options.image_folder else table.folder
        self.folder, self._is_settled = _ImageFolder(start, options), False

    def find(self, rows: Rows, splits: Sequence[str]) -> list[list[str]]:
        """For each row, the files that it may mean. Where train/ and test/ both hold a name, its split tells which."""
        addresses = self._addresses(rows)
        if not (self._is_settled or self._options.image_folder):
            self.folder = self._start_of_review(addresses) if rows.review else self._next_door(addresses, splits)
        self._is_settled = True
        found = list(map(self.folder.match, addresses, splits))
        for index, (files, claim) in enumerate(found):
            earlier = Claim(*self._claims.setdefault(files[0], claim)) if len(files) == 1 else claim
            if earlier.address != claim.address and (earlier.is_partial or claim.is_partial):
                raise ValueError(
                    f"{self._table.place(rows, index)}: {claim.address} and {earlier.address} would both be "
                    f"{files[0]}; keep the images in the folders that their addresses name, or correct the paths"
                )
        return [files for files, _ in found]

    def find_all(self, rows: Rows, splits: Sequence[str]) -> list[str]:
        """Each row's file, or an error."""
        found = self.find(rows, splits)
        if faults := [index for index, files in enumerate(found) if len(files) != 1]:
            raise self.fault(rows.select(faults), found[faults[0]])
        return [file for (file,) in found]

    def fault(self, rows: Rows, candidates: list[str]) -> Exception:
        """For rows with no file of their own. The `candidates` are those of the first."""
        place, (address, *others), folder = self._table.place(rows, 0), self._addresses(rows), self.folder.path
        if candidates:
            either = " or ".join(candidates[:2])
            return ValueError(f"{place}: {address} could be {either}; give its whole path, or pass --image-folder")
        if _URL.match(address):
            return ValueError(
                f"{place} names a URL, {address}, and vitkit fetches none; download the images into {folder}, "
                "or pass --image-folder with the folder that holds them"
            )
        also = f" (nor {first_few(others)})" if others else ""
        return FileNotFoundError(
            f"{place}: there is no file {address or '(blank)'}{also} under {folder}; "
            "correct the path or remove the row, or pass --image-folder if the images have moved"
        )

    def _addresses(self, rows: Rows) -> list[str]:
        return ["" if cell is None else str(cell).strip() for cell in rows.cells[self._column]]

    def _next_door(self, addresses: list[str], splits: Sequence[str]) -> "_ImageFolder":
        """As for annotations/labels.csv beside images/, if the table's own folder has no images and one has all."""
        own = self.folder
        parent = own.path / ".." if own.path.name in ("", "..") else own.path.parent
        if any(map(own.as_written, addresses)) or any(own.images()) or not os.access(parent, os.R_OK):
            return own
        named = _path_in(addresses[0]).split("/")[:-1][:1]
        paths = [path for path in sorted(parent.iterdir()) if is_named(path.name, IMAGE_FOLDERS) or path.name in named]
        folders = (_ImageFolder(path, self._options) for path in paths if path.is_dir())
        complete = [each for each in folders if all(len(files) == 1 for files, _ in map(each.match, addresses, splits))]
        if len(complete) != 1:
            return own
        logger.info(f"the images are in {complete[0].path}; if those are the wrong ones, pass --image-folder")
        return complete[0]

    def _start_of_review(self, addresses: list[str]) -> "_ImageFolder":
        """A browser saves the manifest where it likes, so its paths may also start from the current folder."""
        telling = [each for each in addresses if not each.startswith("../")] or addresses  # Siblings share "..".
        tried, name = telling[:: 1 + len(telling) // _ADDRESSES_TO_TRY], self._table.name
        starts = self.folder, _ImageFolder(Path(), self._options)
        start = max(starts, key=lambda folder: sum(bool(folder.as_written(address)) for address in tried))
        if not start.present(tried):
            raise FileNotFoundError(
                f"{name} is not where its paths, such as {addresses[0]}, start from; move it to the folder that the "
                "review page names, or pass --image-folder with that folder"
            )
        if start is not self.folder:
            logger.info(f"the images of {name} are under the current folder; if not these, pass --image-folder")
        return start


class _ImageFolder:
    """Has a listed file as written, or else as the only one whose path ends as the address does.

    Case, the form of accents and a missing extension do not matter.
    """

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.path, self._options = path, options
        self.unpacked: dict[Path, Path] = {}  # each archive that an address leads into -> the folder with its content

    def match(self, address: str, split: str) -> tuple[list[str], Claim]:
        path = _path_in(address)
        files = self.as_written(address) or self._ending_with(_key(path))
        claim = Claim(path, is_partial=not files)
        files = files or self._ending_alike(path) or self._before_upload(path)
        if 1 < len(files) <= _MOST_NAMESAKES:
            files = [each for each in files if split_mentioned("/".join(self._folders_of(each))) == split] or files
        return files, claim

    def present(self, addresses: list[str]) -> list[str]:
        """Those that are there, of files that need not be."""
        found = (self.match(address, "train")[0] for address in addresses)
        return [files[0] for files in found if len(files) == 1]

    def images(self) -> Iterator[str]:
        return walk_images(str(self.path), {})

    def as_written(self, address: str) -> list[str]:
        for path in self._readings(address):
            if os.path.isfile(path):  # noqa: PTH113  (never raises, whatever the cell holds)
                return [str(path)]
        return []

    def _readings(self, address: str) -> Iterator[Path]:
        """With either slash, and into an archive, as photos.zip/cat/1.jpg leads. --image-folder holds them all."""
        for spelling in address, address.replace("\\", "/"):
            if not self._options.image_folder or (self.path / spelling).is_relative_to(self.path):
                yield self.path / spelling
        inside = _IN_ARCHIVE.fullmatch(address)
        if inside and os.path.isfile(archive := self.path / inside[1]):  # noqa: PTH113
            if archive not in self.unpacked:
                self.unpacked[archive] = unpacked(archive, self._options.encoding).absolute()
            yield self.unpacked[archive] / inside[2]

    def _ending_with(self, tail: str) -> list[str]:
        return self._by_tail.values(tail, _MOST_NAMESAKES + 1)

    def _ending_alike(self, path: str) -> list[str]:
        """The files that share the longest tail with the path, unless their folders say that they are others."""
        folders = _key(path).split("/")
        tail = folders.pop()
        stated_split = _innermost_split(folders)
        while folders and self._ending_with(f"{folders[-1]}/{tail}"):
            tail = f"{folders.pop()}/{tail}"
        if "/" not in tail and folders and folders[-1] in self._folder_names and not _UPLOAD.search(path):
            return []  # cat/ is here and lacks 1.jpg, so dog/1.jpg is another photo.
        files = self._ending_with(tail)
        if stated_split is None or len(files) > _MOST_NAMESAKES:
            return files
        return [file for file in files if _innermost_split(self._folders_of(file)) in (None, stated_split)]

    def _before_upload(self, path: str) -> list[str]:
        upload = _UPLOAD.search(path)
        return self._by_uploaded_name.values(_key(upload[1]), _MOST_NAMESAKES + 1) if upload else []

    def _folders_of(self, file: str) -> Sequence[str]:
        return Path(file).parent.relative_to(self.path).parts

    @cached_property
    def _folder_names(self) -> set[str]:
        return {_key(name) for file in self.images() for name in self._folders_of(file)[-1:]}

    @cached_property
    def _by_tail(self) -> DiskIndex:
        return DiskIndex((tail, file) for file in self.images() for tail in self._tails_of(file))

    def _tails_of(self, file: str) -> set[str]:
        path = Path(file).relative_to(self.path)
        tails = [Path(*path.parts[i:]) for i in range(len(path.parts))]
        return {_key(tail.as_posix()) for tail in tails + [tail.with_suffix("") for tail in tails]}

    @cached_property
    def _by_uploaded_name(self) -> DiskIndex:
        """An upload's name has underscores for spaces, and loses other marks."""
        names = ((_key(Path(file).name).replace(" ", "_"), file) for file in self.images())
        return DiskIndex((re.sub(r"[^-\w.]", "", name), file) for name, file in names)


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
