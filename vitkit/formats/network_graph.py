"""The network for one image, as a graph for an engine. It gives the answers of network.py with less work.

Every shape is known, summaries that no head reads are left out, and attention pooling projects no patch.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..architecture import TOP_PATCHES, top_count
from ..quantity import SNAPPED_SHARE, SNAPS, Quantity
from .arrays import NetworkArrays, grid_of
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


class Wanted(NamedTuple):
    """What an engine gives. By default that is `logits` and `pooled`."""

    features_only: bool = False  # No head runs, and it gives `pooled`, `summaries` and `patches`,
    tokens_before: int | None = None  # and the `tokens` that enter this block.


ANSWERS = Wanted()


class TokenValues(NamedTuple):
    values: Value  # (1, length, width)
    length: int
    sizes: Value | None = None  # (length,): how many patches each stands for, once some have merged


class NetworkGraph:
    """`graph` takes normalised `pixel_values`. Its outputs are named as in `EngineOutputs`."""

    def __init__(self, network: NetworkArrays, wanted: Wanted = ANSWERS, activation: Activation | None = None) -> None:
        self.graph, self.layer_inputs = Graph(), dict[str, Value]()
        self._network, self._tensors, self._config = network, network.tensors, network.config
        config, schedule = network.config, network.config.token_merging
        self._activation = activation or ACTIVATIONS[config.hidden_act]
        self._width, self._heads = config.hidden_size, config.num_attention_heads
        self._prefix, self._grid = config.num_prefix_tokens, tuple(map(int, grid_of(config, network.image_processor)))
        self._patch_count = math.prod(self._grid)
        merges = [schedule] * config.num_hidden_layers if isinstance(schedule, int) else schedule
        self._states = [self._embed()]  # what enters each block, and what leaves the last
        for index, merged in enumerate(merges):
            self._states.append(self._block(f"vit.encoder.blocks.{index}", self._states[-1], merged))
        self._pooled = self._pool(self._states[-1])
        self._give(wanted)

    def _give(self, wanted: Wanted) -> None:
        config, output = self._config, self.graph.output
        if wanted.features_only:
            output("summaries", self._summaries(0), (1, *config.summary_shape))
            output("patches", self._each_patch(), (1, len(config.blocks_for_patches), self._patch_count, self._width))
        else:
            output("logits", self._logits(), (1, config.num_labels))
        output("pooled", self._pooled, (1, config.pooled_width))
        if wanted.tokens_before is not None:
            tokens = self._states[wanted.tokens_before]
            output("tokens", tokens.values, (1, tokens.length, self._width))

    def _logits(self) -> Value:
        g = self.graph
        if self._config.summary_head:
            logits = self._summary_head()
        elif self._config.patch_blocks:
            logits = self._patch_head()
        else:
            size, heads = self._config.pooled_size, self._config.head_names
            parts = [self._slice(self._pooled, i * size, (i + 1) * size, axis=2) for i in range(len(heads))]
            logits = g("Mean", *map(self._head, heads, parts))
        return self._values(self._config.quantity, logits) if self._config.quantity else logits

    # Layers

    def _parameters(self, layer: str) -> tuple[np.ndarray, Any]:
        """Its weight, and its bias or None."""
        return self._tensors[f"{layer}.weight"], self._tensors.get(f"{layer}.bias")

    def _linear(self, layer: str, x: Value) -> Value:
        self.layer_inputs[layer] = x
        if write := self._network.quantised.get(layer):
            return write(self.graph, x)
        return self._affine(x, *self._parameters(layer))

    def _affine(self, x: Value, weight: np.ndarray, bias: np.ndarray | None) -> Value:
        product = self.graph("MatMul", x, self._weight(weight))
        return product if bias is None else self.graph("Add", product, bias)

    def _weight(self, weight: np.ndarray) -> Value:
        """(inputs, outputs)"""
        return self.graph("Transpose", weight)

    def _norm(self, norm: str, x: Value) -> Value:
        return self.graph("LayerNormalization", x, *self._parameters(norm), epsilon=float(self._config.layer_norm_eps))

    def _bare_norm(self, x: Value) -> Value:
        return self.graph("LayerNormalization", x, np.ones(self._width, np.float32))

    def _add(self, residual: str, x: Value, branch: Value) -> Value:
        scale = self._tensors.get(f"{residual}.scale")
        return self.graph("Add", x, branch if scale is None else self.graph("Mul", branch, scale))

    def _slice(self, x: Value, start: int, end: int, axis: int = 1) -> Value:
        return self.graph("Slice", x, [start], [end], [axis])

    # The trunk

    def _pixels(self, channels: int, height: int, width: int) -> Value:
        return self.graph.input("pixel_values", (1, channels, height, width))

    def _embed(self) -> TokenValues:
        g, (rows, columns) = self.graph, self._grid
        weight, bias = self._parameters("vit.encoder.embeddings.projection")
        _, channels, height, width = weight.shape
        pixels = self._pixels(channels, rows * height, columns * width)
        patches = g("Transpose", g("Reshape", pixels, [channels, rows, height, columns, width]), perm=[1, 3, 0, 2, 4])
        patches = g("Reshape", patches, [1, rows * columns, -1])
        x = self._affine(patches, weight.reshape(len(weight), -1), bias)
        if self._prefix:
            x = g("Concat", self._tensors["vit.encoder.embeddings.tokens"], x, axis=1)
        x = g("Add", x, self._tensors["vit.encoder.embeddings.positions"])
        if self._config.norm_before_blocks:
            x = self._norm("vit.encoder.first_norm", x)
        return TokenValues(x, self._prefix + rows * columns)

    def _block(self, block: str, tokens: TokenValues, merged: int) -> TokenValues:
        branch, keys = self._attention(block, tokens)
        tokens = tokens._replace(values=self._add(f"{block}.add1", tokens.values, branch))
        tokens = self._merge(tokens, keys, merged)
        hidden = self._linear(f"{block}.fc1", self._norm(f"{block}.norm2", tokens.values))
        if self._config.gated_mlp:
            gate, value = self.graph.several(2, "Split", hidden, axis=2, num_outputs=2)
            hidden = self.graph("Mul", self._activation(self.graph, gate), value)
        else:
            hidden = self._activation(self.graph, hidden)
        return tokens._replace(values=self._add(f"{block}.add2", tokens.values, self._linear(f"{block}.fc2", hidden)))

    def _attention(self, block: str, tokens: TokenValues) -> tuple[Value, Value]:
        """Its output, and the keys as (1, tokens, heads, head width)."""
        g = self.graph
        qkv = self._linear(f"{block}.attention.qkv", self._norm(f"{block}.norm1", tokens.values))
        parts = g.several(3, "Split", qkv, axis=2, num_outputs=3)
        q, k, v = (g("Reshape", part, [1, tokens.length, self._heads, -1]) for part in parts)
        if base := self._config.rotary_base:
            q, k = self._rotate(q, base), self._rotate(k, base)
        queries, keys, values = (g("Transpose", part, perm=[0, 2, 1, 3]) for part in (q, k, v))
        # The reshape keeps OpenVINO from joining the two transposes into one that it has no fast kernel for.
        keys = g("Transpose", g("Reshape", keys, [1, self._heads, tokens.length, -1]), perm=[0, 1, 3, 2])
        scores = g("MatMul", queries, keys)
        weights = self._softmax(g("Mul", scores, (self._width // self._heads) ** -0.5), tokens)
        attended = g("Transpose", g("MatMul", weights, values), perm=[0, 2, 1, 3])
        return self._linear(f"{block}.attention.proj", g("Reshape", attended, [1, tokens.length, -1])), k

    def _softmax(self, scores: Value, tokens: TokenValues) -> Value:
        g = self.graph
        return g("Softmax", scores if tokens.sizes is None else g("Add", scores, g("Log", tokens.sizes)), axis=-1)

    def _rotate(self, x: Value, base: float) -> Value:
        """As `vit.rotate`, by `vit.rotary_angles`."""
        places = (np.indices(self._grid).reshape(2, -1).T + 0.5) / self._grid * 2 - 1
        frequencies = math.tau * base ** -np.arange(0, 1, 4 * self._heads / self._width)
        angles = np.pad((places[:, :, None] * frequencies).reshape(len(places), -1), ((self._prefix, 0), (0, 0)))
        g, (cos, sin) = self.graph, np.array([np.cos(angles), np.sin(angles)], np.float32)[:, :, None]
        swapped = g("Concat", *reversed(g.several(2, "Split", x, axis=3, num_outputs=2)), axis=3)
        return g("Add", g("Mul", x, np.dstack([cos, cos])), g("Mul", swapped, np.dstack([-sin, sin])))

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

        sizes = tokens.sizes or np.ones(length, np.float32)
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
        shares = g("Div", g("Reshape", patches.sizes, [1, 1, -1]), float(self._patch_count))
        return g("MatMul", shares, patches.values)

    def _pool(self, tokens: TokenValues) -> Value:
        """(1, 1, `pooled_width`), as `Trunk.pool` gives it, flattened."""
        g, config = self.graph, self._config
        if not config.norm_after_pooling:
            tokens = tokens._replace(values=self._norm("vit.norm", tokens.values))
        heads = range(config.num_head_tokens)
        if config.pooling == "cls":
            parts = [self._slice(tokens.values, head, head + 1) for head in heads]
        elif config.pooling == "cls_mean":
            mean = self._mean(self._patches(tokens))
            parts = [part for head in heads for part in (self._slice(tokens.values, head, head + 1), mean)]
        else:
            patches = self._patches(tokens)
            first = self._mean(patches) if config.pooling == "mean" else self._attention_pool("vit.pooler", patches)
            parts = [first, *(self._slice(tokens.values, head, head + 1) for head in heads[1:])]
        if config.norm_after_pooling:
            parts = [self._norm("vit.norm", part) for part in parts]
        return g("Concat", *parts, axis=2)

    def _attention_pool(self, pool: str, patches: TokenValues) -> Value:
        """There is one query, so the keys' weights can turn it, and the values' weights the patches' weighted mean."""
        g, width = self.graph, self._width
        query, (weight, bias) = self._tensors[f"{pool}.query"], self._parameters(f"{pool}.kv")
        for_keys, for_values = weight.reshape(2, self._heads, -1, width)
        queries = (query.reshape(self._heads, 1, -1) @ for_keys)[:, 0] * (width // self._heads) ** -0.5
        weights = self._softmax(g("Transpose", self._affine(patches.values, queries, None), perm=[0, 2, 1]), patches)
        means = g("Reshape", g("MatMul", weights, patches.values), [self._heads, 1, width])
        attended = g("Add", g("Reshape", g("MatMul", means, for_values.mT), [1, 1, width]), bias[width:])
        x = self._linear(f"{pool}.proj", attended)
        hidden = self._activation(g, self._linear(f"{pool}.fc1", self._norm(f"{pool}.norm", x)))
        return g("Add", x, self._linear(f"{pool}.fc2", hidden))

    # Heads

    def _summaries(self, first_block: int) -> Value:
        """(1, blocks x `summary_count`, width), as `network.summarise` gives them."""
        g, parts = self.graph, []
        for tokens in self._states[1 + first_block :]:
            values = self._bare_norm(tokens.values)
            patches = self._patches(tokens._replace(values=values))
            mean = self._mean(patches)
            deviations = g("Sub", patches.values, mean)
            variance = self._mean(patches._replace(values=g("Mul", deviations, deviations)))
            if self._config.use_cls_token:
                parts.append(self._slice(values, 0, 1))
            parts += [mean, g("ReduceMax", patches.values, [1]), g("Sqrt", g("Add", variance, 1e-4))]
        return g("Concat", *parts, axis=1)

    def _summary_head(self) -> Value:
        g, first, (weight, bias) = self.graph, first_block_read(self._network), self._parameters("classifier")
        centre, gain = self._tensors["summary_scaler.centre"], self._tensors["summary_scaler.gain"]
        features = g("Concat", self._pooled, g("Reshape", self._summaries(first), [1, 1, -1]), axis=2)
        is_read = np.ones(len(gain), bool)
        is_read[self._config.pooled_width :].reshape(self._config.num_hidden_layers, -1)[:first] = False
        scaled = g("Mul", g("Sub", features, centre[is_read]), gain[is_read])
        logits = self._affine(scaled, weight[:, : len(is_read)][:, is_read], bias)
        if not self._config.has_patch_scorers:
            return logits
        return g("Add", logits, g("MatMul", self._patch_scores(), weight[:, len(is_read) :].T))

    def _patch_scores(self) -> Value:
        """(1, blocks x scorers). As in a patch head, the weights are never rounded."""
        g, (weight, bias) = self.graph, self._parameters("patch_scorer")
        scores = g("Transpose", g("MatMul", self._each_patch(), weight), perm=[0, 2, 1])
        best = g.several(2, "TopK", scores, [top_count(self._patch_count)])[0]
        return g("Reshape", g("Add", g("ReduceMean", best, [2], keepdims=0), bias), [1, -1])

    def _each_patch(self) -> Value:
        """(blocks, patches, width), as `network.each_patch` gives them."""
        read = (self._unmerged(self._patches(self._states[block])) for block in self._config.blocks_for_patches)
        return self.graph("Concat", *map(self._bare_norm, read), axis=0)

    def _unmerged(self, patches: TokenValues) -> Value:
        if patches.sizes is None:
            return patches.values
        g, places = self.graph, np.arange(self._patch_count, dtype=np.float32)[:, None] + 0.5
        is_before = g("Less", g("CumSum", patches.sizes, 0), places)
        return g("Gather", patches.values, g("ReduceSum", g("Where", is_before, 1, 0), [1], keepdims=0), axis=1)

    def _patch_head(self) -> Value:
        """Its weights are never rounded: they are few, and the patches that they multiply are not centred."""
        g, patches, count = self.graph, self._each_patch(), self._patch_count
        centroids, (weight, bias) = self._tensors["usual_patches.centroids"], self._parameters("classifier")
        points = g("MatMul", patches, self._tensors["usual_patches.metric"])
        gaps = g("Add", g("MatMul", points, -2 * centroids.mT), np.square(centroids).sum(-1)[:, None])
        squares = g("Add", g("ReduceMin", gaps, [2]), g("ReduceSumSquare", points, [2]))
        parts = g("Div", squares, float(self._width)), patches
        features = g("Concat", *(g("Reshape", g("Transpose", x, perm=[1, 0, 2]), [count, -1]) for x in parts), axis=1)
        by_patch = g("Add", g("MatMul", weight, g("Transpose", features)), bias[:, None])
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

    def _head(self, head: str, pooled: Value) -> Value:
        if self._config.head_hidden_size is None:
            return self._linear(head, pooled)
        return self._linear(f"{head}.out", self.graph("Tanh", self._linear(f"{head}.hidden", pooled)))


def first_block_read(network: NetworkArrays) -> int:
    """The first whose summary matters to the summary head; the last, if none does."""
    gain, config = network.tensors["summary_scaler.gain"], network.config
    matters = (gain != 0) & network.tensors["classifier.weight"][:, : len(gain)].any(0)
    read = np.flatnonzero(matters[config.pooled_width :].reshape(config.num_hidden_layers, -1).any(1))
    return int(read[0]) if len(read) else config.num_hidden_layers - 1
