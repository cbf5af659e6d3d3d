"""Link the images that show one picture or one scene. `proposals` suggests the pairs, and `alignment` judges them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, compress
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm.auto import tqdm

from ...image_reading import read_image
from ...support.machine import batched, map_ahead
from ...support.store import Store
from ..splits import Split
from .alignment import aligned, difference, faint_likeness, likeness, roughly_aligned
from .links import Link, linked
from .proposals import Keys, Pair
from .sketches import SIDE, TURNS, Sketch, grey_middle, turned

_FEWEST_PIXELS = 24  # a side; a smaller picture has no detail to tell by
_GLANCES, _PROPOSALS = 16, 2  # for each image: pairs that are aligned roughly, and pairs that are compared in full
_AFFORDABLE = 1500  # proposals in all; a small set can have more than `_PROPOSALS` for each image
_ROUNDS, _MOST_SCENE_ROUNDS = 4, 8
_LEAST_KEY_LIKENESS, _LEAST_OUTLINE_LIKENESS, _LEAST_LIKENESS = 0.3, 0.5, 0.4  # to be worth the next, dearer step
_ALIKE, _PLAINLY_ALIKE, _ALIKE_IF_TINY = 0.72, 0.975, 0.85
_ALIKE_IN_GRAIN, _SAME_GRAIN = 0.6, 0.4  # Together, these mark a copy whose finest detail was lost in saving.


class Matcher:
    def __init__(self, images: Split, sketches: Mapping[int, Sketch]) -> None:
        """The sketches are by digest, and a link counts in their order."""
        self._images, self._digests, self._sketches = images, list(sketches), list(sketches.values())
        self._keys = Keys(self._sketches)
        self._greys = [sketch.grey[None] for sketch in self._sketches]
        self._colours = [sketch.colours for sketch in self._sketches]
        self._tried: set[Pair] = set()
        self._store = Store("close-ups", SIDE, warns=False)

    def links(self) -> list[Link]:
        return self._with_whole_scenes(self._nearest())

    def _nearest(self) -> list[Link]:
        """Later rounds look past an image's own copies, and so join the parts of a long burst."""
        usable = torch.tensor(np.flatnonzero([sketch.side >= _FEWEST_PIXELS for sketch in self._sketches]))
        found: list[Link] = []
        if len(usable) < 2:
            return found
        for seed in range(_ROUNDS):
            groups = self._groups(link for link in found if link.is_copy)
            ranked = self._keys.proposals(usable, groups, _PROPOSALS if seed else _GLANCES, _LEAST_KEY_LIKENESS, seed)
            found += self._judged(chain.from_iterable(ranked) if seed else self._promising(ranked))
        return found

    def _with_whole_scenes(self, found: list[Link]) -> list[Link]:
        """Follow each scene to its end, or a fixed camera's most similar photos would pass for a burst."""
        for seed in range(_MOST_SCENE_ROUNDS):
            groups = self._groups(found)
            scenes = groups[[link.first for link in found if not link.is_copy]]
            in_scenes = (torch.isin(groups, scenes) | (groups.bincount()[groups] > TURNS)).nonzero()[:, 0]
            if not len(in_scenes):
                break
            ranked = self._keys.proposals(in_scenes, groups, _PROPOSALS, -1, seed)
            more = self._judged(chain.from_iterable(ranked))
            if not more:
                break
            found = found + more
        return found

    def _groups(self, links: Iterable[Link]) -> Tensor:
        return torch.from_numpy(linked(len(self._sketches), links)).long()

    def _promising(self, ranked: Iterable[list[Pair]]) -> Iterator[Pair]:
        """Each image's best by the keys, and its best once roughly aligned, which a rotated or cropped copy needs."""
        count = min(max(_PROPOSALS, _AFFORDABLE // len(self._sketches)), _GLANCES // 2)
        for part in batched(ranked, 32):
            pairs = sorted(set(chain.from_iterable(part)))
            if pairs:
                outlines = dict(zip(pairs, roughly_aligned(*_stacked(pairs, self._greys))[1].tolist(), strict=True))
                for own in part:
                    yield from own[:count]
                    yield from sorted(own, key=outlines.__getitem__)[-count:]

    def _judged(self, proposed: Iterable[Pair]) -> list[Link]:
        pairs = sorted(set(proposed) - self._tried)
        self._tried.update(pairs)
        found, doubtful = [], {}
        for part in batched(tqdm(pairs, "comparing images", unit="pair", leave=False, delay=2), 64):
            for is_tiny in False, True:
                for pair, link, is_sure in self._compared([pair for pair in part if self._is_tiny(pair) == is_tiny]):
                    if is_sure:
                        found.append(link)
                    else:
                        doubtful[pair] = link
        return found + [doubtful[pair] for part in batched(doubtful, 4096) for pair in self._alike_up_close(part)]

    def _compared(self, pairs: list[Pair]) -> Iterator[tuple[Pair, Link, bool]]:
        """Those that may be alike, and whether the sketches settle it. The pairs are all tiny, or none is."""
        if not pairs:
            return
        is_tiny = self._is_tiny(pairs[0])
        first, second = (F.avg_pool2d(each, 2 if is_tiny else 1) for each in _stacked(pairs, self._greys))
        warp, outlines = roughly_aligned(first, second)
        pairs, (first, second, warp) = _kept(outlines >= _LEAST_OUTLINE_LIKENESS, pairs, first, second, warp)
        if not pairs:
            return
        warp = aligned(first, second, warp, SIDE // 2)
        is_near = likeness(first, second, warp) >= _LEAST_LIKENESS
        pairs, (first, second, warp) = _kept(is_near, pairs, first, second, warp)
        if not pairs:
            return
        warp = aligned(first, second, warp, first.shape[-1])
        scores = likeness(first, second, warp)
        grains = faint_likeness(first, second, warp)
        gaps = torch.maximum(difference(first, second, warp), difference(*_stacked(pairs, self._colours), warp))
        for pair, score, grain, gap in zip(pairs, scores.tolist(), grains.tolist(), gaps.tolist(), strict=True):
            if score < (_ALIKE_IF_TINY if is_tiny else _ALIKE_IN_GRAIN):
                continue
            link = Link(pair.first, pair.second, gap, is_turned=pair.turn != 0)
            if link.is_copy and grain >= _SAME_GRAIN:
                yield pair, link, True
            elif score >= _ALIKE:
                yield pair, link, score >= _PLAINLY_ALIKE or self._side(pair) < 2 * SIDE

    def _alike_up_close(self, pairs: list[Pair]) -> Iterator[Pair]:
        """Parts from one production line can agree in a sketch. At twice its size they no longer do."""
        greys = self._close_ups(sorted({index for pair in pairs for index in (pair.first, pair.second)}))
        for part in batched(pairs, 32):
            first, second = _stacked(part, greys)
            warp, _ = roughly_aligned(first, second)
            for side in SIDE // 2, SIDE:
                warp = aligned(first, second, warp, side)
            scores = likeness(first, second, warp)
            yield from (pair for pair, score in zip(part, scores, strict=True) if score >= _ALIKE)

    def _close_ups(self, indices: list[int]) -> dict[int, np.ndarray]:
        def decode(image: Any) -> bytes:
            return grey_middle(read_image(image, min_side=4 * SIDE, bit_depth=None), 2 * SIDE).tobytes()

        digests = {index: self._digests[index] for index in indices}
        greys = self._store.read(digests.values())
        missing = self._images.among(np.fromiter(set(digests.values()) - greys.keys(), np.uint64))
        new = dict(zip(np.asarray(missing.digests).tolist(), map_ahead(decode, missing), strict=True))
        self._store.write(new)
        greys |= new
        return {index: np.frombuffer(greys[digests[index]], np.uint8).reshape(1, 2 * SIDE, -1) for index in indices}

    def _side(self, pair: Pair) -> int:
        return min(self._sketches[pair.first].side, self._sketches[pair.second].side)

    def _is_tiny(self, pair: Pair) -> bool:
        return self._side(pair) < 0.75 * SIDE


def _stacked(pairs: list[Pair], squares: Sequence[np.ndarray] | Mapping[int, np.ndarray]) -> tuple[Tensor, Tensor]:
    """Twice (pairs, channels, side, side): the first images, and the second ones turned to lie as they do."""
    first = np.array([squares[pair.first] for pair in pairs])
    second = np.array([turned(squares[pair.second], pair.turn) for pair in pairs])
    return torch.from_numpy(first).float(), torch.from_numpy(second).float()


def _kept(mask: Tensor, pairs: list[Pair], *values: Tensor) -> tuple[list[Pair], list[Tensor]]:
    return list(compress(pairs, mask.tolist())), [each[mask] for each in values]
