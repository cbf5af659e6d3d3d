"""Find bursts, video frames and re-saved copies: images that must not vouch for each other.

A cheap key proposes each image's likeliest twins, and `alignment` decides. No model is involved, so the groups are the
same for every backbone and method.
"""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor
from tqdm.auto import tqdm

from ...image_reading import read_image
from ...support.machine import batched, map_ahead
from ...support.text import first_few
from ..splits import Split
from .alignment import likeness
from .sketches import SIDE, Sketch, grey_middle

MOST_IMAGES = 200_000  # Each takes 5 kB for the while.
_FEWEST_PIXELS = 24  # a side; a smaller picture has no detail to tell by
_PROPOSALS, _ROUNDS, _MOST_NEIGHBOURS = 3, 4, 4096
_LEAST_KEY_LIKENESS = 0.3
_ALIKE, _PLAINLY_ALIKE, _ALIKE_IF_TINY = 0.72, 0.975, 0.85
_MOST_OF_A_CLASS = 2 / 3
logger = logging.getLogger("vitkit")


def near_duplicates(split: Split, sketches: Mapping[int, Sketch]) -> np.ndarray:
    """For each image, the number of its group. Identical files share one too."""
    assert split.digests is not None
    _, first, copy_of = np.unique(split.digests, return_index=True, return_inverse=True)
    distinct = [index for index in sorted(first.tolist()) if sketches[int(split.digests[index])].side >= _FEWEST_PIXELS]
    twins = np.empty((0, 2), int)
    if len(distinct) > 1:
        images = split.select(distinct)
        finder = _Finder(images, [sketches[digest] for digest in np.asarray(images.digests).tolist()])
        twins = np.array(distinct)[finder.twins()]
    return _components(len(first), copy_of[twins])[copy_of]


def grouped(split: Split, alike: np.ndarray | None = None) -> Split:
    """With groups that join the user's own, identical files, and any `near_duplicates`."""
    assert split.digests is not None
    assert split.groups is not None
    ties = [split.digests, split.groups, *([] if alike is None else [_without_whole_classes(split, alike)])]
    pairs = []
    for tie in ties:
        _, first, group = np.unique(tie, return_index=True, return_inverse=True)
        pairs.append(np.stack([np.arange(len(split)), first[group]], axis=1))
    _, first, group = np.unique(_components(len(split), np.concatenate(pairs)), return_index=True, return_inverse=True)
    return replace(split, groups=split.digests[first][group])  # Named by a member, so splits can be joined.


def members(groups: np.ndarray) -> list[list[int]]:
    """Of each group that has several, the largest first."""
    order = np.argsort(groups, kind="stable")
    parts = np.split(order, np.flatnonzero(groups[order][1:] != groups[order][:-1]) + 1)
    return sorted((part.tolist() for part in parts if len(part) > 1), key=lambda part: (-len(part), part[0]))


def _without_whole_classes(split: Split, alike: np.ndarray) -> np.ndarray:
    """One video, or a fixed camera, can make a whole class alike. Kept together, it could not be scored at all."""
    counts, alike, classes = split.counts(), alike.copy(), list[str]()
    for group in members(alike):
        inside = Counter(name for index in group for name in split.labels[index] or ())
        engulfed = [name for name, count in inside.items() if count > max(1, _MOST_OF_A_CLASS * counts[name])]
        if engulfed:
            alike[group] = -1 - np.array(group)
            classes += engulfed
    if classes:
        logger.warning(
            f"most images of {first_few(classes)} show one and the same scene, so the score says nothing of other "
            "scenes; add photos of some"
        )
    return alike


def _components(count: int, pairs: np.ndarray) -> np.ndarray:
    return connected_components(coo_array((np.ones(len(pairs)), tuple(pairs.T)), (count, count)), directed=False)[1]


@dataclass
class _Finder:
    images: Split
    sketches: list[Sketch]

    def twins(self) -> np.ndarray:
        """(pairs, 2). Later rounds look past an image's own group, and so join the parts of a long burst."""
        keys, tried, found = self._keys(), set[tuple[int, int]](), list[tuple[int, int]]()
        for seed in range(_ROUNDS):
            groups = torch.from_numpy(_components(len(keys), np.array(found, int).reshape(-1, 2)))
            proposed = sorted(set(_proposals(keys, groups, torch.Generator().manual_seed(seed))) - tried)
            tried.update(proposed)
            found += self._alike(proposed)
        return np.array(found, int).reshape(-1, 2)

    def _keys(self) -> Tensor:
        """Unit vectors, half from the layout of the colours and half from the spectrum, which a shift leaves alone."""
        window, layouts, spectra = torch.outer(torch.hann_window(SIDE), torch.hann_window(SIDE)), [], []
        for part in batched(self.sketches, 1024):
            colours = torch.from_numpy(np.stack([sketch.colours for sketch in part])).float().flatten(1)
            grey = torch.from_numpy(np.stack([sketch.grey for sketch in part])).float()
            spectrum = torch.fft.rfft2((grey - grey.mean((1, 2), keepdim=True)) * window).abs()
            low = spectrum.roll(SIDE // 4, 1)[:, : SIDE // 2, : SIDE // 4]
            bands = (F.avg_pool2d(low, 2) + 20).log().flatten(1)
            layouts.append(F.layer_norm(colours, colours.shape[1:]))
            spectra.append(bands - bands.mean(1, keepdim=True))
        halves = (torch.cat(half) for half in (layouts, spectra))
        # Less what the whole set shares; but the mean of a few images is mostly those images.
        centred = [F.normalize(half - half.sum(0) / (len(half) + 5)) for half in halves]
        return torch.cat(centred, dim=1) / 2**0.5

    def _alike(self, pairs: list[tuple[int, int]]) -> Iterator[tuple[int, int]]:
        doubtful = []
        for part in batched(tqdm(pairs, "comparing images", unit="pair", leave=False, delay=2), 128):
            greys = torch.from_numpy(np.array([[self.sketches[index].grey for index in pair] for pair in part])).float()
            sides = torch.tensor([min(self.sketches[index].side for index in pair) for pair in part])
            is_tiny, scores = sides < 0.75 * SIDE, torch.zeros(len(part))
            for chosen, shrink in (is_tiny, 2), (~is_tiny, 1):
                if chosen.any():
                    scores[chosen] = likeness(*F.avg_pool2d(greys[chosen], shrink).unbind(1))
            for pair, score, side, tiny in zip(part, scores, sides, is_tiny, strict=True):
                if score < (_ALIKE_IF_TINY if tiny else _ALIKE):
                    continue
                if score >= _PLAINLY_ALIKE or side < 2 * SIDE:
                    yield pair
                else:
                    doubtful.append(pair)
        for part in batched(doubtful, 4096):
            yield from self._alike_up_close(part)

    def _alike_up_close(self, pairs: list[tuple[int, int]]) -> Iterator[tuple[int, int]]:
        """Parts from one production line can agree in a sketch. At twice its size they no longer do."""
        needed = sorted({index for pair in pairs for index in pair})
        decoded = map_ahead(
            lambda image: grey_middle(read_image(image, min_side=4 * SIDE, bit_depth=None), 2 * SIDE),
            self.images.select(needed),
        )
        greys = dict(zip(needed, decoded, strict=True))
        for part in batched(pairs, 32):
            both = torch.from_numpy(np.array([[greys[index] for index in pair] for pair in part]))
            yield from (pair for pair, score in zip(part, likeness(*both.unbind(1)), strict=True) if score >= _ALIKE)


def _proposals(keys: Tensor, groups: Tensor, generator: torch.Generator) -> Iterator[tuple[int, int]]:
    for among in _neighbourhoods(keys, torch.arange(len(keys)), generator):
        similarity = (keys[among] @ keys[among].T).masked_fill_(groups[among, None] == groups[among], -1)
        nearest = similarity.topk(min(_PROPOSALS, len(among)))
        rows, places = (nearest.values > _LEAST_KEY_LIKENESS).nonzero().T
        pairs = torch.stack([among[rows], among[nearest.indices[rows, places]]], dim=1)
        yield from map(tuple, pairs.sort(1).values.tolist())


def _neighbourhoods(keys: Tensor, among: Tensor, generator: torch.Generator) -> Iterator[Tensor]:
    """A large set is halved again and again, since comparing every pair would cost its square."""
    if len(among) <= _MOST_NEIGHBOURS:
        yield among
        return
    one, other = keys[among[torch.randperm(len(among), generator=generator)[:2]]]
    for half in among[(keys[among] @ (one - other)).argsort(stable=True)].chunk(2):
        yield from _neighbourhoods(keys, half, generator)
