"""A few kilobytes of each image, by which its near-duplicates are found."""

from typing import NamedTuple

import numpy as np
from PIL import Image

SIDE = 64
_EDGE = 0.06  # of each side. It is left out, since a frame that a copy has lost would mislead the comparison.


class Sketch(NamedTuple):
    grey: np.ndarray  # (SIDE, SIDE)
    colours: np.ndarray  # (8, 8, 3)
    side: int  # the picture's shorter one, as it was decoded

    @classmethod
    def of(cls, picture: Image.Image) -> "Sketch":
        colours = np.asarray(picture.resize((8, 8), Image.Resampling.BOX))
        return cls(grey_middle(picture, SIDE), colours, min(picture.size))


def grey_middle(picture: Image.Image, side: int) -> np.ndarray:
    width, height = picture.size
    middle = width * _EDGE, height * _EDGE, width * (1 - _EDGE), height * (1 - _EDGE)
    return np.asarray(picture.convert("L").resize((side, side), Image.Resampling.LANCZOS, middle, reducing_gap=3))
