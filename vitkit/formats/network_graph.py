"""The network for one image, as a graph for an engine. It gives the answers of network.py with less work.

Every shape is known, summaries that no head reads are left out, and attention pooling projects no patch.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from ..architecture import TOP_PATCHES, top_count
from ..head import PatchScorer, Scaler, UsualPatches
from ..network import AttentionPool, Network
from ..quantity import SNAPPED_SHARE, SNAPS, Quantity
from ..vit import Block, Residual, patch_grid, resize_positions
from .graph import Graph, Value

Activation = Callable[[Graph, Value], Value]
ACTIVATIONS: dict[str, Activation] = {
    "gelu": lambda g, x: g("Gelu", x),
    "gelu_pytorch_tanh": lambda g, x: g("Gelu", x, approximate="tanh"),
    "gelu_new": lambda g, x: g("Gelu", x, approximate="tanh"),
    "quick_gelu": lambda g, x: g("Mul", x, g("Sigmoid", g("Mul", x, 1.702))),
    "relu": lambda g, x: g("Relu", x),
    "silu": lambda g, x: g("Mul", x, g("Sigmoid", x)),
}


class TokenValues(NamedTuple):
    values: Value  # (1, length, width)
    length: int
    sizes: Value | None = None  # (length,): how many patches each stands for, once some have merged


class NetworkGraph:
    """`graph` takes normalised `pixel_values`. Each `give_` method adds an output, named as in `EngineOutputs`."""

    def __init__(self, model: Network, activation: Activation | None = None) -> None:
        self.graph = Graph()
        self._model, self._config = model, model.config
        self._activation = activation or ACTIVATIONS[model.config.hidden_act]
        self._width, self._heads = model.config.hidden_size, model.config.num_attention_heads
        self._prefix = model.config.num_prefix_tokens
        encoder, schedule = model.vit.encoder, model.config.token_merging
        self._grid = patch_grid(model.image_processor.output_size, model.config.patch_size)
        self._angles = encoder.angles(self._grid, torch.device("cpu"))
        merges = [schedule] * len(encoder.blocks) if isinstance(schedule, int) else schedule
        self._states = [self._embed()]  # what enters each block, and what leaves the last
        for block, merged in zip(encoder.blocks, merges, strict=True):
            assert isinstance(block, Block)
            self._states.append(self._block(block, self._states[-1], merged))
        self._pooled = self._pool(self._states[-1])

    def give_pooled(self) -> None:
        self.graph.output("pooled", self._pooled, (1, self._config.pooled_width))

    def give_tokens(self, before_block: int) -> None:
        tokens = self._states[before_block]
        self.graph.output("tokens", tokens.values, (1, tokens.length, self._width))

    def give_summaries(self, first_block: int = 0) -> None:
        shape = 1, len(self._states) - 1 - first_block, self._config.summary_count, self._width
        self.graph.output("summaries", self._summaries(first_block), shape)

    def give_patches(self) -> None:
        shape = 1, len(self._config.blocks_for_patches), math.prod(self._grid), self._width
        self.graph.output("patches", self._each_patch(), shape)

    def give_logits(self) -> None:
        g, model = self.graph, self._model
        if model.summary_scaler is not None:
            logits = self._summary_head(model.summary_scaler, model.classifier)
        elif model.usual_patches is not None:
            logits = self._patch_head(model.usual_patches, model.classifier)
        else:
            size = self._config.pooled_size
            parts = [self._slice(self._pooled, i * size, (i + 1) * size, axis=2) for i in range(len(model.heads))]
            logits = g("Mean", *map(self._head, model.heads, parts))
        if quantity := self._config.quantity:
            logits = self._values(quantity, logits)
        g.output("logits", logits, (1, self._config.num_labels))

    # Layers

    def _linear(self, layer: Any, x: Value) -> Value:
        if not isinstance(layer, nn.Linear):
            return layer.write(self.graph, x)  # It is quantised.
        return self._affine(x, layer.weight, layer.bias)

    def _affine(self, x: Value, weight: torch.Tensor, bias: torch.Tensor | None) -> Value:
        product = self.graph("MatMul", x, self._weight(weight))
        return product if bias is None else self.graph("Add", product, bias)

    def _weight(self, weight: torch.Tensor) -> Value:
        """(inputs, outputs)"""
        return self.graph("Transpose", weight)

    def _norm(self, norm: Any, x: Value) -> Value:
        return self.graph("LayerNormalization", x, norm.weight, norm.bias, epsilon=norm.eps)

    def _add(self, residual: Residual, x: Value, branch: Value) -> Value:
        return self.graph("Add", x, branch if residual.scale is None else self.graph("Mul", branch, residual.scale))

    def _slice(self, x: Value, start: int, end: int, axis: int = 1) -> Value:
        return self.graph("Slice", x, [start], [end], [axis])

    # The trunk

    def _pixels(self, channels: int, height: int, width: int) -> Value:
        return self.graph.input("pixel_values", (1, channels, height, width))

    def _embed(self) -> TokenValues:
        g, encoder = self.graph, self._model.vit.encoder
        embeddings, (rows, columns) = encoder.embeddings, self._grid
        channels, (height, width) = embeddings.channels, embeddings.patch_size
        pixels = self._pixels(channels, rows * height, columns * width)
        patches = g("Transpose", g("Reshape", pixels, [channels, rows, height, columns, width]), perm=[1, 3, 0, 2, 4])
        patches = g("Reshape", patches, [1, rows * columns, -1])
        x = self._affine(patches, embeddings.projection.weight.flatten(1), embeddings.projection.bias)
        if self._prefix:
            x = g("Concat", embeddings.tokens, x, axis=1)
        x = g("Add", x, resize_positions(embeddings.positions, embeddings.grid, self._grid, embeddings.antialias))
        if encoder.first_norm is not None:
            x = self._norm(encoder.first_norm, x)
        return TokenValues(x, self._prefix + rows * columns)

    def _block(self, block: Block, tokens: TokenValues, merged: int) -> TokenValues:
        branch, keys = self._attention(block, tokens)
        tokens = tokens._replace(values=self._add(block.add1, tokens.values, branch))
        tokens = self._merge(tokens, keys, merged)
        hidden = self._linear(block.fc1, self._norm(block.norm2, tokens.values))
        if self._config.gated_mlp:
            gate, value = self.graph.several(2, "Split", hidden, axis=2, num_outputs=2)
            hidden = self.graph("Mul", self._activation(self.graph, gate), value)
        else:
            hidden = self._activation(self.graph, hidden)
        return tokens._replace(values=self._add(block.add2, tokens.values, self._linear(block.fc2, hidden)))

    def _attention(self, block: Block, tokens: TokenValues) -> tuple[Value, Value]:
        """Its output, and the keys as (1, tokens, heads, head width)."""
        g = self.graph
        qkv = self._linear(block.attention.qkv, self._norm(block.norm1, tokens.values))
        parts = g.several(3, "Split", qkv, axis=2, num_outputs=3)
        q, k, v = (g("Reshape", part, [1, tokens.length, self._heads, -1]) for part in parts)
        if self._angles is not None:
            q, k = self._rotate(q, self._angles), self._rotate(k, self._angles)
        scores = g("MatMul", g("Transpose", q, perm=[0, 2, 1, 3]), g("Transpose", k, perm=[0, 2, 3, 1]))
        weights = self._softmax(g("Mul", scores, (self._width // self._heads) ** -0.5), tokens)
        attended = g("Transpose", g("MatMul", weights, g("Transpose", v, perm=[0, 2, 1, 3])), perm=[0, 2, 1, 3])
        return self._linear(block.attention.proj, g("Reshape", attended, [1, tokens.length, -1])), k

    def _softmax(self, scores: Value, tokens: TokenValues) -> Value:
        g = self.graph
        return g("Softmax", scores if tokens.sizes is None else g("Add", scores, g("Log", tokens.sizes)), axis=-1)

    def _rotate(self, x: Value, angles: torch.Tensor) -> Value:
        g, cos, sin = self.graph, angles.cos()[:, None], angles.sin()[:, None]
        swapped = g("Concat", *reversed(g.several(2, "Split", x, axis=3, num_outputs=2)), axis=3)
        return g("Add", g("Mul", x, torch.cat([cos, cos], 2)), g("Mul", swapped, torch.cat([-sin, sin], 2)))

    def _merge(self, tokens: TokenValues, keys: Value, count: int) -> TokenValues:
        """As `network.merge_tokens`."""
        g, prefix, length = self.graph, self._prefix, tokens.length
        givers, takers = list(range(prefix, length, 2)), list(range(prefix + 1, length, 2))
        count = min(count, len(takers))
        if count == 0:
            return tokens
        directions = g("ReduceMean", keys, [0, 2], keepdims=0)
        directions = g("Div", directions, g("Max", g("ReduceL2", directions, [1]), 1e-12))
        likeness = g("MatMul", g("Gather", directions, givers), g("Transpose", g("Gather", directions, takers)))
        _, order = g.several(2, "TopK", g("ReduceMax", likeness, [1], keepdims=0), [len(givers)])
        chosen = self._slice(order, 0, count, axis=0)
        leaving, match = g("Gather", givers, chosen), g("Gather", g("ArgMax", likeness, axis=1, keepdims=0), chosen)
        untouched: list[Any] = [list(range(prefix))] if prefix else []
        if count < len(givers):
            staying = self._slice(order, count, len(givers), axis=0)
            untouched.append(g("Gather", givers, g.several(2, "TopK", staying, [len(givers) - count], largest=0)[0]))

        sizes = tokens.sizes or torch.ones(length)
        is_match = g("Equal", match, [[taker] for taker in range(len(takers))])
        given = g("Where", is_match, g("Gather", sizes, leaving), 0.0)  # (takers, count)
        own = g("Reshape", g("Gather", sizes, takers), [-1, 1])
        total = g("Add", own, g("ReduceSum", given, [1]))
        kept = g("Mul", g("Gather", tokens.values, takers, axis=1), g("Div", own, total))
        values = g("Add", kept, g("MatMul", g("Div", given, total), g("Gather", tokens.values, leaving, axis=1)))
        values = g("Concat", *(g("Gather", tokens.values, each, axis=1) for each in untouched), values, axis=1)
        new_sizes = g("Concat", *(g("Gather", sizes, each) for each in untouched), g("Reshape", total, [-1]), axis=0)
        return TokenValues(values, length - count, new_sizes)

    # Pooling

    def _patches(self, tokens: TokenValues) -> TokenValues:
        if not self._prefix:
            return tokens
        sizes = tokens.sizes and self._slice(tokens.sizes, self._prefix, tokens.length, axis=0)
        return TokenValues(self._slice(tokens.values, self._prefix, tokens.length), tokens.length - self._prefix, sizes)

    def _mean(self, patches: TokenValues) -> Value:
        g = self.graph
        if patches.sizes is None:
            return g("ReduceMean", patches.values, [1])
        shares = g("Div", g("Reshape", patches.sizes, [1, 1, -1]), float(math.prod(self._grid)))
        return g("MatMul", shares, patches.values)

    def _pool(self, tokens: TokenValues) -> Value:
        """(1, 1, `pooled_width`), as `Trunk.pool` gives it, flattened."""
        g, config, trunk = self.graph, self._config, self._model.vit
        if not config.norm_after_pooling:
            tokens = tokens._replace(values=self._norm(trunk.norm, tokens.values))
        heads = range(config.num_head_tokens)
        if config.pooling == "cls":
            parts = [self._slice(tokens.values, head, head + 1) for head in heads]
        elif config.pooling == "cls_mean":
            mean = self._mean(self._patches(tokens))
            parts = [part for head in heads for part in (self._slice(tokens.values, head, head + 1), mean)]
        else:
            patches = self._patches(tokens)
            first = self._mean(patches) if config.pooling == "mean" else self._attention_pool(trunk.pooler, patches)
            parts = [first, *(self._slice(tokens.values, head, head + 1) for head in heads[1:])]
        if config.norm_after_pooling:
            parts = [self._norm(trunk.norm, part) for part in parts]
        return g("Concat", *parts, axis=2)

    def _attention_pool(self, pool: AttentionPool, patches: TokenValues) -> Value:
        """There is one query, so the keys' weights can turn it, and the values' weights the patches' weighted mean."""
        g, width = self.graph, self._width
        for_keys, for_values = pool.kv.weight.view(2, self._heads, -1, width)
        queries = (pool.query.view(self._heads, 1, -1) @ for_keys)[:, 0] * (width // self._heads) ** -0.5
        weights = self._softmax(g("Transpose", self._affine(patches.values, queries, None), perm=[0, 2, 1]), patches)
        means = g("Reshape", g("MatMul", weights, patches.values), [self._heads, 1, width])
        attended = g("Add", g("Reshape", g("MatMul", means, for_values.mT), [1, 1, width]), pool.kv.bias[width:])
        x = self._linear(pool.proj, attended)
        hidden = self._activation(g, self._linear(pool.fc1, self._norm(pool.norm, x)))
        return g("Add", x, self._linear(pool.fc2, hidden))

    # Heads

    def _summaries(self, first_block: int) -> Value:
        """(1, blocks x `summary_count`, width), as `network.summarise` gives them."""
        g, parts = self.graph, []
        for tokens in self._states[1 + first_block :]:
            values = g("LayerNormalization", tokens.values, torch.ones(self._width))
            patches = self._patches(tokens._replace(values=values))
            mean = self._mean(patches)
            deviations = g("Sub", patches.values, mean)
            variance = self._mean(patches._replace(values=g("Mul", deviations, deviations)))
            if self._config.use_cls_token:
                parts.append(self._slice(values, 0, 1))
            parts += [mean, g("ReduceMax", patches.values, [1]), g("Sqrt", g("Add", variance, 1e-4))]
        return g("Concat", *parts, axis=1)

    def _summary_head(self, scaler: Scaler, head: Any) -> Value:
        g, first = self.graph, first_block_read(self._model)
        features = g("Concat", self._pooled, g("Reshape", self._summaries(first), [1, 1, -1]), axis=2)
        is_read = torch.ones(len(scaler.gain), dtype=torch.bool)
        is_read[self._config.pooled_width :].view(self._config.num_hidden_layers, -1)[:first] = False
        scaled = g("Mul", g("Sub", features, scaler.centre[is_read]), scaler.gain[is_read])
        logits = self._affine(scaled, head.weight[:, : len(is_read)][:, is_read], head.bias)
        if (scorer := self._model.patch_scorer) is None:
            return logits
        return g("Add", logits, g("MatMul", self._patch_scores(scorer), head.weight[:, len(is_read) :].T))

    def _patch_scores(self, scorer: PatchScorer) -> Value:
        """(1, blocks x scorers). As in a patch head, the weights are never rounded."""
        g = self.graph
        scores = g("Transpose", g("MatMul", self._each_patch(), scorer.weight), perm=[0, 2, 1])
        best = g.several(2, "TopK", scores, [top_count(math.prod(self._grid))])[0]
        return g("Reshape", g("Add", g("ReduceMean", best, [2], keepdims=0), scorer.bias), [1, -1])

    def _each_patch(self) -> Value:
        """(blocks, patches, width), as `network.each_patch` gives them."""
        g, ones = self.graph, torch.ones(self._width)
        read = (self._unmerged(self._patches(self._states[block])) for block in self._config.blocks_for_patches)
        return g("Concat", *(g("LayerNormalization", patches, ones) for patches in read), axis=0)

    def _unmerged(self, patches: TokenValues) -> Value:
        if patches.sizes is None:
            return patches.values
        g, places = self.graph, torch.arange(math.prod(self._grid))[:, None] + 0.5
        is_before = g("Less", g("CumSum", patches.sizes, 0), places)
        return g("Gather", patches.values, g("ReduceSum", g("Where", is_before, 1, 0), [1], keepdims=0), axis=1)

    def _patch_head(self, usual: UsualPatches, head: Any) -> Value:
        """Its weights are never rounded: they are few, and the patches that they multiply are not centred."""
        g, patches, count = self.graph, self._each_patch(), math.prod(self._grid)
        points = g("MatMul", patches, usual.metric)
        gaps = g("Add", g("MatMul", points, -2 * usual.centroids.mT), usual.centroids.square().sum(-1)[:, None])
        squares = g("Add", g("ReduceMin", gaps, [2]), g("ReduceSumSquare", points, [2]))
        parts = g("Div", squares, float(self._width)), patches
        features = g("Concat", *(g("Reshape", g("Transpose", x, perm=[1, 0, 2]), [count, -1]) for x in parts), axis=1)
        by_patch = g("Add", g("MatMul", head.weight, g("Transpose", features)), head.bias[:, None])
        return g("ReduceMean", g.several(2, "TopK", by_patch, [min(TOP_PATCHES, count)])[0], [1])

    def _values(self, quantity: Quantity, outputs: Value) -> Value:
        """As `Quantity.values`."""
        g = self.graph
        values = snapped = outputs if quantity.root == 1 else g("Pow", g("Relu", outputs), float(quantity.root))
        if quantity.snaps:
            for _ in range(SNAPS):
                snapped = g("Sub", snapped, g("Div", g("Sin", g("Mul", snapped, math.tau)), math.tau))
            values = g("Add", values, g("Mul", g("Sub", snapped, values), SNAPPED_SHARE))
        return g("Clip", values, *map(float, quantity.bounds))

    def _head(self, head: Any, pooled: Value) -> Value:
        if isinstance(head, nn.Linear):
            return self._linear(head, pooled)
        return self._linear(head.out, self.graph("Tanh", self._linear(head.hidden, pooled)))


def first_block_read(model: Network) -> int:
    """The first whose summary matters to the summary head; the last, if none does."""
    head: Any = model.classifier
    scaler, config = model.summary_scaler, model.config
    assert scaler is not None
    matters = (scaler.gain != 0) & head.weight.any(0)[: len(scaler.gain)]
    by_block = matters[config.pooled_width :].view(config.num_hidden_layers, -1).any(1).tolist()
    return by_block.index(True) if any(by_block) else config.num_hidden_layers - 1
