"""An architecture as modules: the trunk, its pooling and token merging, and the heads on it.

transformers' classes extend these. They need no transformers themselves, which takes seconds to import.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .architecture import TOP_PATCHES, Architecture, split_heads
from .head import PatchScorer, PlainHead, Scaler, UsualPatches, migrate_heads, new_head
from .preprocessor import Preprocessor
from .vit import Block, Embeddings, Encoding, Merge, Summarise, Transformer, initialise, patch_grid, resize_positions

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
        self.encoder = Transformer(embeddings, blocks, config.hidden_dropout_prob, first_norm, config.rotary_base)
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

    def resize(self, image_size: tuple[int, int], resample: Callable[..., Tensor] = resize_positions) -> None:
        """Interpolate the positions once, to spare every later pass at this size from doing so."""
        embeddings, grid = self.encoder.embeddings, patch_grid(image_size, self.config.patch_size)
        if grid != embeddings.grid:
            positions = resample(embeddings.positions.detach(), embeddings.grid, grid, embeddings.antialias)
            embeddings.positions, embeddings.grid = nn.Parameter(positions), grid
            self.config.image_size = image_size[0] if image_size[0] == image_size[1] else list(image_size)

    def encode(
        self,
        x: Tensor,
        head_only: bool = False,
        with_summaries: bool = False,
        with_patches: bool = False,
        **options: Any,
    ) -> Encoding:
        """Run the blocks on pixels, or on tokens with the encoder's `start`.

        With `head_only`, the last one skips the tokens that pooling does not read.
        """
        config = self.config
        merges = plan_merges(config.token_merging, config.num_hidden_layers, config.num_prefix_tokens)
        keep = config.num_head_tokens if head_only and config.pooling == "cls" else None
        summarisers = plan_summaries(config) if with_summaries else ()
        readers = plan_patches(config, self._patch_count(x)) if with_patches else ()
        return self.encoder(x, keep=keep, merges=merges, summarisers=summarisers, patch_readers=readers, **options)

    def _patch_count(self, x: Tensor) -> int:
        """Of pixels, or of the tokens that enter some block."""
        if x.ndim == 3:
            return x.shape[1] - self.config.num_prefix_tokens
        return math.prod(patch_grid(x.shape[2:], self.config.patch_size))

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
    pooled: Tensor  # (batch, `pooled_width`)
    summaries: Tensor | None  # (batch, *`summary_shape`), if they were computed
    patches: Tensor | None  # (batch, *`patches_shape`), the same
    head_logits: Tensor  # (batch, heads, labels), whose mean is `logits`


class Network(nn.Module):
    """A trunk and `classifier`, the head that answers. DeiT's answer is the mean of that and a second head's."""

    image_processor: Preprocessor  # set by whatever opens the weights
    classifier: nn.Module
    distillation_classifier: nn.Module | None
    summary_scaler: Scaler | None  # if `classifier` is a summary head
    patch_scorer: PatchScorer | None  # if that also reads patch scores
    plain_head: PlainHead | None
    usual_patches: UsualPatches | None  # if `classifier` is a patch head

    def __init__(self, architecture: Architecture, trunk: Trunk | None = None, **for_base_class: Any) -> None:
        super().__init__(**for_base_class)
        self.config = architecture
        self.vit = trunk or Trunk(architecture)
        self._build_heads()
        if trunk is None and not self.vit.norm.weight.is_meta:  # transformers' subclass starts its weights itself.
            self.apply(partial(initialise_part, std=architecture.initializer_range))

    def _build_heads(self) -> None:
        config = self.config
        self.add_module("classifier", new_head(config))
        self.distillation_classifier = new_head(config) if config.has_two_heads else None
        self.summary_scaler = self.patch_scorer = self.plain_head = self.usual_patches = None
        if config.patch_blocks:
            self.usual_patches = UsualPatches(len(config.patch_blocks), config.hidden_size)
        if config.summary_head:
            self.summary_scaler = Scaler(torch.zeros(config.summary_width), torch.ones(config.summary_width))
        if config.has_patch_scorers:
            self.patch_scorer = PatchScorer(len(config.blocks_for_patches), config.hidden_size, config.patch_scorers)
        if config.keeps_plain_head:
            self.plain_head = PlainHead(
                torch.zeros(config.num_labels, config.plain_width), torch.zeros(config.num_labels)
            )

    def replace_heads(self, state: dict[str, Any]) -> None:
        """With those that the config now describes. They are new tensors, so a light copy's original keeps its own."""
        like = next(self.classifier.parameters(), self.vit.norm.weight)
        with torch.device("meta"):
            self._build_heads()
        state = {key: torch.as_tensor(each).detach().to(like, copy=True).contiguous() for key, each in state.items()}
        self.load_state_dict(state, strict=False, assign=True)
        for head in self.heads:
            head.requires_grad_(like.requires_grad).train(self.training)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any) -> None:
        migrate_heads(state_dict, prefix)  # Trainer resumes with a bare `load_state_dict`.
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    @property
    def heads(self) -> list[nn.Module]:
        """Those that answer."""
        return [head for head in (self.classifier, self.distillation_classifier) if head is not None]

    def set_plain_head(self, weight: Tensor, bias: Tensor) -> None:
        """Answer with a linear head on the pooled vector. `weight` is (labels, `plain_width`)."""
        self.config.use_plain_head()
        self.replace_heads(split_heads(weight, bias, self.config.pooled_size))

    def set_patch_head(self, weight: Tensor, bias: Tensor, metric: Tensor, centroids: Tensor) -> None:
        """Answer with a head on each patch of the config's `patch_blocks`."""
        state = {"classifier.weight": weight, "classifier.bias": bias}
        self.replace_heads(state | {"usual_patches.metric": metric, "usual_patches.centroids": centroids})

    def drop_summary_head(self) -> None:
        """Or a patch head. The plain head then answers. If none was kept, it starts from zero and has to be trained."""
        config = self.config
        if self.plain_head is not None:
            self.set_plain_head(self.plain_head.weight, self.plain_head.bias)
        elif config.reads_blocks:
            self.set_plain_head(torch.zeros(config.num_labels, config.plain_width), torch.zeros(config.num_labels))

    def drop_plain_head(self) -> None:
        """That beside a summary head, once the labels are no longer those that it was fitted to."""
        self.plain_head, self.config.plain_head = None, False

    def head_features(self, pooled: Tensor, summaries: Tensor | None, patches: Tensor | None = None) -> Tensor:
        """What the answering heads read between them."""
        features = self.summed_up(pooled, summaries)
        return features if self.patch_scorer is None else torch.cat([features, self.patch_scorer(patches)], dim=1)

    def summed_up(self, pooled: Tensor, summaries: Tensor | None) -> Tensor:
        """The same without any patch scores."""
        if self.summary_scaler is None:
            return pooled
        assert summaries is not None
        return self.summary_scaler(torch.cat([pooled, summaries.flatten(1)], dim=1))

    def answer(self, pooled: Tensor, summaries: Tensor | None = None, patches: Tensor | None = None) -> Outputs:
        """What the heads make of the trunk's features, flattened or not. A plain head needs only the first."""
        pooled = pooled.flatten(1)
        if self.usual_patches is not None:
            by_patch = self.patch_logits(patches)
            head_logits = by_patch.topk(min(TOP_PATCHES, by_patch.shape[1]), dim=1).values.mean(1, keepdim=True)
        else:
            features = self.head_features(pooled, summaries, patches)
            inputs = (features,) if self.config.summary_head else features.split(self.config.pooled_size, dim=1)
            head_logits = torch.stack([head(inputs[i]) for i, head in enumerate(self.heads)], dim=1)
        if quantity := self.config.quantity:  # Snapping and clipping would leave little gradient to learn by.
            head_logits = quantity.unscaled(head_logits) if self.training else quantity.values(head_logits, torch)
        return Outputs(head_logits.mean(1), pooled, summaries, patches, head_logits)

    def patch_logits(self, patches: Tensor | None) -> Tensor:
        """(batch, patches, labels), by a patch head."""
        assert self.usual_patches is not None
        assert patches is not None
        return self.classifier(self.usual_patches(patches.to(self.usual_patches.metric.dtype)))

    def plain_logits(self, pooled: Tensor) -> Tensor | None:
        """The answer from the pooled vector alone, unless there is no plain head."""
        if not self.config.reads_blocks:
            return self.answer(pooled).logits
        return None if self.plain_head is None else self.plain_head(pooled)

    def outputs(self, x: Tensor, with_summaries: bool = False, **options: Any) -> Outputs:
        """From pixels, or from whatever else `Trunk.encode` takes. A head that needs summaries always gets them."""
        encoding = self.encode(x, with_summaries, **options)
        return self.answer(self.vit.pool(encoding), encoding.summaries, encoding.patches)

    def encode(self, x: Tensor, with_summaries: bool = False, **options: Any) -> Encoding:
        """With all that the head reads."""
        with_summaries, with_patches = with_summaries or self.config.summary_head, self.config.reads_patches
        return self.vit.encode(x, head_only=True, with_summaries=with_summaries, with_patches=with_patches, **options)

    def forward(self, pixel_values: Tensor) -> Any:
        """Something with `logits`, here as in transformers' subclass."""
        return self.outputs(pixel_values)


def initialise_part(module: nn.Module, std: float) -> None:
    """Give one module's own parameters and buffers their starting values."""
    initialise(module, std)
    if isinstance(module, AttentionPool):
        nn.init.normal_(module.query, std=std)
    elif isinstance(module, Scaler):
        nn.init.zeros_(module.centre)
        nn.init.ones_(module.gain)
    elif isinstance(module, UsualPatches | PatchScorer):
        for buffer in module.buffers():
            nn.init.zeros_(buffer)
    elif isinstance(module, PlainHead):
        nn.init.normal_(module.weight, std=std)
        nn.init.zeros_(module.bias)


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


def plan_summaries(config: Architecture) -> list[Summarise]:
    return [
        partial(summarise, prefix=config.num_prefix_tokens, has_cls=config.use_cls_token)
    ] * config.num_hidden_layers


def plan_patches(config: Architecture, count: int) -> list[Summarise | None]:
    read = partial(each_patch, prefix=config.num_prefix_tokens, count=count)
    return [read if block + 1 in config.blocks_for_patches else None for block in range(config.num_hidden_layers)]


def each_patch(tokens: Tensor, sizes: Tensor | None, *, prefix: int, count: int) -> Tensor:
    """(batch, `count`, width). A merged token is repeated for each of its patches, in no order of place."""
    patches = F.layer_norm(tokens[:, prefix:], tokens.shape[-1:])
    if sizes is None:
        return patches
    places = torch.arange(count, device=tokens.device)[:, None] + 0.5
    owners = (sizes[:, None, prefix:].cumsum(2) < places).sum(2)
    return patches.take_along_dim(owners[..., None], dim=1)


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
