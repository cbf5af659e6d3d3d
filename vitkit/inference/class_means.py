"""The vectors of a model's training images as one mean for each class, which gives no image away."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..architecture import Task
from ..network import Network
from ..vit import pair

FEWEST_IMAGES = 5  # in any mean
_SAME_IMAGE = 2e-3  # the distance between the unit vectors of two copies, in half precision


@dataclass(frozen=True)
class ClassMeans:
    vectors: Tensor  # (images, width), at unit length
    classes: Tensor  # (images,): the mean that each is part of
    groups: np.ndarray  # (images,)

    @classmethod
    def of(cls, pooled: Tensor, labels: Sequence[Hashable], groups: np.ndarray) -> "ClassMeans | None":
        """None if there are too few images to hide each among the others."""
        vectors = F.normalize(pooled)
        kept = _first_copies(vectors)
        if len(kept) < FEWEST_IMAGES:
            return None
        numbers: dict[Hashable, int] = {}
        classes = torch.tensor([numbers.setdefault(labels[index], len(numbers)) for index in kept.tolist()])
        return cls(vectors[kept], _merge_small(vectors[kept], classes), groups[kept])

    @property
    def means(self) -> Tensor:
        """At unit length."""
        return F.normalize(_sums(self.vectors, self.classes))

    def distances(self, pooled: Tensor, groups: np.ndarray | None = None) -> Tensor:
        """Each image's cosine distance to the nearest mean. Given their `groups`, each is left out of the means."""
        sums, vectors = _sums(self.vectors, self.classes), F.normalize(pooled)
        cosines = vectors @ F.normalize(sums).T  # (images, means)
        asking = _members([] if groups is None else groups.tolist())
        parts = _members(list(zip(self.groups.tolist(), self.classes.tolist(), strict=True)))
        for (group, mean), inside in parts.items():
            if rows := asking.get(group):
                is_whole_class = len(inside) == (self.classes == mean).sum()
                others = F.normalize(sums[mean] - self.vectors[inside].sum(0), dim=0)
                cosines[rows, mean] = 0.0 if is_whole_class else vectors[rows] @ others
        return 1 - cosines.amax(1)


@torch.no_grad()
def answered_classes(vectors: Tensor, model: Network) -> list[int]:
    """The plain head's answers to unit vectors. In a multi-label model, each set of labels is a class.

    The vectors were stored without their labels, and without their length, which a final norm makes alike for all.
    """
    config = model.config
    blank = model.outputs(torch.zeros(1, config.num_channels, *pair(config.image_size))).pooled
    logits = model.plain_logits(vectors * blank.norm())
    if logits is None:
        return [0] * len(vectors)
    answers = logits > 0 if config.task is Task.MULTI_LABEL else logits.argmax(1)
    return answers.unique(dim=0, return_inverse=True)[1].tolist()


def _members(keys: Sequence) -> dict:
    members = defaultdict(list)
    for index, key in enumerate(keys):
        members[key].append(index)
    return members


def _first_copies(vectors: Tensor) -> np.ndarray:
    """The mean of one image's copies would be that image."""
    is_copy = (torch.cdist(vectors.double(), vectors.double()) < _SAME_IMAGE).tril(-1).any(1)
    return np.flatnonzero(~is_copy.numpy())


def _merge_small(vectors: Tensor, classes: Tensor) -> Tensor:
    """Group numbers from 0 up. A class with too few images joins the one that is most like it."""
    groups = classes.clone()
    sums = _sums(vectors, groups)
    while (counts := groups.bincount()).min() < FEWEST_IMAGES:
        small = int(counts.argmin())
        likeness = sums @ sums[small] / sums.norm(dim=1)
        likeness[small] = -torch.inf
        nearest = int(likeness.argmax())
        sums[nearest] += sums[small]
        sums = torch.cat([sums[:small], sums[small + 1 :]])
        groups[groups == small] = nearest
        groups[groups > small] -= 1
    return groups


def _sums(vectors: Tensor, groups: Tensor) -> Tensor:
    return vectors.new_zeros(int(groups.max()) + 1, vectors.shape[1]).index_add_(0, groups, vectors)
