"""The layers from a trunk's features to logits, and the names that their tensors had in format 2."""

from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .architecture import ANSWERING_HEADS, CENTROIDS, Architecture, top_count
from .vit import Head

FEATURE_PARTS = "summary_scaler.", "patch_scorer.", "usual_patches."  # They have no row for a label.
HEAD_PARTS = *(f"{name}." for name in ANSWERING_HEADS), "plain_head.", *FEATURE_PARTS
_FORMAT_2_SUMMARY_HEAD = {
    "summary_classifier.weight": "classifier.weight",
    "summary_classifier.bias": "classifier.bias",
    "summary_classifier.centre": "summary_scaler.centre",
    "summary_classifier.gain": "summary_scaler.gain",
}


def new_head(config: Architecture) -> nn.Module:
    if config.summary_head:
        return Head(config.summary_width + len(config.blocks_for_patches) * config.patch_scorers, config.num_labels)
    if config.patch_blocks:
        return Head(len(config.patch_blocks) * (1 + config.hidden_size), config.num_labels)
    if config.head_hidden_size is None:
        return Head(config.pooled_size, config.num_labels)
    hidden = nn.Linear(config.pooled_size, config.head_hidden_size)
    return nn.Sequential(OrderedDict(hidden=hidden, tanh=nn.Tanh(), out=Head(hidden.out_features, config.num_labels)))


class Scaler(nn.Module):
    """Centres and scales what a summary head reads.

    Folded into the weights, the features' large means would drown the logits in half precision, and make each step of
    a later fine-tuning far too long.
    """

    centre: Tensor
    gain: Tensor

    def __init__(self, centre: Tensor, gain: Tensor) -> None:
        super().__init__()
        self.register_buffer("centre", centre)
        self.register_buffer("gain", gain)

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.centre) * self.gain


class PatchScorer(nn.Module):
    """Linear scores of each patch. An image gets the mean of its highest, so a small mark counts wherever it lies."""

    weight: Tensor
    bias: Tensor

    def __init__(self, blocks: int, width: int, scorers: int) -> None:
        super().__init__()
        self.register_buffer("weight", torch.zeros(blocks, width, scorers))
        self.register_buffer("bias", torch.zeros(blocks, scorers))

    def forward(self, patches: Tensor) -> Tensor:
        """From (batch, blocks, patches, width) to (batch, blocks x scorers)."""
        scores = patches.float() @ self.weight.float()
        best = scores.topk(top_count(patches.shape[2]), dim=2).values.mean(2)
        return (best + self.bias).flatten(1).to(self.weight.dtype)


class UsualPatches(nn.Module):
    """The centroids of the normal class's patches, in each block that a patch head reads."""

    metric: Tensor  # A patch is multiplied by it, before it is compared with them.
    centroids: Tensor

    def __init__(self, blocks: int, width: int) -> None:
        super().__init__()
        self.register_buffer("metric", torch.zeros(blocks, width, width))
        self.register_buffer("centroids", torch.zeros(blocks, CENTROIDS, width))

    def forward(self, patches: Tensor) -> Tensor:
        """From (batch, blocks, patches, width) to what the head reads of each: (batch, patches, features).

        That is its mean squared distance to the nearest centroid in each block, and then the patch itself in each.
        """
        points, centroids = patches.float() @ self.metric.float(), self.centroids.float()
        nearest = (centroids.square().sum(-1)[:, None] - 2 * points @ centroids.transpose(1, 2)).amin(-1)
        distances = (points.square().sum(-1) + nearest) / patches.shape[-1]  # (batch, blocks, patches)
        return torch.cat([distances.transpose(1, 2).to(patches.dtype), patches.transpose(1, 2).flatten(2)], dim=2)


class PlainHead(nn.Module):
    """A linear head on the pooled vector, kept beside a summary head for libraries that can hold no other.

    It takes no part in the answer. So it is made of buffers, which no optimiser, adapter or quantiser picks up.
    """

    weight: Tensor
    bias: Tensor

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.register_buffer("weight", weight)
        self.register_buffer("bias", bias)

    def forward(self, pooled: Tensor) -> Tensor:
        return F.linear(pooled[:, : self.weight.shape[1]], self.weight, self.bias)


def join_heads(state: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """The weight and bias of one linear layer that answers as the mean of DeiT's two heads, or as the only one."""
    names = [name for name in ANSWERING_HEADS if f"{name}.weight" in state]
    weight = torch.cat([state[f"{name}.weight"] for name in names], dim=1) / len(names)
    return weight, torch.stack([state[f"{name}.bias"] for name in names]).mean(0)


def migrate_heads(state: dict[str, Tensor], prefix: str = "") -> None:
    """In place. In format 2, `classifier` was the plain head even where a summary head answered."""
    if f"{prefix}summary_classifier.weight" not in state:
        return
    starts = tuple(f"{prefix}{name}." for name in ANSWERING_HEADS)
    plain = {key.removeprefix(prefix): state.pop(key) for key in list(state) if key.startswith(starts)}
    if plain.keys() >= {"classifier.weight", "classifier.bias"}:  # An MLP was never fitted beside a summary head.
        state[f"{prefix}plain_head.weight"], state[f"{prefix}plain_head.bias"] = join_heads(plain)
    for old, new in _FORMAT_2_SUMMARY_HEAD.items():
        if prefix + old in state:
            state[prefix + new] = state.pop(prefix + old)
