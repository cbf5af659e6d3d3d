"""A few kilobytes of each image, by which its near-duplicates are found."""

from typing import NamedTuple

import numpy as np
from PIL import Image

SIDE, COLOUR_SIDE = 64, 24
TURNS = 8  # the quarter turns, each also mirrored; number 0 changes nothing
_EDGE = 0.06  # of each side. It is left out, since a frame that a copy has lost would mislead the comparison.


class Sketch(NamedTuple):
    grey: np.ndarray  # (SIDE, SIDE)
    colours: np.ndarray  # (3, COLOUR_SIDE, COLOUR_SIDE)
    side: int  # the picture's shorter one, as it was decoded

    @classmethod
    def of(cls, picture: Image.Image) -> "Sketch":
        colours = picture.resize((COLOUR_SIDE, COLOUR_SIDE), Image.Resampling.BOX, _middle(picture))
        return cls(grey_middle(picture, SIDE), np.asarray(colours).transpose(2, 0, 1), min(picture.size))


def grey_middle(picture: Image.Image, side: int) -> np.ndarray:
    grey = picture.convert("L")
    return np.asarray(grey.resize((side, side), Image.Resampling.LANCZOS, _middle(picture), reducing_gap=3))


def turned(squares: np.ndarray, turn: int) -> np.ndarray:
    """A view of (..., side, side) values, under one of the `TURNS`."""
    if turn & 1:
        squares = squares[..., ::-1]
    if turn & 2:
        squares = squares[..., ::-1, :]
    return squares.swapaxes(-1, -2) if turn & 4 else squares


def _middle(picture: Image.Image) -> tuple[float, float, float, float]:
    width, height = picture.size
    return width * _EDGE, height * _EDGE, width * (1 - _EDGE), height * (1 - _EDGE)
