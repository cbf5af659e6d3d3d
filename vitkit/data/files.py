"""Find the image files under a folder."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ..image_reading import looks_like_image
from .splits import natural_order

IMAGE_SUFFIXES = frozenset(
    f".{suffix}"
    for suffixes in (
        "jpg jpeg jpe jfif mpo png apng gif bmp dib tif tiff webp",
        "avif heic heif pgm ppm pbm pnm jp2 tga",
    )
    for suffix in suffixes.split()
)
# Pictures that we cannot decode are reported as unreadable, not passed over as if they were notes.
_UNDECODABLE = frozenset({".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".dcm", ".exr"})
_LITTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "__pycache__"}


def is_litter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _LITTER


def has_image_suffix(name: str) -> bool:
    return name[name.rfind(".") :].lower() in IMAGE_SUFFIXES


def walk_images(folder: str, ignored: dict[str, str], _parents: frozenset[str] = frozenset()) -> Iterator[str]:
    """Image files in natural order, following links; whatever else is there goes into `ignored`."""
    real = os.path.realpath(folder)
    if real in _parents:
        ignored[folder] = "a link to a folder that contains it"
        return
    with os.scandir(folder) as entries:
        is_folder = {entry.name: entry.is_dir() for entry in entries}
    if _parents and is_folder.keys() >= {"config.json", "model.safetensors"}:
        ignored[folder] = "a saved model"  # Its charts are not a class.
        return
    for name in natural_order(is_folder):
        path = f"{folder.rstrip(os.sep)}{os.sep}{name}"
        if is_litter(name):
            ignored[path] = "hidden or system file"
        elif is_folder[name]:
            yield from walk_images(path, ignored, _parents | {real})
        elif has_image_suffix(name) or Path(name).suffix.lower() in _UNDECODABLE or looks_like_image(path):
            yield path
        else:
            ignored[path] = "not an image"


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
