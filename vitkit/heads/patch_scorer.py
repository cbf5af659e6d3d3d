"""For each class and block, a linear score of each patch. An image gets the mean of its highest few.

Pooling dilutes a small mark, and mixes it with the background. These scores find it wherever it lies. They are learnt
from the images' labels alone, by gradient descent, since which patches count changes with the weights.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import solve_triangular

from ..architecture import top_count
from .tasks import SINGLE_LABEL

FOLDS = 4
MOST_VIEWS = 2  # of each image. More add next to nothing.
_MOST_CLASSES = 64  # The time grows with the classes, and that of encoding does not.
_PARTS = 4  # A step sees one part of the patches. That is quicker, and no few patches can decide an image.
_STEPS, _RATE, _PENALTY = 20, 0.015, 0.01
_MOMENTUM, _MEMORY = 0.9, 0.999  # Adam's two decays
_SAMPLED_PATCHES, _SHRINKAGE, _WHITE_LENGTH = 6000, 1.0, 16.0


@dataclass(frozen=True)
class PatchScorer:
    weight: np.ndarray  # (blocks, width, classes)
    bias: np.ndarray  # (blocks, classes)
    left_out: np.ndarray  # (images, blocks x classes): the training images' scores, each by a fit without its fold

    @classmethod
    def fit(cls, patches: np.ndarray, labels: np.ndarray, folds: np.ndarray) -> "PatchScorer":
        """`patches` are (images, blocks, patches, width). The result is the mean of the folds' fits."""
        weights, biases = map(
            np.stack, zip(*(_fit_block(each, labels, folds) for each in patches.swapaxes(0, 1)), strict=True)
        )
        left_out = [
            _scores(image, weights[:, :, fold], biases[:, fold]) for image, fold in zip(patches, folds, strict=True)
        ]
        return cls(weights.mean(2), biases.mean(1), np.stack(left_out))

    def __call__(self, patches: np.ndarray | None) -> np.ndarray:
        """(images, blocks x classes)"""
        assert patches is not None
        return np.stack([_scores(image, self.weight, self.bias) for image in patches])


def can_learn(labels: np.ndarray, folds: np.ndarray) -> bool:
    """Every fold must hold every class, or the left-out scores of a rare one would mislead."""
    return labels.shape[1] <= _MOST_CLASSES and all(labels[folds == fold].any(0).all() for fold in range(FOLDS))


def _scores(patches: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """Of one image."""
    ascending = np.sort(patches.astype(np.float32) @ np.ascontiguousarray(weight), axis=1)
    return (ascending[:, -top_count(patches.shape[1]) :].mean(1) + bias).ravel()


def _fit_block(patches: np.ndarray, labels: np.ndarray, folds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The (width, folds, classes) weights and (folds, classes) biases of the fits that each leave out a fold."""
    rng, (images, count, width), classes = np.random.default_rng(0), patches.shape, labels.shape[1]
    centre, whitening = _whitening(
        patches[rng.integers(images, size=_SAMPLED_PATCHES), rng.integers(count, size=_SAMPLED_PATCHES)]
    )
    is_learnt = (folds[:, None] != np.arange(FOLDS)).astype(np.float32)
    shares = is_learnt / (labels @ (labels.T @ is_learnt)) / classes  # (images, folds). The classes count alike.
    parts = np.array_split(rng.permutation(count), min(_PARTS, count))
    weight, bias = _Adam((width, FOLDS * classes)), _Adam((FOLDS, classes))  # The weight is for whitened patches.

    for step in range(_STEPS):
        points = patches[:, parts[step % len(parts)]].astype(np.float32).reshape(-1, width)
        points -= centre
        scores = (points @ (whitening @ weight.value)).reshape(images, -1, FOLDS * classes)
        top = top_count(scores.shape[1])
        chosen = (scores >= np.sort(scores, axis=1)[:, [-top]]).astype(np.float32)  # At first all tie.
        chosen /= chosen.sum(1, keepdims=True)
        logits = (chosen * scores).sum(1).reshape(images, FOLDS, classes) + bias.value
        errors = (SINGLE_LABEL.chances(logits) - labels[:, None]) * shares[..., None]
        by_patch = (chosen * errors.reshape(images, 1, -1)).reshape(len(points), -1)
        weight.step(whitening.T @ (points.T @ by_patch) + 2 * _PENALTY * weight.value)
        bias.step(errors.sum(0))
    folded = whitening @ weight.value
    return folded.reshape(width, FOLDS, classes), bias.value - (centre @ folded).reshape(FOLDS, classes)


def _whitening(sample: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The centre, and a matrix that shrinks the ways in which all patches differ, such as their place and light."""
    centre = sample.mean(0, dtype=np.float32)
    centred, identity = sample - centre, np.eye(len(centre), dtype=np.float32)
    covariance = centred.T @ centred / len(centred)
    root = np.linalg.cholesky(covariance + _SHRINKAGE * max(covariance.diagonal().mean(), 1e-6) * identity)
    whitening = solve_triangular(root, identity, lower=True).T
    squared_length = (whitening * (covariance @ whitening)).sum()
    return centre, whitening * _WHITE_LENGTH / np.sqrt(squared_length.clip(1e-6))


class _Adam:
    def __init__(self, shape: tuple[int, ...]) -> None:
        self.value, self._mean, self._square = np.zeros((3, *shape), np.float32)
        self._steps = 0

    def step(self, gradient: np.ndarray) -> None:
        self._steps += 1
        self._mean += (1 - _MOMENTUM) * (gradient - self._mean)
        self._square += (1 - _MEMORY) * (gradient**2 - self._square)
        mean, square = self._mean / (1 - _MOMENTUM**self._steps), self._square / (1 - _MEMORY**self._steps)
        self.value -= _RATE * mean / (np.sqrt(square) + 1e-8)
