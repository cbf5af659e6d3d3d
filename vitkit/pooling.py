"""From an image's tokens to the vector that a head reads. Wherever tokens have merged, `sizes` weighs them."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .vit import Head


def mean_patch(patches: Tensor, sizes: Tensor | None) -> Tensor:
    """(batch, 1, width)"""
    if sizes is None:
        return patches.mean(1, keepdim=True)
    shares = sizes / sizes.sum(1, keepdim=True)
    return shares[:, None].to(patches.dtype) @ patches


class AttentionPool(nn.Module):
    """SigLIP's pooling: one learnt query attends to the patches, and an MLP follows."""

    def __init__(self, width: int, heads: int, mlp_width: int, activation: nn.Module, eps: float) -> None:
        super().__init__()
        self.heads = heads
        self.query = nn.Parameter(torch.empty(width))
        self.kv = nn.Linear(width, 2 * width)
        self.proj = nn.Linear(width, width)
        self.norm = nn.LayerNorm(width, eps)
        self.fc1 = nn.Linear(width, mlp_width)
        self.activation = activation
        self.fc2 = nn.Linear(mlp_width, width)

    def initialise(self, std: float) -> None:
        nn.init.normal_(self.query, std=std)

    def forward(self, patches: Tensor, sizes: Tensor | None) -> Tensor:
        """(batch, 1, width)"""
        keys, values = self.kv(patches).unflatten(2, (2, self.heads, -1)).permute(2, 0, 3, 1, 4).unbind()
        query = self.query.view(1, self.heads, 1, -1).expand(patches.shape[0], -1, -1, -1).to(keys.dtype)
        bias = None if sizes is None else sizes.log()[:, None, None].to(keys.dtype)
        attended = F.scaled_dot_product_attention(query, keys, values, bias)  # (batch, heads, 1, head width)
        x = self.proj(attended.transpose(1, 2).flatten(2))
        return x + self.fc2(self.activation(self.fc1(self.norm(x))))


def summary_count(has_cls: bool) -> int:
    return 3 + has_cls


def summarise(tokens: Tensor, sizes: Tensor | None, *, prefix: int, has_cls: bool) -> Tensor:
    """(batch, `summary_count`, width): the class token, and the mean, maximum and spread of the patches.

    The last class token keeps what the image shows as a whole. Texture and small marks survive in these.
    """
    tokens = F.layer_norm(tokens, tokens.shape[-1:])
    patches = tokens[:, prefix:]
    sizes = None if sizes is None else sizes[:, prefix:]
    mean = mean_patch(patches, sizes)
    spread = (mean_patch((patches - mean).square(), sizes) + 1e-4).sqrt()
    return torch.cat([tokens[:, : int(has_cls)], mean, patches.amax(1, keepdim=True), spread], dim=1)


class SummaryHead(Head):
    """A linear head on the pooled vector and every block's summary.

    It centres and scales them itself. Folded into the weights, their large means would drown the logits in half
    precision, and make each step of a later fine-tuning far too long.
    """

    centre: Tensor
    gain: Tensor

    def __init__(self, features: int, labels: int) -> None:
        super().__init__(features, labels)
        self.register_buffer("centre", torch.zeros(features))
        self.register_buffer("gain", torch.ones(features))

    def initialise(self, std: float) -> None:
        nn.init.zeros_(self.centre)
        nn.init.ones_(self.gain)

    def forward(self, features: Tensor) -> Tensor:
        return super().forward((features - self.centre) * self.gain)
