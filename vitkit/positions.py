"""Carry a pretrained table of positions over to another image size."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .vit import resize_positions

Grid = tuple[int, int]
# Of `_oddness`. DINOv2's corners reach 3.2. SigLIP's tables have outliers above 10, and their least one is 4.
_SURELY_OUTLYING, _OUTLYING = 5.0, 3.5


def refit_positions(positions: Tensor, old: Grid, new: Grid, antialias: bool) -> Tensor:
    """As `resize_positions`, unless the table has outliers.

    SigLIP has learnt to use a few patches as registers, and knows them by their odd positions. Interpolation would
    smear those over their neighbours, and the border over the inside. So both are carried over whole.
    """
    if old == new:
        return positions
    prefix = positions.shape[1] - old[0] * old[1]
    table = positions[0, prefix:].unflatten(0, old).float()  # (rows, columns, width)
    outliers = outlying_positions(table)
    if not outliers:
        return resize_positions(positions, old, new, antialias)

    smooth, usual = table.clone(), _by_row_and_column(table)
    for place in outliers:
        smooth[place] = usual[place]
    resized = _resize_rows(_resize_rows(smooth, new[0]).transpose(0, 1), new[1]).transpose(0, 1).contiguous()
    for place, new_place in zip(outliers, _new_places(outliers, old, new), strict=False):
        resized[new_place] = table[place]
    return torch.cat([positions[:, :prefix], resized.flatten(0, 1)[None].to(positions.dtype)], dim=1)


def outlying_positions(table: Tensor) -> list[Grid]:
    """The (row, column) of each in a (rows, columns, width) table, the oddest first."""
    if min(table.shape[:2]) < 4:  # too few to tell the usual from the odd
        return []
    oddness = _oddness(table).flatten()
    if not oddness.max() > _SURELY_OUTLYING:
        return []
    ranked = oddness.argsort(descending=True, stable=True)[: int((oddness > _OUTLYING).sum())]
    return [divmod(index, table.shape[1]) for index in ranked.tolist()]


def _oddness(table: Tensor) -> Tensor:
    """How far each position lies from what its row and column foretell.

    The unit is the geometric mean of the usual such distance and the usual step to a neighbour. The first alone is
    near zero in a very smooth table, and the second alone hides outliers in a steep one.
    """
    residuals = (table - _by_row_and_column(table)).norm(dim=-1)
    step = table.diff(dim=1).norm(dim=-1).median()
    return residuals / (residuals.median().clamp(min=0.01 * step) * step).sqrt()


def _by_row_and_column(table: Tensor) -> Tensor:
    """The table as a column's effect plus a row's: one round of Tukey's median polish."""
    columns = table.median(0, keepdim=True).values
    return columns + (table - columns).median(1, keepdim=True).values


def _resize_rows(table: Tensor, count: int) -> Tensor:
    """The first and last stay as they are. Those between are picked to shrink, and interpolated to grow."""
    if count <= 2:
        return table[[0, -1][:count]]
    inside = table[1:-1].permute(2, 0, 1)[None]  # (1, width, rows, columns)
    mode = "nearest-exact" if count <= len(table) else "bicubic"
    inside = F.interpolate(inside, (count - 2, table.shape[1]), mode=mode)[0].permute(1, 2, 0)
    return torch.cat([table[:1], inside, table[-1:]])


def _new_places(places: list[Grid], old: Grid, new: Grid) -> list[Grid]:
    """For each in turn, the nearest that is still free, and on the same borders if possible."""
    free = [(row, column) for row in range(new[0]) for column in range(new[1])]

    def borders(place: Grid, grid: Grid) -> list[tuple[bool, bool]]:
        return [(at == 0, at == side - 1) for at, side in zip(place, grid, strict=True)]

    def remoteness(place: Grid, other: Grid) -> tuple[bool, float]:
        gaps = ((place[axis] + 0.5) / old[axis] - (other[axis] + 0.5) / new[axis] for axis in (0, 1))
        return borders(place, old) != borders(other, new), sum(gap**2 for gap in gaps)

    taken: list[Grid] = []
    for place in places[: len(free)]:
        taken.append(min(free, key=lambda other: remoteness(place, other)))
        free.remove(taken[-1])
    return taken
