"""Tell an image file from another without decoding it."""

from pathlib import Path

from ..image_reading import DECODER_ERRORS, HEIC_BRANDS, SIGNATURES, open_image

UNSUPPORTED_SUFFIXES = frozenset({".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".dcm", ".exr"})


def looks_like_image(path: str) -> bool:
    """Whether a file begins as an image does, whatever its name."""
    if not Path(path).is_file():
        return False
    with Path(path).open("rb") as file:
        start = file.read(12)
        if start.startswith(SIGNATURES[:5]) or start[8:] in HEIC_BRANDS:
            return True
        try:
            return bool(open_image(file).format)
        except DECODER_ERRORS:
            return False
