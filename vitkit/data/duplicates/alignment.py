"""Whether two thumbnails show the very same picture: lay one over the other, and compare their fine detail.

Different things of one kind, such as solar cells, agree in outline. Only two shots of one thing agree in detail.
"""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

_MARGIN = 0.85  # of each side; a slightly cropped copy has nothing to lay over the rest
_LEAST_OVERLAP, _MOST_STRETCH = 0.5, 0.4  # a share of the frame; the logarithm of a zoom
_TILES = 4  # along each side
_FAINTEST_DETAIL = 0.3  # of 255; anything less is rounding
_NOISE, _SLIP = 4.0, 0.5  # what saving again can do: levels of 255, and pixels


def roughly_aligned(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """For (pairs, 1, side, side) greys: the warp that lays the second over the first, and how their outlines agree."""
    first, second = _outline(first, 16), _outline(second, 16)
    warp = _refined(torch.eye(2, 3).repeat(len(first), 1, 1), first, second, steps=8)
    moved, inside = _moved(second, warp)
    return warp, _correlation(_without_lines(first, inside), _without_lines(moved, inside), inside)


def aligned(first: Tensor, second: Tensor, warp: Tensor, side: int) -> Tensor:
    """The warp, made better by comparing the images at that side."""
    return _refined(warp, _outline(first, side), _outline(second, side), steps=4)


def likeness(first: Tensor, second: Tensor, warp: Tensor) -> Tensor:
    """Up to 1: how well their detail agrees over most of the picture."""
    moved, inside = _moved(_detail(second), warp)
    stretch = torch.linalg.svdvals(warp[:, :, :2]).log().abs().amax(1)
    is_plausible = (inside.mean((1, 2, 3)) > _LEAST_OVERLAP) & (stretch < _MOST_STRETCH)
    return _agreement(_detail(first), moved, inside) * is_plausible


def faint_likeness(first: Tensor, second: Tensor, warp: Tensor) -> Tensor:
    """Up to 1: how well the quieter half of their detail agrees. Things of one kind share edges, but not grain."""
    first, (second, inside) = _detail(first), _moved(_detail(second), warp)
    energy = _blurred(first**2 + second**2, 1)
    quiet = inside * (energy <= energy.flatten(1).median(1).values.view(-1, 1, 1, 1))
    return _correlation(_evened(_without_lines(first, quiet), 1), _evened(_without_lines(second, quiet), 1), quiet)


def difference(first: Tensor, second: Tensor, warp: Tensor) -> Tensor:
    """For (pairs, channels, side, side): the largest local difference, in units of what saving a copy again makes."""
    side = first.shape[-1]
    moved, inside = _moved(second, warp, margin=1 - 2 / side)
    first, moved = _blurred(first, 0.7), _blurred(moved, 0.7)
    # A copy may be a little blurred or shifted, which shows most at the edges that both pictures have.
    allowed = _NOISE + _SLIP * F.max_pool2d(torch.minimum(_slope(first), _slope(moved)), 3, stride=1, padding=1)
    # Tones that one has lost to white or black can be told from the other, but not the other way round.
    left = (_unexplained(*both, inside) for both in ((first, moved), (moved, first)))
    return torch.minimum(*((each.abs() / allowed).amax((1, 2, 3)) for each in left))


def _correlation(first: Tensor, second: Tensor, inside: Tensor) -> Tensor:
    return F.cosine_similarity((first * inside).flatten(1), (second * inside).flatten(1))


def _slope(images: Tensor) -> Tensor:
    return torch.hypot(*torch.gradient(images, dim=(2, 3)))


def _unexplained(target: Tensor, source: Tensor, inside: Tensor) -> Tensor:
    """What is left of the target once the source has been given its brightness, contrast and light."""
    tones = ((source - source.mean((2, 3), keepdim=True)) / 64).flatten(2)
    terms = torch.stack([tones**power for power in range(3)], dim=2) * inside.flatten(2)[:, None]
    values = (target * inside).flatten(2)[:, :, None]  # (pairs, channels, 1, pixels)
    curve = torch.linalg.solve(terms @ terms.mT + torch.eye(3) / 100, terms @ values.mT)
    left = (values - curve.mT @ terms).view_as(target)
    reach = target.shape[-1] / 8
    return (left - _blurred(left, reach) / _blurred(inside, reach).clamp(min=1e-3)) * inside


@cache
def _blurring(side: int, sigma: float) -> Tensor:
    places = torch.arange(side)
    return (-((places[:, None] - places) ** 2) / (2 * sigma**2)).softmax(1)


def _blurred(images: Tensor, sigma: float) -> Tensor:
    blurring = _blurring(images.shape[-1], sigma)
    return blurring @ images @ blurring.T


def _outline(images: Tensor, side: int) -> Tensor:
    """Small, smooth, and free of brightness and contrast."""
    small = _blurred(F.avg_pool2d(images, images.shape[-1] // side), 0.8)
    return _evened(small - _blurred(small, 3), 3)


def _evened(detail: Tensor, reach: float) -> Tensor:
    """At one contrast everywhere, so that a few strong edges cannot drown the rest."""
    return detail / (_blurred(detail**2, reach) + _FAINTEST_DETAIL**2).sqrt()


def _detail(images: Tensor) -> Tensor:
    return _blurred(images, 0.7) - _blurred(images, 1.6)


@cache
def _places(side: int) -> Tensor:
    """(side * side, 3): each pixel's x, y and 1, as `grid_sample` counts them."""
    axis = (torch.arange(side) + 0.5) / side * 2 - 1
    return F.pad(torch.cartesian_prod(axis, axis).flip(1), (0, 1), value=1)


def _moved(images: Tensor, warp: Tensor, margin: float = _MARGIN) -> tuple[Tensor, Tensor]:
    """The images under an affine warp, and ones where both they and the frame are clear of their edges."""
    side = images.shape[-1]
    places = _places(side)
    grid = (warp @ places.T).unflatten(2, (side, side))  # (pairs, 2, side, side)
    inside = (grid.abs().amax(1, keepdim=True) < margin) & (places[:, :2].abs().amax(1) < margin).view(side, side)
    return F.grid_sample(images, grid.permute(0, 2, 3, 1), padding_mode="border", align_corners=False), inside.float()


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
        return F.avg_pool2d(values * inside, values.shape[-1] // _TILES).flatten(1)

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
