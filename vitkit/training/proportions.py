"""What the images' shapes and sizes call for: padding or stretching, a grid of patches, or another backbone."""

import io
import math
from collections import defaultdict
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image, UnidentifiedImageError

from ..data.splits import Split
from ..image_reading import read_image
from ..preprocessor import LONGEST_SIDE
from ..support.image_files import content_of

_ALIKE = math.log(1.1)  # Shapes within this factor are stretched alike, so nothing is lost.
_FAR_APART = math.log(3)  # Past this, a round thing in one image is stretched beyond a long one in another.
_WIDEST_CAMERA = math.log(1.8)
_CLEAR = 4  # standard errors
_USUAL_PATCHES, _MOST_PATCHES, _SIZED_IMAGES = 1024, 1600, 16
_THUMBNAIL_SIDE = 48
_MOST_SCALING = 4  # of an image's area. Enlarging it more shows nothing new, and shrinking it more hides small defects.


def needs_padding(train: Split, aspects: np.ndarray) -> bool:
    """Where stretching would hide what may tell the classes apart. `aspects` are widths over heights."""
    shapes = np.log(aspects)
    is_one_camera = _range(abs(shapes)) < _ALIKE / 2 and np.median(abs(shapes)) < _WIDEST_CAMERA  # held either way
    if _range(shapes) <= _ALIKE or is_one_camera:
        return False
    return _range(shapes) > _FAR_APART or _differ_by_class(shapes, train) or _differ_by_class(abs(shapes), train)


def size_for_patches(train: Split, aspects: np.ndarray, patch: tuple[int, ...]) -> list[int]:
    """The [height, width] for a patch head, in the images' proportions. Large ones get more patches."""
    side = math.isqrt(_MOST_SCALING * _MOST_PATCHES * math.prod(patch))
    areas = [math.prod(read_image(image, min_side=side, bit_depth=None).size) for image in train.peek(_SIZED_IMAGES)]
    own = np.median(areas) / math.prod(patch)
    count = min(np.clip(_USUAL_PATCHES, own / _MOST_SCALING, own * _MOST_SCALING), _MOST_PATCHES)
    aspect = math.exp(np.log(aspects).mean()) * patch[0] / patch[1]
    rows, columns = (
        np.clip(round(math.sqrt(count * each)), 2, LONGEST_SIDE // max(patch)) for each in (1 / aspect, aspect)
    )
    return [int(rows) * patch[0], int(columns) * patch[1]]


def are_jpeg_thumbnails(train: Split) -> bool:
    """Enlarged to a backbone's size, their compression marks are larger than a patch."""
    return bool(np.mean(list(map(_is_jpeg_thumbnail, train.peek(_SIZED_IMAGES)))) > 0.5)


def _is_jpeg_thumbnail(image: Any) -> bool:
    content = content_of(image)
    if isinstance(content, str | bytes):
        file = io.BytesIO(content) if isinstance(content, bytes) else content
        with (
            suppress(UnidentifiedImageError, Image.DecompressionBombError),
            Image.open(file, formats=["JPEG"]) as opened,
        ):
            return _is_jpeg_thumbnail(opened)
    return isinstance(content, Image.Image) and content.format == "JPEG" and max(content.size) <= _THUMBNAIL_SIDE


def _range(values: np.ndarray) -> float:
    """Without the odd one out."""
    return float(np.ptp(np.quantile(values, [0.02, 0.98])))


def _differ_by_class(values: np.ndarray, train: Split) -> bool:
    by_class = defaultdict(list)
    for value, labels in zip(values, train.labels, strict=True):
        by_class[labels].append(value)
    means, counts = (np.array([each(values) for values in by_class.values()]) for each in (np.mean, len))
    squares = sum(np.var(values) * len(values) for values in by_class.values())
    if len(values) == len(means):
        return False
    errors = np.sqrt(squares / (len(values) - len(means)) * (1 / counts - 1 / len(values)))
    gaps = abs(means - values.mean())
    return bool(((gaps > _ALIKE / 2) & (gaps > _CLEAR * errors) & (counts > 1)).any())
