"""Tell an image file from another without decoding it."""

from pathlib import Path
from typing import IO, Any

from ..image_reading import DECODER_ERRORS, HEIC_BRANDS, SIGNATURES, open_image
from ..image_reading import UNSUPPORTED_SUFFIXES as UNSUPPORTED_SUFFIXES


def content_of(image: Any) -> Any:
    """The bytes or the path in a cell of `datasets`. Any other image is its own content."""
    return image.get("bytes") or image.get("path") if isinstance(image, dict) else image


def looks_like_image(path: str) -> bool:
    """Whether a file begins as an image does, whatever its name."""
    if not Path(path).is_file():
        return False
    with Path(path).open("rb") as file:
        return begins_as_image(file)


def begins_as_image(file: IO[bytes]) -> bool:
    start = file.read(132)
    if start.startswith(SIGNATURES[:5]) or start[8:12] in HEIC_BRANDS or start[128:] == b"DICM":
        return True
    try:
        return bool(open_image(file).format)
    except DECODER_ERRORS:
        return False
