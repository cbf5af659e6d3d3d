"""Whether two thumbnails show the very same picture: lay one over the other, and compare their fine detail.

Different things of one kind, such as solar cells, agree in outline. Only two shots of one thing agree in detail.
"""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

# From coarse to fine: the side at which to compare, and the Gauss-Newton steps there.
_LEVELS = (16, 5), (32, 4), (64, 2)
_MARGIN = 0.85  # of each side; a slightly cropped copy has nothing to lay over the rest
_LEAST_OVERLAP, _MOST_STRETCH = 0.5, 0.4  # a share of the frame; the logarithm of a zoom
_TILES = 4  # along each side
_FAINTEST_DETAIL = 0.3  # of 255; anything less is rounding


def likeness(first: Tensor, second: Tensor) -> Tensor:
    """For (pairs, side, side) grey thumbnails, up to 1: how well their detail agrees over most of the picture."""
    first, second = first[:, None].float(), second[:, None].float()
    warp = torch.eye(2, 3).repeat(len(first), 1, 1)
    for side, steps in _LEVELS:
        if side <= max(32, first.shape[-1] // 2):
            warp = _refined(warp, _outline(first, side), _outline(second, side), steps)
    moved, inside = _moved(_detail(second), warp)
    stretch = torch.linalg.svdvals(warp[:, :, :2]).log().abs().amax(1)
    is_plausible = (inside.mean((1, 2, 3)) > _LEAST_OVERLAP) & (stretch < _MOST_STRETCH)
    return _agreement(_detail(first), moved, inside) * is_plausible


@cache
def _blurring(side: int, sigma: float) -> Tensor:
    places = torch.arange(side)
    return (-((places[:, None] - places) ** 2) / (2 * sigma**2)).softmax(1)


def _blurred(images: Tensor, sigma: float) -> Tensor:
    blurring = _blurring(images.shape[-1], sigma)
    return blurring @ images @ blurring.T


def _outline(images: Tensor, side: int) -> Tensor:
    """Small, smooth, and free of brightness and contrast."""
    small = _blurred(F.adaptive_avg_pool2d(images, side), 0.8)
    return _evened(small - _blurred(small, 3), 3)


def _evened(detail: Tensor, reach: float) -> Tensor:
    """At one contrast everywhere, so that a few strong edges cannot drown the rest."""
    return detail / (_blurred(detail**2, reach) + _FAINTEST_DETAIL**2).sqrt()


def _detail(images: Tensor) -> Tensor:
    return _blurred(images, 0.7) - _blurred(images, 1.6)


def _places(side: int) -> Tensor:
    """(side * side, 3): each pixel's x, y and 1, as `grid_sample` counts them."""
    axis = (torch.arange(side) + 0.5) / side * 2 - 1
    return F.pad(torch.cartesian_prod(axis, axis).flip(1), (0, 1), value=1)


def _moved(images: Tensor, warp: Tensor) -> tuple[Tensor, Tensor]:
    """The images under an affine warp, and ones where both they and the frame are clear of their edges."""
    side = images.shape[-1]
    places = _places(side)
    grid = (places @ warp.mT).unflatten(1, (side, side))
    inside = (grid.abs().amax(3) < _MARGIN) & (places[:, :2].abs().amax(1) < _MARGIN).view(side, side)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False), inside[:, None].float()


def _refined(warp: Tensor, first: Tensor, second: Tensor, steps: int) -> Tensor:
    """Lucas and Kanade's alignment, in its inverse compositional form, where the slopes are found only once."""
    side = first.shape[-1]
    down, across = torch.gradient(first, spacing=2 / side, dim=(2, 3))
    slopes = torch.stack([across.flatten(1), down.flatten(1)], dim=1)  # (pairs, 2, pixels)
    effects = (slopes[:, :, None] * _places(side).T).flatten(1, 2)  # (pairs, 6, pixels): of each number of the warp
    effects = effects * (_places(side)[:, :2].abs().amax(1) < _MARGIN)
    inverse = torch.linalg.inv(effects @ effects.mT + side**2 / 20 * torch.eye(6))
    for _ in range(steps):
        moved, inside = _moved(second, warp)
        step = inverse @ (effects @ ((moved - first) * inside).flatten(1)[..., None])
        warp = warp - warp[:, :, :2] @ step.view(-1, 2, 3).clamp(-0.2, 0.2)
    return warp


def _agreement(first: Tensor, second: Tensor, inside: Tensor) -> Tensor:
    """The median correlation over tiles, so that a few strong edges that a whole set shares cannot decide it."""

    def per_tile(values: Tensor) -> Tensor:
        return F.adaptive_avg_pool2d(values * inside, _TILES).flatten(1)

    first, second = _without_lines(first, inside), _without_lines(second, inside)
    share = per_tile(inside)
    has_detail = (share > 0.2) & (per_tile(first**2 + second**2) > _FAINTEST_DETAIL**2 * share)
    first, second = _evened(first, 1), _evened(second, 1)
    energies = per_tile(first**2), per_tile(second**2)
    correlations = per_tile(first * second) / (energies[0] * energies[1]).sqrt().clamp(min=1e-6)
    median = correlations.where(has_detail, torch.nan).nanmedian(1).values
    return median.where(has_detail.sum(1) >= 3, 0)


def _without_lines(detail: Tensor, inside: Tensor) -> Tensor:
    """Less what runs the whole width or height: frames, rulers and bus bars."""
    for axis in 2, 3:
        detail = detail - (detail * inside).sum(axis, keepdim=True) / inside.sum(axis, keepdim=True).clamp(min=1)
    return detail
