"""The Vision Transformer. This file needs only torch."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

Size = int | Sequence[int]
# (tokens, keys, sizes) -> (fewer tokens, their sizes, where each old token went)
Merge = Callable[[Tensor, Tensor, Tensor | None], tuple[Tensor, Tensor, Tensor]]
Summarise = Callable[[Tensor, Tensor | None], Tensor]  # of a block's tokens and their sizes


def pair(size: Size) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def patch_grid(image_size: Size, patch_size: Size) -> tuple[int, int]:
    (height, width), (patch_h, patch_w) = pair(image_size), pair(patch_size)
    if height % patch_h or width % patch_w:
        raise ValueError(
            f"{patch_h}x{patch_w} patches do not divide a {height}x{width} image; "
            "make each side a multiple of the patch size"
        )
    return height // patch_h, width // patch_w


def resize_positions(positions: Tensor, old: tuple[int, int], new: tuple[int, int], antialias: bool) -> Tensor:
    """Interpolate the patch positions to another grid; those of the leading tokens stay."""
    if old == new:
        return positions
    prefix = positions.shape[1] - old[0] * old[1]
    grid = positions[:, prefix:].unflatten(1, old).permute(0, 3, 1, 2)  # (1, width, rows, columns)
    grid = F.interpolate(grid.float(), size=new, mode="bicubic", antialias=antialias).to(positions.dtype)
    return torch.cat([positions[:, :prefix], grid.flatten(2).transpose(1, 2)], dim=1)


def rotary_angles(grid: tuple[int, int], prefix: int, head_width: int, base: float, device: torch.device) -> Tensor:
    """(tokens, head width / 2): how far each pair of a head's channels turns, half by row and half by column."""
    rows, columns = ((torch.arange(side, device=device) + 0.5) / side * 2 - 1 for side in grid)
    frequencies = 2 * torch.pi * base ** -torch.arange(0, 1, 4 / head_width, device=device)
    angles = (torch.cartesian_prod(rows, columns)[:, :, None] * frequencies).flatten(1)
    return F.pad(angles, (0, 0, prefix, 0))  # The leading tokens have no place, and do not turn.


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


class Embeddings(nn.Module):
    """Pixels to tokens: the class token, DeiT's distillation token, any registers, then the patches, row by row."""

    def __init__(
        self, image_size: Size, patch_size: Size, channels: int, width: int, prefix: int = 1, antialias: bool = False
    ) -> None:
        super().__init__()
        self.patch_size, self.channels, self.antialias = pair(patch_size), channels, antialias
        self.grid = patch_grid(image_size, patch_size)
        self.projection = nn.Conv2d(channels, width, self.patch_size, stride=self.patch_size)
        self.tokens = nn.Parameter(torch.empty(1, prefix, width))
        self.positions = nn.Parameter(torch.empty(1, prefix + self.grid[0] * self.grid[1], width))

    def forward(self, pixels: Tensor) -> Tensor:
        if pixels.ndim != 4 or pixels.shape[1] != self.channels:
            raise ValueError(f"expected pixels of shape (batch, {self.channels}, height, width), got {pixels.shape}")
        if not pixels.is_floating_point():
            raise ValueError(f"expected normalised float pixels, got {pixels.dtype}; use the image processor")
        grid = patch_grid(pixels.shape[2:], self.patch_size)
        patches = self.projection(pixels.to(self.tokens.dtype)).flatten(2).transpose(1, 2)  # (batch, patches, width)
        tokens = torch.cat([self.tokens.expand(pixels.shape[0], -1, -1), patches], dim=1)
        return tokens + resize_positions(self.positions, self.grid, grid, self.antialias)


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, qkv_bias: bool, dropout: float) -> None:
        super().__init__()
        if heads < 1 or width % heads:
            raise ValueError(f"{heads} heads do not divide a width of {width}; change one of them")
        self.heads, self.dropout = heads, dropout
        self.qkv = nn.Linear(width, 3 * width, bias=qkv_bias)
        self.proj = nn.Linear(width, width)

    def forward(
        self, x: Tensor, sizes: Tensor | None, keep: int | None, with_weights: bool, angles: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the output for the first `keep` tokens, the keys, and the attention weights if asked for."""
        q, k, v = (t.transpose(1, 2) for t in self.qkv(x).unflatten(2, (3, self.heads, -1)).unbind(2))
        if angles is not None:
            q, k = rotate(q, angles), rotate(k, angles)
        q = q if keep is None else q[:, :, :keep]  # (batch, heads, tokens, head width)
        # A merged token counts as often as the patches it stands for.
        bias = None if sizes is None else sizes.log()[:, None, None].to(q.dtype)
        dropout, weights = self.dropout if self.training else 0.0, None
        if with_weights:
            scores = q @ k.transpose(2, 3) * q.shape[-1] ** -0.5
            weights = (scores if bias is None else scores + bias).softmax(-1)
            out = F.dropout(weights, dropout) @ v
        else:
            out = F.scaled_dot_product_attention(q, k, v, bias, dropout)
        return self.proj(out.transpose(1, 2).flatten(2)), k, weights


class Residual(nn.Module):
    """Add a branch to the stream, with dropout, LayerScale and drop path."""

    def __init__(self, width: int, dropout: float, layer_scale: float | None) -> None:
        super().__init__()
        self.dropout, self.layer_scale = dropout, layer_scale
        self.drop_path = 0.0  # the chance that an image skips the branch
        self.scale = None if layer_scale is None else nn.Parameter(torch.empty(width))

    def forward(self, x: Tensor, branch: Tensor, noise: Tensor | None) -> Tensor:
        if self.training and self.dropout:
            branch = F.dropout(branch, self.dropout)
        if self.training and self.drop_path:
            noise = torch.rand(x.shape[0], device=x.device) if noise is None else noise
            branch = branch * ((noise >= self.drop_path) / (1 - self.drop_path)).to(branch.dtype)[:, None, None]
        return x + branch if self.scale is None else torch.addcmul(x, branch, self.scale)


class Gated(nn.Module):
    """The activation of one half of the channels, times the other half, as in SwiGLU."""

    def __init__(self, activation: nn.Module) -> None:
        super().__init__()
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        gate, value = x.chunk(2, dim=-1)
        return self.activation(gate) * value


class Trace:
    """What a block finds on its way. It goes here so that the block returns a plain tensor, as hooks expect."""

    def __init__(self, with_weights: bool = False) -> None:
        self.with_weights = with_weights
        self.weights: Tensor | None = None  # attention, (batch, heads, tokens, tokens)
        self.sizes: Tensor | None = None  # after merging
        self.moves: Tensor | None = None


class Block(nn.Module):
    """A pre-norm transformer block."""

    def __init__(
        self,
        width: int,
        heads: int,
        mlp_width: int,
        *,
        activation: Callable[[], nn.Module] = nn.GELU,
        eps: float = 1e-6,
        qkv_bias: bool = True,
        dropout: float = 0.0,
        attention_dropout: float = 0.0,
        layer_scale: float | None = None,
        gated: bool = False,
    ) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width, eps)
        self.attention = Attention(width, heads, qkv_bias, attention_dropout)
        self.add1 = Residual(width, dropout, layer_scale)
        self.norm2 = nn.LayerNorm(width, eps)
        self.fc1 = nn.Linear(width, 2 * mlp_width if gated else mlp_width)
        self.activation = Gated(activation()) if gated else activation()
        self.fc2 = nn.Linear(mlp_width, width)
        self.add2 = Residual(width, dropout, layer_scale)

    def forward(
        self,
        x: Tensor,
        sizes: Tensor | None = None,
        keep: int | None = None,
        merge: Merge | None = None,
        noise: Tensor | None = None,
        trace: Trace | None = None,
        angles: Tensor | None = None,
    ) -> Tensor:
        trace = trace or Trace()
        noise1, noise2 = (None, None) if noise is None else noise.unbind(1)
        branch, keys, weights = self.attention(self.norm1(x), sizes, keep, trace.with_weights, angles)
        if weights is not None:
            trace.weights = weights
        x = self.add1(x if keep is None else x[:, :keep], branch, noise1)
        if merge is not None and keep is None:
            x, trace.sizes, trace.moves = merge(x, keys, sizes)
        del branch, keys  # The keys hold all of qkv's output, and the MLP is where memory peaks.
        return self.add2(x, self.fc2(self.activation(self.fc1(self.norm2(x)))), noise2)


def has_hooks(*modules: nn.Module) -> bool:
    kinds = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
    return any(getattr(module, kind, None) for module in modules for kind in kinds)


class Encoding(NamedTuple):
    tokens: Tensor  # (batch, tokens, width), before the final norm
    sizes: Tensor | None  # (batch, tokens): how many patches each token stands for, once some have merged
    hidden_states: tuple[Tensor, ...] | None  # the embeddings, then each block's output
    attentions: tuple[Tensor, ...] | None  # per block, (batch, heads, tokens, tokens)
    moves: tuple[Tensor | None, ...]  # per block that merges, (batch, tokens): each token's new index
    summaries: Tensor | None = None  # (batch, blocks, ...): what the `summarisers` made of their blocks' outputs
    patches: Tensor | None = None  # the same, of the `patch_readers`


class Transformer(nn.Module):
    def __init__(
        self,
        embeddings: Embeddings,
        blocks: Sequence[Block],
        dropout: float = 0.0,
        first_norm: nn.Module | None = None,  # CLIP normalises the embeddings.
        rotary_base: float | None = None,  # DINOv3 gives positions by turning queries and keys.
    ) -> None:
        super().__init__()
        self.embeddings, self.first_norm, self.rotary_base = embeddings, first_norm, rotary_base
        self.dropout = nn.Dropout(dropout)
        self.blocks = nn.ModuleList(blocks)
        self.gradient_checkpointing = False

    def angles(self, grid: tuple[int, int], device: torch.device) -> Tensor | None:
        if self.rotary_base is None:
            return None
        _, prefix, width = self.embeddings.tokens.shape
        heads: int = self.blocks[0].attention.heads  # type: ignore[union-attr, assignment]
        return rotary_angles(grid, prefix, width // heads, self.rotary_base, device)

    def forward(
        self,
        x: Tensor,
        *,
        start: int | None = None,
        keep: int | None = None,
        merges: Sequence[Merge | None] = (),
        noise: Tensor | None = None,
        with_states: bool = False,
        with_weights: bool = False,
        summarisers: Sequence[Summarise] = (),
        patch_readers: Sequence[Summarise | None] = (),
    ) -> Encoding:
        """Encode (batch, channels, height, width) pixels, or with `start`, the tokens that enter that block.

        With `keep`, the last block computes only that many leading tokens, since a head reads no others; unless
        someone else is looking, through hidden states, attentions or a hook.
        `noise` is (batch, blocks, 2) in [0, 1) and decides drop path; left out, it is drawn here.
        """
        last = self.blocks[-1]
        if with_states or with_weights or summarisers or patch_readers or has_hooks(self, *last.modules()):
            keep = None
        grid = self.embeddings.grid
        if start is None:
            x, grid = self.dropout(self.embeddings(x)), patch_grid(x.shape[2:], self.embeddings.patch_size)
        angles = self.angles(grid, x.device)
        states = [x] if with_states else []
        if start is None and self.first_norm is not None:
            x = self.first_norm(x)
        sizes, summaries, patches, traces = None, [], [], []
        for i in range(start or 0, len(self.blocks)):
            block, trace = self.blocks[i], Trace(with_weights)
            traces.append(trace)
            merge = merges[i] if merges else None
            block_noise = None if noise is None else noise[:, i]
            arguments = x, sizes, keep if block is last else None, merge, block_noise, trace, angles
            if self.gradient_checkpointing and self.training:
                x = checkpoint(block, *arguments, use_reentrant=False)
            else:
                x = block(*arguments)
            if trace.sizes is not None:
                sizes = trace.sizes
            if with_states:
                states.append(x)
            if summarisers:
                summaries.append(summarisers[i](x, sizes))
            if patch_readers and (read := patch_readers[i]):
                patches.append(read(x, sizes))
        attentions = tuple(trace.weights for trace in traces if trace.weights is not None)
        moves = tuple(trace.moves for trace in traces)
        stacked = [torch.stack(each, dim=1) if each else None for each in (summaries, patches)]
        return Encoding(x, sizes, tuple(states) or None, attentions or None, moves, *stacked)


class Head(nn.Linear):
    """The layer that gives logits. It starts small, so that the first predictions are nearly uniform."""


def initialise(module: nn.Module, std: float = 0.02) -> None:
    """Give one module's own parameters their starting values."""
    if isinstance(module, nn.Linear | nn.Conv2d):
        # Scaled by width, as in the ViT paper: a fixed 0.02 is too small for narrow models, which then learn slowly.
        if isinstance(module, Head):
            nn.init.normal_(module.weight, std=std)
        elif isinstance(module, nn.Conv2d):
            nn.init.normal_(module.weight, std=(3 * module.weight.shape[1:].numel()) ** -0.5)
        else:
            nn.init.xavier_uniform_(module.weight)
        if module.bias is not None:
            nn.init.zeros_(module.bias)
    elif isinstance(module, nn.LayerNorm):
        nn.init.ones_(module.weight)
        nn.init.zeros_(module.bias)
    elif isinstance(module, Embeddings):
        nn.init.normal_(module.tokens, std=std)
        nn.init.normal_(module.positions, std=std)
    elif isinstance(module, Residual) and module.scale is not None and module.layer_scale is not None:
        nn.init.constant_(module.scale, module.layer_scale)


class ViT(nn.Module):
    """The plain classifier: (batch, channels, height, width) in, (batch, num_classes) logits out."""

    def __init__(
        self,
        image_size: Size = 224,
        patch_size: Size = 16,
        in_channels: int = 3,
        num_classes: int = 1000,
        embed_dim: int = 768,
        num_heads: int = 12,
        num_layers: int = 12,
        mlp_ratio: float = 4.0,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        blocks = [Block(embed_dim, num_heads, int(embed_dim * mlp_ratio), dropout=dropout) for _ in range(num_layers)]
        self.encoder = Transformer(Embeddings(image_size, patch_size, in_channels, embed_dim), blocks, dropout)
        self.norm = nn.LayerNorm(embed_dim, eps=1e-6)
        self.head = Head(embed_dim, num_classes)
        self.apply(initialise)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.norm(self.encoder(x, keep=1).tokens[:, 0]))
