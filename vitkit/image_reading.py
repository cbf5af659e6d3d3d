"""Any picture, in any usual form, as the upright 8-bit sRGB image that a person would see."""

import errno
import importlib
import io
import logging
import os
import re
import struct
import sys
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
BIT_DEPTHS = 8, 10, 12, 14, 16  # what cameras and scanners fill of a 16-bit value
OWN_DEPTH = "own_bit_depth"  # key in a result's `info`, if a 16-bit source was read at its own depth
UNSUPPORTED_SUFFIXES = frozenset(
    f".{suffix}"
    for suffixes in (
        "3fr arw cr2 cr3 crw dcr dng erf fff gpr iiq k25 kdc mef mos",
        "mrw nef nrw orf pef raf raw rw2 rwl sr2 srf srw x3f",
        "dcm dicom ima exr jxl",
    )
    for suffix in suffixes.split()
)
PLACEHOLDER = ".icloud"  # iCloud leaves .NAME.icloud in the place of a file that is not downloaded.

_LARGE, _STRIP = 80_000_000, 4_000_000  # pixels: an image past the first is converted in strips of the second
_MOST_32_BIT_PIXELS = 100_000_000  # Their range is found from all of their values, so they cannot go in strips.
_DEEP_COLOUR = re.compile(r";16[BLN]|, 65535\)")  # in the arguments of a decoder
_LOW_BYTE = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}  # the other byte order
_UNSUPPORTED = re.compile(
    r"unsupported|not (supported|available|implemented)|unimplemented|cannot handle|unknown pixel"
)
_OTHER_PICTURES = re.compile(rb"\xff\x0a|....JXL |v/1\x01|....ftypcrx|%PDF|.{128}DICM|.*<svg", re.DOTALL)
_OTHER_FORMAT = "an unsupported format (JPEG XL, EXR, camera RAW, PDF, DICOM or SVG); save it again as PNG or JPEG"
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
HEIC_BRANDS = b"heic", b"heix", b"hevc", b"heim", b"heis", b"mif1", b"msf1"
SIGNATURES = b"\xff\xd8", b"\x89PNG", b"GIF8", b"II*\0", b"MM\0*", b"RIFF", b"BM"
DECODER_ERRORS = OSError, SyntaxError, EOFError, RuntimeError, ValueError, IndexError, struct.error
_limit_lock = threading.Lock()
logger = logging.getLogger("vitkit")


class ImageError(ValueError):
    """An input that cannot be read as an image; the message names it and says why."""


class UnreachableImage(ImageError):
    """The system did not hand over the file. Nothing is known of its content, and later it may."""


def read_image(
    source: Any, *, min_side: int | None = None, input_data_format: str | None = None, bit_depth: int | None = 16
) -> Image.Image:
    """Read a path, bytes, binary file, `datasets` image cell, PIL image, array or tensor as upright 8-bit RGB.

    With `min_side`, a large image may be decoded at a reduced size whose shorter side is at least that.
    `input_data_format` ("channels_first" or "channels_last") settles an array whose shape could be either.
    `bit_depth` is how many bits of 16-bit values are in use; values past that are white. None takes the fewest that
    hold this image, which suits a thumbnail, but not a model: a dark picture would come out as bright as any other.
    """
    name = image_name(source)
    if bit_depth is not None:
        require_bit_depth(bit_depth)
    if isinstance(source, dict):
        source = source["bytes"] if source.get("bytes") is not None else source.get("path")
    try:
        if isinstance(source, Image.Image) and bit_depth != 16:
            source = _file_if_deep_colour(source)
        if isinstance(source, Image.Image):
            return _to_rgb(source, name, bit_depth)
        if is_array(source):
            return _array_to_rgb(channels_last(source, range(1, 5), input_data_format), name, bit_depth)
        if isinstance(source, bytes | bytearray | memoryview):
            return _decode(io.BytesIO(source), min_side, name, bit_depth)
        if isinstance(source, str | os.PathLike):
            with Path(source).open("rb") as file:
                return _decode(file, min_side, name, bit_depth)
        if hasattr(source, "read"):
            return _decode(io.BytesIO(source.read()), min_side, name, bit_depth)
        raise ImageError("not an image; give a path, bytes, a PIL image, an array or a tensor")
    except ImageError as error:
        raise ImageError(f"{name}: {error}") from None
    except IsADirectoryError as error:
        raise ImageError(f"{name}: a folder, with no images to read; give image files") from error
    except PermissionError as error:
        raise ImageError(f"{name}: {str(error.strerror).lower()}; check the path") from error
    except DECODER_ERRORS as error:
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):  # A damaged file asks for bad seeks.
            raise UnreachableImage(f"{name}: {str(error.strerror).lower()}; check the path") from error
        raise ImageError(f"{name}: {_fault(error)}") from error


def require_bit_depth(bit_depth: int) -> None:
    if bit_depth not in range(8, 17):
        raise ValueError(f"a bit depth of {bit_depth!r} is not possible; give a whole number from 8 to 16")


def _fault(error: BaseException) -> str:
    is_unknown_code = isinstance(error.__cause__, KeyError)  # such as a TIFF's compression
    if isinstance(error, NotImplementedError) or is_unknown_code or _UNSUPPORTED.search(str(error).lower()):
        return f"an unsupported variant of its format ({error}); save it again as PNG or JPEG"
    return f"truncated or damaged ({error}); restore or remove it"


def image_name(source: Any) -> str:
    if isinstance(source, dict):
        return str(source.get("path") or "image bytes")
    if isinstance(source, str | os.PathLike):
        return os.fsdecode(source)
    return str(getattr(source, "filename", "") or f"<{type(source).__name__}>")


def each_image(images: Any) -> Iterable[Any]:
    """A batch or other iterable of images as it is, and a single image as a list of one."""
    images = as_list(images)
    single = images.ndim < 4 if is_array(images) else isinstance(images, str | bytes | bytearray | memoryview | dict)
    return [images] if single or hasattr(images, "read") or not isinstance(images, Iterable) else images


def as_list(data: Any) -> Any:
    """A numpy, pandas or Arrow array of paths or other objects as a list, with a tuple for a row. Pixels stay."""
    if not hasattr(data, "__array__") or hasattr(data, "detach") or hasattr(data, "columns"):
        return data
    array = np.asarray(data)
    if array.dtype.kind not in "OSTU":
        return data
    return list(map(tuple, array.tolist())) if array.ndim == 2 else array.tolist()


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


def to_uint8(array: np.ndarray, bit_depth: int = 16) -> np.ndarray:
    """Scale by type where the type tells the range, and by value where the values leave no doubt."""
    if array.dtype == np.uint8:
        return array
    if _is_uint16(array):
        white = 2**bit_depth - 1
        return ((array.clip(0, white).astype(np.uint32) * 255 + white // 2) // white).astype(np.uint8)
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


def _is_uint16(array: np.ndarray) -> bool:
    return array.dtype.kind == "u" and array.dtype.itemsize == 2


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


def open_image(file: IO[bytes]) -> Any:
    file.seek(0)
    with _our_pixel_limit():
        return Image.open(file, formats=_formats())


def _decode(file: IO[bytes], min_side: int | None, name: str, bit_depth: int | None) -> Image.Image:
    start = file.read(512)
    if not start:
        raise ImageError("the file is empty; restore or remove it")
    try:
        image = open_image(file)
    except UnidentifiedImageError:
        raise ImageError(_why_unidentified(file, start, name)) from None
    pixels = image.width * image.height
    limit = _MOST_32_BIT_PIXELS if image.mode in ("I", "F") else MAX_PIXELS
    if pixels > limit:
        raise ImageError(f"{image.width}x{image.height} is past the limit of {limit:,} pixels; shrink it first")
    if min_side and image.format in ("JPEG", "MPO"):  # A HEIC file would give its thumbnail.
        image.draft(None, (min_side, min_side))
    if _is_planar(image) and not image.use_load_libtiff:  # Pillow would take each byte for a pixel.
        raise ImageError("a 16-bit TIFF with a plane for each colour is not supported; save it again as PNG")
    twin = _low_byte_twin(file) if bit_depth != 16 and _is_deep_colour(image) else None
    with _our_pixel_limit() if pixels > _LARGE else nullcontext():  # Some decoders check again.
        return _to_rgb(image, name, bit_depth, owned=True, min_side=min_side, twin=twin)


def _why_unidentified(file: IO[bytes], start: bytes, name: str) -> str:
    if name.endswith(PLACEHOLDER):
        return "iCloud's placeholder for a photo that is not on this computer; download it"
    if has_unsupported_suffix(name):
        return _OTHER_FORMAT
    if start[4:8] == b"ftyp" and start[8:12] in HEIC_BRANDS and "HEIF" not in _formats():
        return "HEIC needs the extra vitkit[heic]; run `pip install pillow-heif`"
    for kind in _formats():  # Pillow keeps the reason to itself, so ask the format that claims the file.
        opener, claims = Image.OPEN[kind]
        try:
            if claims and claims(start[:16]) is True:
                file.seek(0)
                opener(file, "")
        except (*DECODER_ERRORS, TypeError) as error:
            if start.startswith(SIGNATURES) or start[4:8] == b"ftyp":
                return _fault(error)
    if _OTHER_PICTURES.match(start):
        return _OTHER_FORMAT
    return "not an image in any known format; replace or remove it"


def has_unsupported_suffix(name: str) -> bool:
    return name[name.rfind(".") :].lower() in UNSUPPORTED_SUFFIXES


def _is_preview(image: Image.Image, name: str) -> bool:
    """Most RAW files are TIFFs, of which Pillow sees only the first picture. Not all makers mark that as reduced."""
    if image.format != "TIFF":
        return False
    is_reduced = _tiff_tag(image, ExifTags.Base.NewSubfileType) in (1, 3)
    return is_reduced or has_unsupported_suffix(name)


def _array_to_rgb(array: np.ndarray, name: str, bit_depth: int | None) -> Image.Image:
    colours = array[..., :3] if array.shape[2] > 2 else array[..., :1]
    own_depth = _depth_holding([colours >> 8], colours.size) if bit_depth is None and _is_uint16(array) else None
    pixels = to_uint8(array, bit_depth or own_depth or 16)
    image = _to_rgb(Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels), name, 16)
    image.info = {OWN_DEPTH: own_depth} if own_depth else {}
    return image


def _to_rgb(
    image: Image.Image,
    name: str,
    bit_depth: int | None,
    owned: bool = False,
    min_side: int | None = None,
    twin: Image.Image | None = None,
) -> Image.Image:
    if _is_preview(image, name):
        raise ImageError("an unsupported format (camera RAW, or a TIFF that begins with a thumbnail); save it as JPEG")
    source, storage, is_deep_colour = image, _storage(image), _is_deep_colour(image)  # Loading forgets the tiles.
    image.load()
    turn = _TURNS.get(_orientation(image, name))
    own_depth = _own_depth(image, is_deep_colour) if bit_depth is None else None
    depth = bit_depth or own_depth or 16
    if is_deep_colour and depth < 16 and twin is not None:
        _add_low_bytes(image, twin, depth)
        storage = ""
    elif is_deep_colour and bit_depth not in (None, 16):
        raise ImageError(f"{depth}-bit colour cannot be read from this kind of 16-bit file; save it again as PNG")
    if source.width * source.height > _LARGE and source.mode not in ("I", "F"):
        image = _flattened_in_strips(source, storage, name, depth, min_side)
        if owned:
            source.close()
    else:
        image = _flattened(source, source, storage, name, depth)
    if turn is not None:
        image = image.transpose(turn)
    if image is source:  # A plain image, so that no file's metadata is applied a second time.
        image = image._new(image.im) if owned else image.copy()
    image.info = {OWN_DEPTH: own_depth} if own_depth else {}
    return image


def _flattened(image: Image.Image, source: Image.Image, storage: str, name: str, bit_depth: int) -> Image.Image:
    """`source`, or a part of it, as opaque sRGB."""
    profile, key = image.info.get("icc_profile"), image.info.get("transparency")
    alpha = None
    if image.mode[0] in "IF":
        values = np.asarray(image)
        alpha = None if key is None else Image.fromarray(values != key)
        image = _deep_grey(values, source, bit_depth)
    elif key is not None and _DEEP_COLOUR.search(storage):  # Pillow has kept the high bytes.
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
    return image


def _flattened_in_strips(
    source: Image.Image, storage: str, name: str, bit_depth: int, min_side: int | None
) -> Image.Image:
    """Each step of flattening makes a copy, and a few copies of the whole would not fit in memory."""
    factor = max(1, min(min(source.size) // min_side, 16)) if min_side else 1
    result = Image.new("RGB", (-(-source.width // factor), -(-source.height // factor)))
    for box in _strips(source, factor):
        strip = _flattened(source.crop(box), source, storage, name, bit_depth)
        result.paste(strip.reduce(factor), (0, box[1] // factor))
    return result


def _strips(image: Image.Image, factor: int = 1) -> list[tuple[int, int, int, int]]:
    rows = factor * max(1, _STRIP // image.width // factor)
    return [(0, top, image.width, min(top + rows, image.height)) for top in range(0, image.height, rows)]


def _orientation(image: Image.Image, name: str) -> int:
    try:
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    except DECODER_ERRORS:
        logger.warning(f"{name}: its EXIF data is damaged, so it is read as stored")
        return 1


def _storage(image: Image.Image) -> str:
    return str([tile[3] for tile in getattr(image, "tile", ())])


def _tiff_tag(image: Image.Image, tag: int) -> Any:
    return getattr(image, "tag_v2", {}).get(tag)


def _is_packed_12_bit(image: Image.Image) -> bool:
    """Such a TIFF states its own depth."""
    return bool(_tiff_tag(image, ExifTags.Base.BitsPerSample) == (12,))


def _is_planar(image: Image.Image) -> bool:
    has_planes = _tiff_tag(image, ExifTags.Base.PlanarConfiguration) == 2 and len(image.getbands()) > 1
    return has_planes and 16 in _tiff_tag(image, ExifTags.Base.BitsPerSample)


def _is_deep_colour(image: Image.Image) -> bool:
    """Whether an image that is not yet loaded has 16-bit values, of which Pillow will keep the high bytes."""
    return image.mode[0] not in "IF" and bool(_DEEP_COLOUR.search(_storage(image)))


def _own_depth(image: Image.Image, is_deep_colour: bool) -> int | None:
    """None unless it has 16-bit values."""
    strips = (np.asarray(image.crop(box)) for box in _strips(image))
    if is_deep_colour:
        return _depth_holding((np.atleast_3d(strip)[..., :3] for strip in strips), 3 * image.width * image.height)
    if image.mode[0] == "I" and not _is_packed_12_bit(image):
        return _depth_holding((strip >> 8 for strip in strips), image.width * image.height)
    return None


def _depth_holding(high_bytes: Iterable[np.ndarray], count: int) -> int:
    """The fewest bits that hold `count` values, but for a sensor's few hot pixels."""
    hot = min(24, count // 64) + count // 10_000
    # In NumPy 2.0 to 2.2, comparing uint8 with 256 can crash.
    past = np.sum([[np.count_nonzero(part > 2 ** (depth - 8) - 1) for depth in BIT_DEPTHS] for part in high_bytes], 0)
    return next((depth for depth, number in zip(BIT_DEPTHS, past, strict=True) if number <= hot), 16)


def _deep_grey(values: np.ndarray, source: Image.Image, bit_depth: int) -> Image.Image:
    """16-bit, 32-bit or float grey as 8 bits."""
    if values.dtype.kind != "f" and values.min() >= 0 and values.max() <= 65535:
        values = values.astype(np.uint16)
    grey = to_uint8(values, 12 if _is_packed_12_bit(source) else bit_depth)
    white_is_zero = _tiff_tag(source, ExifTags.Base.PhotometricInterpretation) == 0
    return Image.fromarray(255 - grey if white_is_zero else grey)


def _low_byte_twin(file: IO[bytes]) -> Image.Image | None:
    """A 16-bit colour file opened again with its byte order swapped, so that Pillow keeps the bytes that it drops."""
    twin = open_image(file)
    if twin.format not in ("PNG", "TIFF") or _is_planar(twin) or "RGBa" in _storage(twin):
        return None

    def swapped(rawmode: str) -> str:
        # Grey with alpha has no other order. As ARGB, its low grey byte lands in red, where `_add_low_bytes` looks.
        return "ARGB" if rawmode == "LA;16B" else rawmode[:-1] + _LOW_BYTE[rawmode[-1]]

    twin.info["is_grey"] = "LA;16B" in _storage(twin)
    twin.tile = [
        tile._replace(args=swapped(tile.args) if twin.format == "PNG" else (swapped(tile.args[0]), *tile.args[1:]))
        for tile in twin.tile
    ]
    return twin


def _add_low_bytes(image: Image.Image, twin: Image.Image, bit_depth: int) -> None:
    """Turn `image` from the high bytes of its values into their 8-bit picture."""
    for box in _strips(image):
        low = np.asarray(twin.crop(box))
        low = low[..., [0, 0, 0, 2]] if twin.info["is_grey"] else low
        pixels = to_uint8(np.asarray(image.crop(box)).astype(np.uint16) << 8 | low, bit_depth)
        image.paste(Image.frombytes(image.mode, pixels.shape[1::-1], pixels.tobytes()), box)
    if "transparency" in image.info:
        image.info["transparency"] = tuple(
            to_uint8(np.array(image.info["transparency"], np.uint16), bit_depth).tolist()
        )


def _file_if_deep_colour(image: Any) -> Any:
    """In place of a PIL image of 16-bit colour, the file that it came from, which still has the low bytes."""
    if image.format not in ("PNG", "TIFF") or image.mode[0] in "IF" or image.tell():
        return image
    if image.tile and _is_deep_colour(image):
        image.fp.seek(0)
        return image.fp.read()
    if image.tile or not image.filename or not Path(image.filename).is_file():
        return image
    with Path(image.filename).open("rb") as file:
        stored = open_image(file)
        is_unchanged = _is_deep_colour(stored) and stored.size == image.size and stored.tobytes() == image.tobytes()
    return image.filename if is_unchanged else image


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
