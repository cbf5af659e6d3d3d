"""Augment whole batches on their device.

Every choice is a function of `draws`, a row of uniform numbers for each image. The rows stay on the host, so that
nothing waits for the device; and an image's fate does not depend on which batch, process or run it is in.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import ndtri
from torch import Tensor

from ...support.machine import send
from ..recipe import Recipe
from . import pixel_ops as ops

_CROP, _COLOUR, _ERASE = slice(0, 7), slice(7, 15), slice(15, 20)
DRAWS = 20

# RandAugment's operations at a strength `s` in -1 to 1, in the form where a greater magnitude always does more.
_COLOUR_OPS: list[Callable[[Tensor, Tensor], Tensor]] = [
    lambda x, s: ops.autocontrast(x),
    lambda x, s: ops.equalize(x),
    lambda x, s: 255 - x,
    lambda x, s: ops.posterize(x, (4 - (4 * s.abs()).floor()).clamp(min=1)),
    lambda x, s: ops.solarize(x, 256 * (1 - s.abs())),
    lambda x, s: ops.solarize_add(x, 110 * s.abs()),
    lambda x, s: ops.saturation(x, 1 + 0.9 * s),
    lambda x, s: ops.contrast(x, 1 + 0.9 * s),
    lambda x, s: ops.brightness(x, 1 + 0.9 * s),
    lambda x, s: ops.sharpness(x, 1 + 0.9 * s),
]
GEOMETRIC_OPS = "rotate", "shear_x", "shear_y", "translate_x", "translate_y"


def to_device(values: np.ndarray, like: Tensor) -> Tensor:
    tensor = torch.from_numpy(np.array(values, np.float32 if values.dtype.kind == "f" else values.dtype))
    return send(tensor.pin_memory() if like.is_cuda else tensor, like.device)


def augment(images: Tensor, aspects: np.ndarray, draws: np.ndarray, size: tuple[int, int], recipe: Recipe) -> Tensor:
    """uint8 images to floats in 0-255 of the given size. `aspects` are the originals' width over height."""
    x = images.float()
    if recipe.crop < 1 or recipe.shift or x.shape[2:] != size:
        theta = to_device(crop_maps(draws[:, _CROP], aspects, size, recipe), x)
        x = ops.warp(x, theta, size, "bicubic" if x.shape[2] < size[0] else "bilinear")
    elif recipe.flip:
        x = torch.where(to_device(draws[:, _CROP][:, 6] < 0.5, x)[:, None, None, None], x.flip(3), x)
    if recipe.augment == "rand":
        for turn in np.split(draws[:, _COLOUR], 2, axis=1):
            _rand_augment(x, turn, recipe.magnitude)
    elif recipe.augment == "three":
        x = _three_augment(x, draws[:, _COLOUR])
    return x


def crop_maps(draws: np.ndarray, aspects: np.ndarray, size: tuple[int, int], recipe: Recipe) -> np.ndarray:
    """Random resized crop, shift by whole pixels, and flip, as one affine map per image."""
    area, ratio, left, top, across, down, flip = draws.T
    extent = np.ones((2, len(draws)))  # the crop's width and height, as shares of the image's
    if recipe.squash:
        aspects = np.full(len(draws), size[1] / size[0])
    if recipe.crop < 1:
        area, ratio = recipe.crop + (1 - recipe.crop) * area, (4 / 3) ** (2 * ratio - 1) * size[1] / size[0] / aspects
        extent = np.sqrt([area * ratio, area / ratio])
        extent /= np.maximum(extent.max(0), 1)  # A crop that does not fit shrinks, and keeps its shape.
    sides = np.array(size[::-1])[:, None]
    reach = np.round(recipe.shift * sides)
    shift = np.floor(np.array([across, down]) * (2 * reach + 1)) - reach
    theta = np.zeros((len(draws), 2, 3))
    theta[:, 0, 0], theta[:, 1, 1] = np.where(recipe.flip & (flip < 0.5), -extent[0], extent[0]), extent[1]
    theta[:, :, 2] = ((1 - extent) * (2 * np.array([left, top]) - 1) + 2 * shift / sides * extent).T
    return theta


def geometric_maps(kinds: np.ndarray, strength: np.ndarray, aspect: float) -> np.ndarray:
    """Affine maps for indices into GEOMETRIC_OPS: up to 30 degrees, a shear of 0.3, or 45% of a side."""
    rotate, shear_x, shear_y, across, down = (np.where(kinds == i, strength, 0) for i in range(len(GEOMETRIC_OPS)))
    cos, sin = np.cos(rotate * np.pi / 6), np.sin(rotate * np.pi / 6)
    rows = [[cos, (0.3 * shear_x - sin) / aspect, 0.9 * across], [(0.3 * shear_y + sin) * aspect, cos, 0.9 * down]]
    return np.array(rows).transpose(2, 0, 1)


def _apply(x: Tensor, chosen: np.ndarray, op: Callable[[Tensor, Tensor], Tensor], amounts: np.ndarray) -> None:
    if chosen.any():
        rows = to_device(np.flatnonzero(chosen), x)
        x.index_copy_(0, rows, op(x.index_select(0, rows), to_device(amounts[chosen], x)))


def _rand_augment(x: Tensor, draws: np.ndarray, magnitude: float) -> None:
    """One turn: each image draws one operation, which applies half the time, at the magnitude give or take 0.5."""
    which, chance, noise, sign = draws.T
    kinds = np.where(chance < 0.5, (which * (len(_COLOUR_OPS) + len(GEOMETRIC_OPS))).astype(int), -1)
    strength = np.clip(magnitude + 0.5 * ndtri(noise), 0, 10) / 10 * np.where(sign < 0.5, -1, 1)
    for kind, op in enumerate(_COLOUR_OPS):
        _apply(x, kinds == kind, op, strength)
    size = x.shape[2], x.shape[3]
    maps = geometric_maps(kinds - len(_COLOUR_OPS), strength, size[1] / size[0])
    _apply(x, kinds >= len(_COLOUR_OPS), lambda part, theta: ops.warp(part, theta, size, fill=128), maps)


def _three_augment(x: Tensor, draws: np.ndarray) -> Tensor:
    """DeiT-III: one of greyscale, solarise or blur, then colour jitter of 0.3."""
    kinds = (3 * draws[:, 0]).astype(int)
    _apply(x, kinds == 0, lambda part, _: ops.greyscale(part), kinds)
    _apply(x, kinds == 1, ops.solarize, np.full(len(x), 128.0))
    _apply(x, kinds == 2, ops.blur, 0.1 + 1.9 * draws[:, 1])
    for i, op in enumerate((ops.brightness, ops.contrast, ops.saturation)):
        x = op(x, to_device(0.7 + 0.6 * draws[:, 2 + i], x))
    return x


def erase(x: Tensor, draws: np.ndarray, chance: float, seed: int) -> Tensor:
    """Random erasing on normalised pixels: noise over 2% to a third of the area."""
    happens, area, ratio, top, left = draws[:, _ERASE].T
    sides = np.array(x.shape[2:])[:, None]
    area, ratio = (0.02 + (1 / 3 - 0.02) * area) * sides.prod(), 0.3 ** (2 * ratio - 1)
    extent = np.minimum(np.sqrt([area * ratio, area / ratio]).round(), sides) * (happens < chance)
    start = np.floor(np.array([top, left]) * (sides - extent + 1))
    rows, columns = (
        to_device((np.arange(side) >= first[:, None]) & (np.arange(side) < (first + length)[:, None]), x)
        for side, first, length in zip(x.shape[2:], start, extent, strict=True)
    )
    noise = send(torch.randn(x.shape[1:], generator=torch.Generator().manual_seed(seed)), x.device)
    return torch.where(rows[:, None, :, None] & columns[:, None, None], noise, x)


@dataclass(frozen=True)
class Mix:
    """One update's mixup or CutMix. Each image keeps `share` of itself, and takes the rest from its partner."""

    share: float
    box: tuple[slice, slice] | None = None

    @classmethod
    def draw(cls, rng: np.random.Generator, size: tuple[int, int], recipe: Recipe) -> "Mix | None":
        if not (recipe.mixup or recipe.cutmix) or rng.random() >= recipe.mix_chance:
            return None
        if not recipe.cutmix or (recipe.mixup and rng.random() < 0.5):
            return cls(float(rng.beta(recipe.mixup, recipe.mixup)))
        sides = np.array(size)
        extent = sides * np.sqrt(1 - rng.beta(recipe.cutmix, recipe.cutmix))
        centre = rng.random(2) * sides
        start, stop = (
            np.clip(edge.round(), 0, sides).astype(int).tolist() for edge in (centre - extent / 2, centre + extent / 2)
        )
        box = slice(start[0], stop[0]), slice(start[1], stop[1])
        return cls(1 - (stop[0] - start[0]) * (stop[1] - start[1]) / (size[0] * size[1]), box)

    def pixels(self, x: Tensor) -> Tensor:
        if self.box is None:
            return self.labels(x)
        mixed = x.clone()
        mixed[..., self.box[0], self.box[1]] = _partners(x[..., self.box[0], self.box[1]])
        return mixed

    def labels(self, rows: Tensor) -> Tensor:
        return torch.lerp(_partners(rows), rows, self.share)


def _partners(x: Tensor) -> Tensor:
    """Images pair up as neighbours: 0 with 1, 2 with 3."""
    return x.unflatten(0, (-1, 2)).flip(1).flatten(0, 1)
