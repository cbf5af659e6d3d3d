"""An architecture as modules: the trunk, its pooling and token merging, and the heads on it.

transformers' classes extend these. They need no transformers themselves, which takes seconds to import.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .architecture import Architecture
from .framing import Framing
from .vit import Block, Embeddings, Encoder, Encoding, Head, Merge, initialise, patch_grid, resize_positions

ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "gelu": nn.GELU,
    "gelu_pytorch_tanh": partial(nn.GELU, "tanh"),
    "silu": nn.SiLU,
}


class Trunk(nn.Module):
    """From pixels to tokens, and to the pooled vector."""

    def __init__(self, architecture: Architecture, **for_base_class: Any) -> None:
        super().__init__(**for_base_class)
        self.config = config = architecture
        activation = partial(_activation, config.hidden_act)
        width, prefix, antialias = config.hidden_size, config.num_prefix_tokens, config.antialias_positions
        embeddings = Embeddings(config.image_size, config.patch_size, config.num_channels, width, prefix, antialias)
        blocks = [
            Block(
                width,
                config.num_attention_heads,
                config.intermediate_size,
                activation=activation,
                eps=config.layer_norm_eps,
                qkv_bias=config.qkv_bias,
                dropout=config.hidden_dropout_prob,
                attention_dropout=config.attention_probs_dropout_prob,
                layer_scale=config.layerscale_value,
                gated=config.gated_mlp,
            )
            for _ in range(config.num_hidden_layers)
        ]
        first_norm = nn.LayerNorm(width, config.layer_norm_eps) if config.norm_before_blocks else None
        self.encoder = Encoder(embeddings, blocks, config.hidden_dropout_prob, first_norm, config.rotary_base)
        self.norm = nn.LayerNorm(width, config.layer_norm_eps)
        if config.pooling == "attention":
            shape = width, config.num_attention_heads, config.intermediate_size
            self.pooler = AttentionPool(*shape, activation(), config.layer_norm_eps)
        self.set_drop_path(config.drop_path_rate)

    def set_drop_path(self, rate: float) -> None:
        """Drop path rises linearly from 0 in the first block to `rate` in the last."""
        self.config.drop_path_rate = rate
        for i, block in enumerate(self.encoder.blocks):
            assert isinstance(block, Block)
            block.add1.drop_path = block.add2.drop_path = rate * i / max(len(self.encoder.blocks) - 1, 1)

    def resize(self, image_size: tuple[int, int]) -> None:
        """Interpolate the positions once, to spare every later pass at this size from doing so."""
        embeddings, grid = self.encoder.embeddings, patch_grid(image_size, self.config.patch_size)
        if grid != embeddings.grid:
            positions = resize_positions(embeddings.positions.detach(), embeddings.grid, grid, embeddings.antialias)
            embeddings.positions, embeddings.grid = nn.Parameter(positions), grid
            self.config.image_size = image_size[0] if image_size[0] == image_size[1] else list(image_size)

    def encode(self, x: Tensor, head_only: bool = False, with_summaries: bool = False, **options: Any) -> Encoding:
        """Run the blocks on pixels, or on tokens with the encoder's `start` and `subset`.

        With `head_only`, the last one skips the tokens that pooling does not read.
        """
        config = self.config
        merges = plan_merges(config.token_merging, config.num_hidden_layers, config.num_prefix_tokens)
        keep = config.num_head_tokens if head_only and config.pooling == "cls" else None
        if with_summaries:
            options["summarise"] = partial(summarise, prefix=config.num_prefix_tokens, has_cls=config.use_cls_token)
        return self.encoder(x, keep=keep, merges=merges, **options)

    def final_tokens(self, tokens: Tensor) -> Tensor:
        """The last block's output as `last_hidden_state`."""
        return tokens if self.config.norm_after_pooling else self.norm(tokens)

    def pool_tokens(self, tokens: Tensor, sizes: Tensor | None) -> Tensor:
        """What the heads read of `last_hidden_state`: (batch, heads, features), where DeiT has two heads."""
        config = self.config
        leading = tokens[:, : config.num_head_tokens]
        patches = tokens[:, config.num_prefix_tokens :]
        patch_sizes = None if sizes is None else sizes[:, config.num_prefix_tokens :]
        if config.pooling == "cls":
            parts = [leading]
        elif config.pooling == "cls_mean":
            parts = [leading, mean_patch(patches, patch_sizes).expand_as(leading)]
        else:  # It takes the class token's place.
            pool = self.pooler if config.pooling == "attention" else mean_patch
            parts = [torch.cat([pool(patches, patch_sizes), leading[:, 1:]], dim=1)]
        return torch.cat([self.norm(part) if config.norm_after_pooling else part for part in parts], dim=-1)

    def pool(self, encoding: Encoding) -> Tensor:
        return self.pool_tokens(self.final_tokens(encoding.tokens), encoding.sizes)


class Outputs(NamedTuple):
    logits: Tensor  # (batch, labels): the model's answer
    plain_logits: Tensor  # the same, without any summary head
    pooled: Tensor  # (batch, `pooled_width`)
    summaries: Tensor | None  # (batch, blocks, `summary_count`, width), if they were computed
    head_logits: Tensor  # (batch, heads, labels), whose mean is `logits`


class Network(nn.Module):
    """A trunk and its heads: one plain head or DeiT's two, and perhaps a summary head that answers in their place."""

    image_processor: Framing  # set by whatever opens the weights

    def __init__(self, architecture: Architecture, trunk: Trunk | None = None, **for_base_class: Any) -> None:
        super().__init__(**for_base_class)
        self.config = config = architecture
        self.vit = trunk or Trunk(config)
        self.classifier = _head(config)
        self.distillation_classifier = _head(config) if config.has_two_heads else None
        self.summary_classifier = _summary_head(config) if config.summary_head else None
        if trunk is None and not self.vit.norm.weight.is_meta:  # transformers' subclass starts its weights itself.
            self.apply(partial(initialise_part, std=config.initializer_range))

    @property
    def heads(self) -> list[nn.Module]:
        """The plain ones."""
        return [head for head in (self.classifier, self.distillation_classifier) if head is not None]

    def set_summary_head(self, wanted: bool) -> None:
        """Add an untrained summary head, or remove it, which leaves the answers to the plain head."""
        self.config.summary_head = wanted
        self.summary_classifier = _summary_head(self.config).to(next(self.classifier.parameters())) if wanted else None

    def answer(self, pooled: Tensor, summaries: Tensor | None = None) -> Outputs:
        """What the heads make of the trunk's features, flattened or not. Without summaries, the plain ones answer."""
        pooled = pooled.flatten(1)
        parts = pooled.split(self.config.pooled_size, dim=1)
        head_logits = torch.stack([head(parts[i]) for i, head in enumerate(self.heads)], dim=1)
        logits = plain_logits = head_logits.mean(1)
        if self.summary_classifier is not None and summaries is not None:
            logits = self.summary_classifier(torch.cat([pooled, summaries.flatten(1)], dim=1))
            head_logits = logits[:, None]
        return Outputs(logits, plain_logits, pooled, summaries, head_logits)

    def outputs(self, x: Tensor, with_summaries: bool = False, **options: Any) -> Outputs:
        """From pixels, or from whatever else `Trunk.encode` takes. A summary head always gets its summaries."""
        with_summaries = with_summaries or self.config.summary_head
        encoding = self.vit.encode(x, head_only=True, with_summaries=with_summaries, **options)
        return self.answer(self.vit.pool(encoding), encoding.summaries)

    def forward(self, pixel_values: Tensor) -> Any:
        """Something with `logits`, here as in transformers' subclass."""
        return self.outputs(pixel_values)


def initialise_part(module: nn.Module, std: float) -> None:
    """Give one module's own parameters and buffers their starting values."""
    initialise(module, std)
    if isinstance(module, AttentionPool):
        nn.init.normal_(module.query, std=std)
    elif isinstance(module, SummaryHead):
        nn.init.zeros_(module.centre)
        nn.init.ones_(module.gain)


def _activation(name: str) -> nn.Module:
    if name in ACTIVATIONS:
        return ACTIVATIONS[name]()
    from transformers.activations import ACT2FN

    return ACT2FN[name]


# Pooling. Wherever tokens have merged, `sizes` says how many patches each stands for.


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

    def forward(self, patches: Tensor, sizes: Tensor | None) -> Tensor:
        """(batch, 1, width)"""
        keys, values = self.kv(patches).unflatten(2, (2, self.heads, -1)).permute(2, 0, 3, 1, 4).unbind()
        query = self.query.view(1, self.heads, 1, -1).expand(patches.shape[0], -1, -1, -1).to(keys.dtype)
        bias = None if sizes is None else sizes.log()[:, None, None].to(keys.dtype)
        attended = F.scaled_dot_product_attention(query, keys, values, bias)  # (batch, heads, 1, head width)
        x = self.proj(attended.transpose(1, 2).flatten(2))
        return x + self.fc2(self.activation(self.fc1(self.norm(x))))


# Heads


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

    def forward(self, features: Tensor) -> Tensor:
        return super().forward((features - self.centre) * self.gain)


def _summary_head(config: Architecture) -> SummaryHead:
    summaries = config.num_hidden_layers * summary_count(config.use_cls_token) * config.hidden_size
    return SummaryHead(config.pooled_width + summaries, config.num_labels)


def _head(config: Architecture) -> nn.Module:
    width = config.pooled_size
    if config.head_hidden_size is None:
        return Head(width, config.num_labels)
    hidden, out = nn.Linear(width, config.head_hidden_size), Head(config.head_hidden_size, config.num_labels)
    return nn.Sequential(OrderedDict(hidden=hidden, tanh=nn.Tanh(), out=out))


# Token merging (Bolya et al., 2023): fold the most alike patch tokens together, without training.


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
