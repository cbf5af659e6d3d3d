"""Each image's likeliest twins, and the way that each would be turned, from keys that are cheap to compare."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...heads.features import join_each
from ...support.machine import batched
from .sketches import SIDE, TURNS, Sketch, turned

_MOST_NEIGHBOURS = 2048
_UNDOING = 0, 1, 2, 3, 4, 6, 5, 7  # for each turn, the one that takes it back


class Pair(NamedTuple):
    first: int
    second: int  # the later image
    turn: int  # what makes the second lie as the first does

    @classmethod
    def of(cls, one: int, other: int, turn: int) -> "Pair":
        return cls(one, other, turn) if one < other else cls(other, one, _UNDOING[turn])


class Keys:
    """Unit vectors, half from the layout of the colours and half from the spectrum, which a shift leaves alone."""

    def __init__(self, sketches: Sequence[Sketch]) -> None:
        parts = ((_layouts(part), _spectra(part)) for part in batched(sketches, 1024))
        self._halves = join_each(parts, len(sketches))  # each (images, ..., side, side)
        # What the whole set shares; but the mean of a few images is mostly those images.
        self._shared = [half.sum(0) / (len(half) + 5) for half in self._halves]

    def proposals(self, images: Tensor, groups: Tensor, count: int, least: float, seed: int) -> Iterator[list[Pair]]:
        """For each of the images, the `count` nearest among them that are outside its group, the likeliest first."""
        for among in self._neighbourhoods(images, torch.Generator().manual_seed(seed)):
            upright, is_own = self._of(among, 0), groups[among, None] == groups[among]
            most = min(count, len(among))
            each = [(self._of(among, turn) @ upright.T).masked_fill_(is_own, -2).topk(most) for turn in range(TURNS)]
            likeness, places = torch.cat([one.values for one in each], 1).topk(min(count, most * TURNS))
            others = among[torch.cat([one.indices for one in each], 1).gather(1, places)]
            turns, counts = places // most, (likeness > least).sum(1)
            for own, its_others, its_turns, kept in zip(
                *(x.tolist() for x in (among, others, turns, counts)), strict=True
            ):
                yield [Pair.of(other, own, turn) for other, turn in zip(its_others[:kept], its_turns, strict=False)]

    def _of(self, images: Tensor, turn: int) -> Tensor:
        halves = zip(self._halves, self._shared, strict=True)
        centred = (torch.from_numpy(turned(half[images.numpy()], turn) - shared) for half, shared in halves)
        return torch.cat([F.normalize(half.flatten(1)) for half in centred], dim=1) / 2**0.5

    def _neighbourhoods(self, images: Tensor, generator: torch.Generator) -> Iterator[Tensor]:
        """A large set is halved again and again, since comparing every pair would cost its square."""
        parts = images.split(_MOST_NEIGHBOURS)
        if len(parts) == 1:
            return iter(parts)
        keys = torch.cat([self._whichever_way(part) for part in parts])
        return (images[among] for among in _halved(keys, torch.arange(len(images)), generator))

    def _whichever_way(self, images: Tensor) -> Tensor:
        """Keys that no turn changes, so that halving does not part an image from its turned copy."""
        halves = []
        for half, shared in zip(self._halves, self._shared, strict=True):
            chosen = half[images.numpy()]
            mean = np.mean([turned(chosen - shared, turn) for turn in range(TURNS)], axis=0)
            spread = np.std([turned(chosen, turn) for turn in range(TURNS)], axis=0)
            rows, columns = np.triu_indices(-(-half.shape[-1] // 2))  # The other seven eighths repeat these.
            halves.append(torch.from_numpy(np.stack([mean, spread], axis=1)[..., rows, columns]).flatten(1))
        return torch.cat(halves, dim=1)


def _halved(keys: Tensor, among: Tensor, generator: torch.Generator) -> Iterator[Tensor]:
    if len(among) <= _MOST_NEIGHBOURS:
        yield among
        return
    one, other = keys[among[torch.randperm(len(among), generator=generator)[:2]]]
    for half in among[(keys[among] @ (one - other)).argsort(stable=True)].chunk(2):
        yield from _halved(keys, half, generator)


def _layouts(sketches: Sequence[Sketch]) -> np.ndarray:
    """(images, 3, 8, 8), free of brightness and contrast."""
    colours = F.adaptive_avg_pool2d(torch.from_numpy(np.stack([sketch.colours for sketch in sketches])).float(), 8)
    return F.layer_norm(colours, colours.shape[1:]).numpy()


def _spectra(sketches: Sequence[Sketch]) -> np.ndarray:
    """(images, 15, 15): the lower frequencies around zero, so that they turn as the picture does."""
    grey = torch.from_numpy(np.stack([sketch.grey for sketch in sketches])).float()
    window = torch.hann_window(SIDE, periodic=False)
    spectrum = torch.fft.fft2((grey - grey.mean((1, 2), keepdim=True)) * torch.outer(window, window)).abs()
    reach = SIDE // 4 - 1
    low = spectrum.roll((reach, reach), (1, 2))[:, : 2 * reach + 1, : 2 * reach + 1]
    bands = (F.avg_pool2d(low, 3, stride=2) + 20).log()
    return (bands - bands.mean((1, 2), keepdim=True)).numpy()
