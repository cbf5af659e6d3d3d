"""Token merging (Bolya et al., 2023): fold the most alike patch tokens together, without training."""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from .vit import Merge


def plan_merges(schedule: int | Sequence[int], layers: int, prefix: int) -> list[Merge | None]:
    """One merge step for each block, from a count per block or one count for all."""
    counts = [schedule] * layers if isinstance(schedule, int) else schedule
    return [partial(merge_tokens, count=count, prefix=prefix) if count else None for count in counts]


def merge_tokens(
    x: Tensor, keys: Tensor, sizes: Tensor | None, *, count: int, prefix: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Merge `count` pairs (at most half the patch tokens); the first `prefix` tokens are left alone.

    Patch tokens alternate between givers and takers. The givers most like some taker join it, as a mean weighted
    by size. Returns the tokens (prefix, remaining givers, takers), their sizes, and each old token's new index.
    """
    batch, length = x.shape[:2]
    sizes = torch.ones(batch, length, device=x.device) if sizes is None else sizes
    index = torch.arange(length, device=x.device).expand(batch, -1)
    givers, takers = slice(prefix, None, 2), slice(prefix + 1, None, 2)
    count = min(count, (length - prefix) // 2)
    if count == 0:
        return x, sizes, index

    directions = F.normalize(keys.detach().mean(1), dim=-1)  # (batch, tokens, head width)
    likeness, match = (directions[:, givers] @ directions[:, takers].transpose(1, 2)).max(-1)  # (batch, givers)
    order = likeness.argsort(dim=-1, descending=True)
    leaving, match = prefix + 2 * order[:, :count], match.gather(1, order[:, :count])  # (batch, count)
    staying = prefix + 2 * order[:, count:].sort(-1).values
    untouched = torch.cat([index[:, :prefix], staying], dim=1)

    # A small matrix product in place of a scatter: it is deterministic on GPUs and fast in ONNX Runtime.
    rows, taker_sizes = torch.arange(batch, device=x.device)[:, None], sizes[:, takers]
    given = (match[:, None] == index[:, : taker_sizes.shape[1], None]) * sizes.gather(1, leaving)[:, None]
    total = taker_sizes + given.sum(-1)  # (batch, takers)
    merged = x[:, takers] * (taker_sizes / total)[..., None].to(x.dtype)
    merged = merged + (given / total[..., None]).to(x.dtype) @ x[rows, leaving]

    survivors = torch.cat([untouched, index[:, takers]], dim=1)
    moves = index.scatter(1, survivors, index[:, : length - count]).scatter(1, leaving, untouched.shape[1] + match)
    return torch.cat([x[rows, untouched], merged], dim=1), torch.cat([sizes.gather(1, untouched), total], dim=1), moves
