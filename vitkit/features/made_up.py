"""Pictures to calibrate int8 on. With the user's own, a photo's features would depend on the photos beside it."""

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from ..preprocessor import Preprocessor

_COUNT, _SIDE = 8, 448


def made_up_pixels(processor: Preprocessor) -> np.ndarray:
    """Shapes of all sizes that hide each other have much the statistics of photos."""
    pictures = np.stack([np.asarray(_picture(index).resize(processor.output_size[::-1])) for index in range(_COUNT)])
    return pictures.transpose(0, 3, 1, 2)[:, np.arange(processor.num_channels) % 3]


def _picture(index: int) -> Image.Image:
    """From nearly empty to crowded, and from clean to blurred and grainy."""
    rng, softness = np.random.default_rng(index), index % 3
    picture = Image.new("RGB", (_SIDE, _SIDE), _colour(rng))
    draw = ImageDraw.Draw(picture)
    for shape in range(10 * 4 ** (index % 4)):
        centre, reaches = rng.uniform(0, _SIDE, 2), (3 + _SIDE / 2 * rng.random() ** 4) * rng.uniform(0.3, 1, 2)
        (draw.ellipse if shape % 2 else draw.rectangle)([*(centre - reaches), *(centre + reaches)], _colour(rng))
    values = rng.normal(np.asarray(picture.filter(ImageFilter.GaussianBlur(softness))), 4 * softness)
    return Image.fromarray(values.clip(0, 255).astype(np.uint8))


def _colour(rng: np.random.Generator) -> tuple[int, ...]:
    return tuple(rng.normal(rng.uniform(0, 255), 40, 3).clip(0, 255).astype(int).tolist())
