"""32 bytes by which a photo is known again after it has been saved anew, resized or turned: a perceptual hash.

A model's vectors cannot do that. SigLIP's move further when a JPEG is saved again than they lie from another photo's.
"""

from collections.abc import Sequence

import numpy as np
from scipy.fft import dctn

from ...support.machine import batched
from .sketches import TURNS, Sketch, turned

_FREQUENCIES = 16  # a side; the sign of each is one bit
BYTES = _FREQUENCIES**2 // 8
_MOST_DIFFERENT = 0.08  # of the bits. Solar cells cut from one ingot differ in 0.09 and more.
# Under a fixed camera all photos are alike. So a copy must also be far nearer to its original than to the 4th nearest.
_RIVAL, _MOST_OF_RIVALS_DISTANCE = 3, 0.45


def fingerprints_of(sketches: Sequence[Sketch], turn: int = 0) -> np.ndarray:
    """(images, BYTES)"""
    spectra = (dctn(turned(sketch.grey, turn).astype(float))[:_FREQUENCIES, :_FREQUENCIES] for sketch in sketches)
    return np.array([np.packbits(spectrum > 1) for spectrum in spectra], np.uint8).reshape(-1, BYTES)


def are_copies(sketches: Sequence[Sketch], originals: np.ndarray) -> np.ndarray:
    """For each image, whether it shows one of the photos that have these fingerprints."""
    if not len(originals) or not sketches:
        return np.zeros(len(sketches), bool)
    theirs = _signs(originals).T
    found = []
    for part in batched(sketches, 256):
        likeness = np.full((len(part), len(originals)), -1, np.float32)
        for turn in range(TURNS):
            np.maximum(likeness, _signs(fingerprints_of(part, turn)) @ theirs / len(theirs), out=likeness)
        # The share of bits that differ. Chance makes it a half, which stands in for rivals that a small set lacks.
        distances = np.pad((1 - likeness) / 2, ((0, 0), (0, _RIVAL)), constant_values=0.5)
        nearest, rival = np.partition(distances, (0, _RIVAL))[:, (0, _RIVAL)].T
        found.append((nearest <= _MOST_DIFFERENT) & (nearest < _MOST_OF_RIVALS_DISTANCE * rival))
    return np.concatenate(found)


def _signs(fingerprints: np.ndarray) -> np.ndarray:
    return 2 * np.unpackbits(fingerprints, axis=1).astype(np.float32) - 1
