"""Any picture, in any usual form, as the upright 8-bit sRGB image that a person would see."""

import importlib
import io
import logging
import os
import re
import struct
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, lru_cache
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

MAX_PIXELS = 300_000_000
MOST_UNIT_FLOAT = 1.001  # Floats up to this are pixels in 0-1.
DEEP_PEAK = "peak_16_bit"  # key in a result's `info`: the brightest value of a 16-bit source
UNSUPPORTED_SUFFIXES = frozenset({".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".dcm", ".exr"})

_LARGE, _STRIP = 80_000_000, 4_000_000  # pixels: an image past the first is converted in strips of the second
_MOST_32_BIT_PIXELS = 100_000_000  # Their range is found from all of their values, so they cannot go in strips.
_UNSUPPORTED = re.compile(
    r"unsupported|not (supported|available|implemented)|unimplemented|cannot handle|unknown pixel"
)
_OTHER_PICTURES = re.compile(rb"\xff\x0a|....JXL |v/1\x01|....ftypcrx|%PDF|.{128}DICM|.*<svg", re.DOTALL)
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_HEIC_BRANDS = b"heic", b"heix", b"hevc", b"heim", b"heis", b"mif1", b"msf1"
_SIGNATURES = b"\xff\xd8", b"\x89PNG", b"GIF8", b"II*\0", b"MM\0*", b"RIFF", b"BM"
_DECODER_ERRORS = OSError, SyntaxError, EOFError, RuntimeError, ValueError, IndexError, struct.error
_limit_lock = threading.Lock()
logger = logging.getLogger("vitkit")


class ImageError(ValueError):
    """An input that cannot be read as an image; the message names it and says why."""


def read_image(source: Any, *, min_side: int | None = None, input_data_format: str | None = None) -> Image.Image:
    """Read a path, bytes, binary file, `datasets` image cell, PIL image, array or tensor as upright 8-bit RGB.

    With `min_side`, a large image may be decoded at a reduced size whose shorter side is at least that.
    `input_data_format` ("channels_first" or "channels_last") settles an array whose shape could be either.
    """
    name = image_name(source)
    if isinstance(source, dict):
        source = source["bytes"] if source.get("bytes") is not None else source.get("path")
    try:
        if isinstance(source, Image.Image):
            return _to_rgb(source, name)
        if is_array(source):
            pixels = to_uint8(channels_last(source, range(1, 5), input_data_format))
            return _to_rgb(Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels), name)
        if isinstance(source, bytes | bytearray | memoryview):
            return _decode(io.BytesIO(source), min_side, name)
        if isinstance(source, str | os.PathLike):
            with Path(source).open("rb") as file:
                return _decode(file, min_side, name)
        if hasattr(source, "read"):
            return _decode(io.BytesIO(source.read()), min_side, name)
        raise ImageError("not an image; give a path, bytes, a PIL image, an array or a tensor")
    except ImageError as error:
        raise ImageError(f"{name}: {error}") from None
    except IsADirectoryError as error:
        raise ImageError(f"{name}: a folder, with no images to read; give image files") from error
    except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
        raise ImageError(f"{name}: {str(error.strerror).lower()}; check the path") from error
    except _DECODER_ERRORS as error:
        raise ImageError(f"{name}: {_fault(error)}") from error


def _fault(error: BaseException) -> str:
    is_unknown_code = isinstance(error.__cause__, KeyError)  # such as a TIFF's compression
    if isinstance(error, NotImplementedError) or is_unknown_code or _UNSUPPORTED.search(str(error).lower()):
        return f"an unsupported variant of its format ({error}); save it again as PNG or JPEG"
    return f"truncated or damaged ({error}); restore or remove it"


def looks_like_image(path: str) -> bool:
    """Whether a file begins as an image does, whatever its name."""
    if not Path(path).is_file():
        return False
    with Path(path).open("rb") as file:
        start = file.read(12)
        if start.startswith(_SIGNATURES[:5]) or start[8:] in _HEIC_BRANDS:
            return True
        try:
            with _our_pixel_limit():
                return bool(Image.open(file, formats=_formats()).format)
        except _DECODER_ERRORS:
            return False


def image_name(source: Any) -> str:
    if isinstance(source, dict):
        return str(source.get("path") or "image bytes")
    if isinstance(source, str | os.PathLike):
        return os.fsdecode(source)
    return str(getattr(source, "filename", "") or f"<{type(source).__name__}>")


def each_image(images: Any) -> Iterable[Any]:
    """A batch or other iterable of images as it is, and a single image as a list of one."""
    single = images.ndim < 4 if is_array(images) else isinstance(images, str | bytes | bytearray | memoryview | dict)
    return [images] if single or hasattr(images, "read") or not isinstance(images, Iterable) else images


def is_array(source: Any) -> bool:
    return isinstance(source, np.ndarray) or hasattr(source, "detach")


def channels_last(array: Any, counts: range, data_format: str | None) -> np.ndarray:
    """An array or tensor as (height, width, channels), where the number of channels is one of `counts`."""
    if not isinstance(array, np.ndarray):
        array = (array.float() if array.is_floating_point() else array).detach().cpu().numpy()
    if array.ndim == 2:
        array, data_format = array[..., None], "channels_last"
    first = array.ndim == 3 and array.shape[0] in counts and data_format != "channels_last"
    last = array.ndim == 3 and array.shape[2] in counts and data_format != "channels_first"
    if first and last and array.size > 1:
        raise ImageError(
            f"shape {array.shape} is ambiguous; pass input_data_format='channels_first' or 'channels_last'"
        )
    if not (first or last) or not array.size:
        raise ImageError(f"shape {array.shape} is not one image; give at most {counts[-1]} channels, first or last")
    return array.transpose(1, 2, 0) if first else array


def to_uint8(array: np.ndarray) -> np.ndarray:
    """Scale by type where the type tells the range, and by value where the values leave no doubt."""
    if array.dtype == np.uint8:
        return array
    if array.dtype.kind == "u" and array.dtype.itemsize == 2:
        return ((array.astype(np.uint32) + 128) // 257).astype(np.uint8)
    if array.dtype.kind not in "biuf":
        raise ImageError(f"{array.dtype} values are not pixels; give uint8, uint16, or floats in 0-1")
    low, high = float(array.min()), float(array.max())
    if low >= -1e-3 and high <= MOST_UNIT_FLOAT and array.dtype.kind in "bf":
        return np.rint(array.astype(np.float32).clip(0, 1) * 255).astype(np.uint8)
    # Fractions a little above 1 could be overshooting 0-1 or a very dark 0-255.
    if low >= 0 and high <= 255 and (high > 16 or np.array_equal(array, np.rint(array))):
        return np.rint(array).astype(np.uint8)
    raise ImageError(
        f"{array.dtype} values from {low:g} to {high:g} have an ambiguous range; "
        "give uint8, uint16, or floats in 0-1 that are not yet normalised"
    )


@cache
def _formats() -> list[str]:
    Image.init()
    try:
        importlib.import_module("pillow_heif").register_heif_opener()
    except ImportError:
        logger.debug("pillow-heif is not installed, so HEIC files will be refused")
    # Left out: formats that Pillow hands to an outside program, or recognises but cannot decode.
    return [name for name in Image.ID if name not in {"EPS", "WMF", "MPEG", "BUFR", "GRIB", "HDF5"}]


@contextmanager
def _our_pixel_limit() -> Iterator[None]:
    """Pillow's own limit refuses a 200-megapixel photo, and can be changed only through a global."""
    with _limit_lock:
        theirs, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = theirs


def _decode(file: IO[bytes], min_side: int | None, name: str) -> Image.Image:
    start = file.read(512)
    if not start:
        raise ImageError("the file is empty; restore or remove it")
    file.seek(0)
    try:
        with _our_pixel_limit():
            image = Image.open(file, formats=_formats())
    except UnidentifiedImageError:
        raise ImageError(_why_unidentified(file, start)) from None
    pixels = image.width * image.height
    limit = _MOST_32_BIT_PIXELS if image.mode in ("I", "F") else MAX_PIXELS
    if pixels > limit:
        raise ImageError(f"{image.width}x{image.height} is past the limit of {limit:,} pixels; shrink it first")
    if min_side and image.format in ("JPEG", "MPO"):  # A HEIC file would give its thumbnail.
        image.draft(None, (min_side, min_side))
    with _our_pixel_limit() if pixels > _LARGE else nullcontext():  # Some decoders check again.
        return _to_rgb(image, name, owned=True, min_side=min_side)


def _why_unidentified(file: IO[bytes], start: bytes) -> str:
    if start[4:8] == b"ftyp" and start[8:12] in _HEIC_BRANDS and "HEIF" not in _formats():
        return "HEIC needs the extra vitkit[heic]; run `pip install pillow-heif`"
    for kind in _formats():  # Pillow keeps the reason to itself, so ask the format that claims the file.
        opener, claims = Image.OPEN[kind]
        try:
            if claims and claims(start[:16]) is True:
                file.seek(0)
                opener(file, "")
        except (*_DECODER_ERRORS, TypeError) as error:
            if start.startswith(_SIGNATURES) or start[4:8] == b"ftyp":
                return _fault(error)
    if _OTHER_PICTURES.match(start):
        return "an unsupported format (JPEG XL, EXR, camera RAW, PDF, DICOM or SVG); save it again as PNG or JPEG"
    return "not an image in any known format; replace or remove it"


def _to_rgb(image: Image.Image, name: str, owned: bool = False, min_side: int | None = None) -> Image.Image:
    source, storage = image, str([tile[3] for tile in getattr(image, "tile", ())])  # Loading forgets the tiles.
    image.load()
    turn = _TURNS.get(_orientation(image, name))
    if source.width * source.height > _LARGE and source.mode not in ("I", "F"):
        image, peak = _flattened_in_strips(source, storage, name, min_side)
        if owned:
            source.close()
    else:
        image, peak = _flattened(source, source, storage, name)
    if turn is not None:
        image = image.transpose(turn)
    if image is source:  # A plain image, so that no file's metadata is applied a second time.
        image = image._new(image.im) if owned else image.copy()
    image.info = {} if peak is None else {DEEP_PEAK: peak}
    return image


def _flattened(image: Image.Image, source: Image.Image, storage: str, name: str) -> tuple[Image.Image, int | None]:
    """`source`, or a part of it, as opaque sRGB; and its brightest value if it was 16-bit."""
    profile, key = image.info.get("icc_profile"), image.info.get("transparency")
    alpha, peak = None, None
    if image.mode[0] in "IF":
        values = np.asarray(image)
        alpha = None if key is None else Image.fromarray(values != key)
        image, peak = _deep_grey(values, getattr(source, "tag_v2", {}))
    elif ";16B" in storage or ";16L" in storage or ";16N" in storage:  # Pillow has kept the high bytes.
        peak = int(np.asarray(image)[..., :3].max()) * 257
        if key is not None:
            alpha = Image.fromarray((np.asarray(image) != np.array(key) >> 8).any(-1))
    elif isinstance(key, int) and image.mode == "L" and ("L;2" in storage or "L;4" in storage):
        top = 3 if "L;2" in storage else 15  # The pixels are scaled to 8 bits; the colour key may not be.
        alpha = Image.fromarray(np.asarray(image) != (key * 255 // top if key <= top else key))
    if alpha is None and image.has_transparency_data:
        image = image.convert("LA" if image.mode in ("1", "L", "LA", "La") else "RGBA")
        alpha = image.getchannel("A")
    mode = {"1": "L", "L": "L", "LA": "L", "CMYK": "CMYK"}.get(image.mode, "RGB")
    image = image if image.mode == mode else image.convert(mode)
    if profile and source.mode != "LAB":
        image = _to_srgb(image, profile, name)
    image = image if image.mode == "RGB" else image.convert("RGB")
    if alpha is not None:
        image = Image.composite(image, Image.new("RGB", image.size, "white"), alpha)
    return image, peak


def _flattened_in_strips(
    source: Image.Image, storage: str, name: str, min_side: int | None
) -> tuple[Image.Image, int | None]:
    """Each step of flattening makes a copy, and a few copies of the whole would not fit in memory."""
    factor = max(1, min(min(source.size) // min_side, 16)) if min_side else 1
    result = Image.new("RGB", (-(-source.width // factor), -(-source.height // factor)))
    rows, peaks = factor * max(1, _STRIP // source.width // factor), []
    for top in range(0, source.height, rows):
        part = source.crop((0, top, source.width, min(top + rows, source.height)))
        strip, peak = _flattened(part, source, storage, name)
        result.paste(strip.reduce(factor), (0, top // factor))
        peaks += [] if peak is None else [peak]
    return result, max(peaks, default=None)


def _orientation(image: Image.Image, name: str) -> int:
    try:
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    except _DECODER_ERRORS:
        logger.warning(f"{name}: its EXIF data is damaged, so it is read as stored")
        return 1


def _deep_grey(values: np.ndarray, tiff_tags: Any) -> tuple[Image.Image, int | None]:
    """16-bit, 32-bit or float grey as 8 bits, and the peak if it was 16-bit."""
    peak = None
    if values.dtype.kind != "f" and values.min() >= 0 and values.max() <= 65535:
        if tiff_tags.get(ExifTags.Base.BitsPerSample) == (12,):
            values = values * (65535 / 4095)
        values, peak = values.astype(np.uint16), int(values.max())
    grey = to_uint8(values)
    white_is_zero = tiff_tags.get(ExifTags.Base.PhotometricInterpretation) == 0
    return Image.fromarray(255 - grey if white_is_zero else grey), peak


def _to_srgb(image: Image.Image, profile: bytes, name: str) -> Image.Image:
    try:
        transform = _srgb_transform(profile, image.mode)
    except (OSError, ImageCms.PyCMSError):
        logger.warning(f"{name}: its colour profile is damaged or does not fit, so it is read as sRGB")
        return image
    return image if transform is None else transform.apply(image.convert(transform.input_mode))


@lru_cache(maxsize=32)
def _srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
    if mode == "L" and source.profile.xcolor_space.strip() == "RGB":
        mode = "RGB"
    transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    if mode == "RGB":  # Most profiles are sRGB under some name; those need no work.
        probe = np.random.default_rng(0).integers(0, 256, (16, 16, 3))
        if np.abs(np.asarray(transform.apply(Image.fromarray(probe.astype(np.uint8)))) - probe).max() <= 1:
            return None
    return transform
