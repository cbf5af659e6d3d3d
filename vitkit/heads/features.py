"""What a frozen backbone makes of images, and how that is scaled for a linear head."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

MOST_WHOLE_ROWS = 4000  # Past this a head's cost would grow with its square, so features are projected as they come.


class LogitsAndPooled(NamedTuple):
    logits: np.ndarray
    pooled: np.ndarray


@dataclass(frozen=True)
class Features:
    pooled: np.ndarray  # (images, pooled width)
    summaries: np.ndarray  # (images, blocks, kinds, width): any class token; the patches' mean, maximum and spread
    patches: np.ndarray | None = None  # (images, a few blocks, patches, width), in half precision

    def __len__(self) -> int:
        return len(self.pooled)

    def __getitem__(self, rows: Any) -> "Features":
        return Features(*(each[rows] for each in self.arrays))

    @classmethod
    def joined(cls, batches: Iterable["Features"], count: int) -> "Features":
        return cls(*join_each((batch.arrays for batch in batches), count))

    @property
    def arrays(self) -> tuple[np.ndarray, ...]:
        return (self.pooled, self.summaries) if self.patches is None else (self.pooled, self.summaries, self.patches)

    def scaled(self, every_block: bool = False) -> "ScaledFeatures":
        scaling = Scaling.fit(self, every_block)
        return ScaledFeatures(self.pooled, scaling.narrowed(self), scaling)


@dataclass(frozen=True)
class Scaling:
    """Makes one centred vector of an image's features, with a mean squared length of 1."""

    centre: np.ndarray
    gain: np.ndarray
    basis: np.ndarray | None = None  # (`is_read` features, fewer), with orthonormal columns

    @classmethod
    def fit(cls, features: Features, every_block: bool = False) -> "Scaling":
        """The robust way gives half the weight to the pooled vector, and half to the later blocks.

        With `every_block`, the pooled vector and each kind of summary count alike. That sees more of texture and small
        marks, but also of the light and background, which new photos may not share.
        """
        pooled, summaries = features.pooled, features.summaries
        _, blocks, kinds, _ = summaries.shape
        counts = np.arange(blocks)[:, None, None] >= (0 if every_block else blocks // 2)
        pooled_share = 1 / (kinds + 1) if every_block else 0.5
        shares = (1 - pooled_share) * counts / (kinds * counts.sum())
        pooled_gain = np.broadcast_to(unit_gain(pooled) * pooled_share**0.5, pooled.shape[1:])
        block_gains = np.stack([unit_gain(block) for block in summaries.swapaxes(0, 1)])  # in turn, to spare memory
        summary_gain = np.broadcast_to(block_gains * shares**0.5, summaries.shape[1:])
        centre = np.append(pooled.mean(0), summaries.mean(0))
        return cls(centre, np.append(pooled_gain, summary_gain).astype(np.float32))

    @property
    def is_read(self) -> np.ndarray:
        """The summaries of the first blocks may have no weight."""
        return self.gain != 0

    def transform(self, features: Features) -> np.ndarray:
        return _scaled(features.pooled, features.summaries, self.centre, self.gain)

    def narrowed(self, features: Features) -> np.ndarray:
        """The same with only what `is_read`, and in any basis. A head is fitted to these."""
        read, unread_blocks = self.is_read, (~self.is_read).sum() // features.summaries[0, 0].size
        vectors = _scaled(features.pooled, features.summaries[:, unread_blocks:], self.centre[read], self.gain[read])
        return vectors if self.basis is None else vectors @ self.basis


def _scaled(pooled: np.ndarray, summaries: np.ndarray, centre: np.ndarray, gain: np.ndarray) -> np.ndarray:
    vectors = np.concatenate([pooled, summaries.reshape(len(pooled), -1)], axis=1)
    vectors -= centre
    vectors *= gain
    return vectors


@dataclass(frozen=True)
class ScaledFeatures:
    pooled: np.ndarray  # as they were
    vectors: np.ndarray  # `narrowed`
    scaling: Scaling

    @classmethod
    def projected(cls, batches: Iterable[Features], count: int, sample: Features) -> "ScaledFeatures":
        """Of too many images to hold whole. Each vector keeps only what lies in the span of the sample's."""
        whole = sample.scaled()
        scaling = Scaling(whole.scaling.centre, whole.scaling.gain, np.linalg.qr(whole.vectors.T).Q)
        pooled, vectors = join_each(((batch.pooled, scaling.narrowed(batch)) for batch in batches), count)
        return cls(pooled, vectors, scaling)

    def scaled(self) -> "ScaledFeatures":
        return self


def unit_gain(vectors: np.ndarray) -> np.ndarray:
    """(images, ..., width) to (..., 1): the factor that gives each centred vector a mean squared length of 1."""
    return vectors.var(0).sum(-1, keepdims=True).clip(1e-8) ** -0.5


def unit_length(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-12)


def join_each(batches: Iterable[tuple[np.ndarray, ...]], count: int) -> list[np.ndarray]:
    """The first array of every batch, then the second, and so on, without holding any twice."""
    wholes: list[np.ndarray] = []
    start = 0
    for batch in batches:
        wholes = wholes or [np.empty((count, *each.shape[1:]), each.dtype) for each in batch]
        for whole, each in zip(wholes, batch, strict=True):
            whole[start : start + len(each)] = each
        start += len(batch[0])
    return wholes
