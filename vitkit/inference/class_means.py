"""The vectors of a model's training images as one mean for each class, which gives no image away."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..architecture import Task
from ..network import Network
from ..vit import pair

FEWEST_IMAGES = 5  # in any mean
_SAME_IMAGE = 2e-3  # the distance between the unit vectors of two copies, in half precision


@torch.no_grad()
def class_means(vectors: Tensor, model: Network) -> tuple[Tensor, Tensor] | None:
    """Unit means, and each image's cosine distance to the nearest one, were it left out of its own."""
    vectors = _without_copies(vectors)
    if len(vectors) < FEWEST_IMAGES:
        return None
    groups = _merge_small(vectors, _classes(vectors, model))
    sums = _sums(vectors, groups)
    means = F.normalize(sums)
    cosines = vectors @ means.T  # (images, means)
    cosines[torch.arange(len(vectors)), groups] = F.cosine_similarity(vectors, sums[groups] - vectors)
    return means, 1 - cosines.amax(1)


def _without_copies(vectors: Tensor) -> Tensor:
    """The mean of one image's copies would be that image."""
    is_copy = (torch.cdist(vectors.double(), vectors.double()) < _SAME_IMAGE).tril(-1).any(1)
    return vectors[~is_copy]


def _classes(vectors: Tensor, model: Network) -> Tensor:
    """The plain head's answers, numbered from 0 up. In a multi-label model, each set of labels is a class.

    The vectors were stored without their labels, and without their length, which a final norm makes alike for all.
    """
    config = model.config
    blank = model.outputs(torch.zeros(1, config.num_channels, *pair(config.image_size))).pooled
    logits = model.answer(vectors * blank.norm()).logits
    answers = logits > 0 if config.task is Task.MULTI_LABEL else logits.argmax(1)
    return answers.unique(dim=0, return_inverse=True)[1]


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
