"""Find the image files under a folder."""

import glob
import heapq
import os
import pickle
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import IO, Any

from natsort import natsort_keygen, natsorted, ns

from ..image_reading import PLACEHOLDER, has_unsupported_suffix
from ..support.image_files import looks_like_image

IMAGE_SUFFIXES = frozenset(
    f".{suffix}"
    for suffixes in (
        "jpg jpeg jpe jfif mpo png apng gif bmp dib tif tiff webp",
        "avif heic heif pgm ppm pbm pnm jp2 tga",
    )
    for suffix in suffixes.split()
)
LITTER = {
    *("__macosx", "network trash folder", "temporary items", "lost+found", "__pycache__"),
    *("thumbs.db", "desktop.ini", "$recycle.bin", "system volume information"),
    *("#recycle", "#snapshot", "@eadir", "@tmp", "@sharebin"),  # Synology's
    *("@recycle", "@recently-snapshot", "@__thumb", "@transcode", "~snapshot"),  # QNAP's, and NetApp's
}
SAVED_MODEL = "a saved model"
_USUAL_SUFFIXES = ".jpg", ".JPG", ".jpeg", ".JPEG", ".png", ".PNG", ".heic", ".HEIC"
_DEEPEST, _MOST_VISITS = 100, 100
_NAMES_IN_MEMORY = 10_000
_natural_key = natsort_keygen(alg=ns.IGNORECASE)
_Entry = tuple[str, bool]  # a name, and whether it is a folder's


def natural_order(names: Iterable[str]) -> list[str]:
    return natsorted(sorted(names), alg=ns.IGNORECASE)


def is_litter(name: str) -> bool:
    return name.startswith(".") or name.lower() in LITTER


def has_image_suffix(name: str) -> bool:
    return name[name.rfind(".") :].lower() in IMAGE_SUFFIXES


def is_named_as_picture(name: str) -> bool:
    """Pictures that we cannot decode count too. They are reported as unreadable, not passed over as notes are."""
    name = name.removesuffix(PLACEHOLDER)
    return has_image_suffix(name) or has_unsupported_suffix(name)


def is_picture(path: str) -> bool:
    return is_named_as_picture(path) or looks_like_image(path)


def is_hidden(name: str) -> bool:
    """A placeholder is not, since it stands for a picture."""
    return is_litter(name) and not (name.endswith(PLACEHOLDER) and is_named_as_picture(name))


def has_photo_beside(path: str) -> bool:
    """Whether a file is named after a photo in its folder, as 1.NEF and 1.jpg.meta.json are after 1.jpg."""
    file = Path(path)
    starts = [file.name[:index] for index, mark in enumerate(file.name) if mark == "."]
    names = [*filter(has_image_suffix, starts), *(file.stem + suffix for suffix in _USUAL_SUFFIXES)]
    return any(os.path.isfile(file.parent / name) for name in names)  # noqa: PTH113  (never raises)


def matches(pattern: str) -> list[str]:
    """What a pattern stands for, less litter. Python, quotes and Windows' shells leave the stars as they are."""
    if not glob.has_magic(pattern) or os.path.lexists(pattern):
        return []
    path = Path(pattern)
    start = next(filter(os.path.isdir, path.parents), Path(path.anchor))  # Its name may hold brackets.
    rest = path.relative_to(start)
    found = glob.glob(str(rest), root_dir=start, recursive=True, include_hidden=True)  # noqa: PTH207
    shown = (name for name in natural_order(found) if not any(map(is_hidden, Path(name).parts)))
    # With ** a folder comes together with its files.
    return [str(start / name) for name in shown if "**" not in rest.parts or not (start / name).is_dir()]


def walk_images(folder: str, ignored: dict[str, str]) -> Iterator[str]:
    """Image files in natural order, following links; whatever else is there goes into `ignored`."""
    return _walk(folder, ignored, (), Counter())


def _walk(folder: str, ignored: dict[str, str], parents: tuple[str, ...], visits: Counter[str]) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in parents:
        ignored[folder] = "a link to a folder that contains it"
        return
    if Path(folder).is_symlink():
        visits[real] += 1
    if visits[real] > _MOST_VISITS:  # Links to folders of links multiply.
        raise ValueError(f"links lead to {real} in more than {_MOST_VISITS} ways; remove the extra links")
    if len(parents) > _DEEPEST:
        raise ValueError(f"{parents[0]} has folders more than {_DEEPEST} deep; move the images up")
    if parents and all(os.path.lexists(Path(folder, name)) for name in ("config.json", "model.safetensors")):
        ignored[folder] = SAVED_MODEL  # Its charts are not a class.
        return
    for name, is_folder in _entries(folder):
        path = f"{folder.rstrip(os.sep)}{os.sep}{name}"
        if is_hidden(name):
            ignored[path] = "hidden or system file"
        elif is_folder:
            yield from _walk(path, ignored, (*parents, real), visits)
        elif has_unsupported_suffix(name) and has_photo_beside(path):  # A camera saves both.
            ignored[path] = "another form of the photo beside it"
        elif is_picture(path):
            yield path
        else:
            ignored[path] = "not an image" if Path(path).exists() else "a link that leads nowhere"


def _entries(folder: str) -> Iterator[_Entry]:
    """In natural order. Those of a large folder are sorted in runs on the disk, so that memory stays flat."""

    def key(entry: _Entry) -> Any:
        return _natural_key(entry[0]), entry[0]

    with os.scandir(folder) as found:
        entries = ((entry.name, _is_folder(entry)) for entry in found)
        run = sorted(islice(entries, _NAMES_IN_MEMORY), key=key)
        if len(run) < _NAMES_IN_MEMORY:
            yield from run
            return
        with tempfile.TemporaryFile() as file:
            runs = []
            while run:
                runs.append(_read_run(file, file.tell(), len(run)))
                file.writelines(map(pickle.dumps, run))
                run = sorted(islice(entries, _NAMES_IN_MEMORY), key=key)
            yield from heapq.merge(*runs, key=key)


def _read_run(file: IO[bytes], offset: int, count: int) -> Iterator[_Entry]:
    for _ in range(count):
        file.seek(offset)
        entry, offset = pickle.load(file), file.tell()
        yield entry


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # A link to itself
        return False


def expand_folders(sources: Iterable[Any], ignored: dict[str, str]) -> Iterator[Any]:
    """The sources, with each folder replaced by the images under it."""
    for source in sources:
        if isinstance(source, str | os.PathLike) and Path(source).is_dir():
            images = walk_images(os.fspath(source), ignored)
            first = next(images, None)
            if first is None:
                yield source  # The reader then reports it, in its place among the others.
            else:
                yield first
                yield from images
        else:
            yield source
