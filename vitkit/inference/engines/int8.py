"""int8 linear layers, in ONNX's standard operators, and their calibration."""

from dataclasses import dataclass, replace

import numpy as np

from ...formats.arrays import NetworkArrays
from ...formats.graph import Graph, Value
from ...formats.network_graph import NetworkGraph, Wanted
from .interpreter import run_graph

_LEVELS, _ZERO = 127, np.array(128, np.uint8)
_LEAST_REACH = 1e-6
_SMOOTHING = 0.55  # the share of a channel's size that its weights take over
_MOST_ERROR = 0.1  # relative error of a layer's output, past which it stays in float
_TRIED_TOKENS = 48


@dataclass
class Inputs:
    """What a layer has been given."""

    tokens: int = 0
    sums: np.ndarray | float = 0.0
    fourth_powers: np.ndarray | float = 0.0  # of tokens that reach 1, summed

    def add(self, x: np.ndarray) -> None:
        squares = np.square(x / _reach(x))
        self.tokens += len(x)
        self.sums += x.sum(0)
        self.fourth_powers += np.square(squares).sum(0)

    @property
    def sizes(self) -> np.ndarray:
        """Of each channel: more than its usual value, and less than its rarest."""
        sizes = (np.asarray(self.fourth_powers) / self.tokens) ** 0.25
        return sizes.clip(max(float(np.median(sizes)) / 4, 1e-5))  # A channel that was quiet so far may yet fire.


@dataclass(frozen=True)
class Int8Linear:
    """Weights in int8 for each output, and inputs in 8 bits for each token. A call simulates what `write` writes.

    A few input channels of a ViT are far larger than the rest, and would use up the 8 bits. Dividing each channel by
    a power of its size, and multiplying its weights by the same, shares the trouble (SmoothQuant, Xiao et al., 2023).
    """

    gain: np.ndarray  # for each input
    weight: np.ndarray  # (inputs, outputs)
    step: np.ndarray  # for each output
    bias: np.ndarray

    @classmethod
    def of(cls, weight: np.ndarray, bias: np.ndarray | None, seen: Inputs) -> "Int8Linear":
        """`weight` is (outputs, inputs)."""
        divisor = seen.sizes**_SMOOTHING / np.linalg.norm(weight, axis=0).clip(1e-5) ** (1 - _SMOOTHING)
        smoothed = weight * divisor
        step = _reach_of_weights(smoothed).clip(1e-12) / _LEVELS
        rounded = np.rint(smoothed / step[:, None])
        mean = seen.sums / seen.tokens / divisor
        drift = step * (rounded @ mean) - smoothed @ mean  # what rounding adds to the mean output
        return cls(1 / divisor, rounded.astype(np.int8).T.copy(), step, -drift if bias is None else bias - drift)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        x = x * self.gain
        input_step = _reach(x) / _LEVELS
        return np.rint(x / input_step) @ self.weight.astype(np.float32) * self.step * input_step + self.bias

    def write(self, g: Graph, x: Value) -> Value:
        """The product is of a matrix, since with a third axis OpenVINO may transpose every input there and back.

        The scalings lie outside the reshapes, where it joins them to their neighbours.
        """
        x = g("Reshape", g("Mul", x, self.gain), [-1, len(self.gain)])
        reach = g("Max", g("ReduceMax", g("Abs", x), [1]), _LEAST_REACH)
        levels = g("QuantizeLinear", g("Div", x, reach), 1 / _LEVELS, _ZERO)
        weight = g("DequantizeLinear", self.weight, self.step, np.zeros(len(self.step), np.int8), axis=1)
        product = g("MatMul", g("DequantizeLinear", levels, 1 / _LEVELS, _ZERO), weight)
        product, reach = g("Reshape", product, [1, -1, len(self.bias)]), g("Reshape", reach, [1, -1, 1])
        return g("Add", g("Mul", product, reach), self.bias)


def _reach(x: np.ndarray) -> np.ndarray:
    return abs(x).max(-1, keepdims=True).clip(_LEAST_REACH)


def _reach_of_weights(weight: np.ndarray) -> np.ndarray:
    """For each output: the greatest weight, or sum of an even input's and the next's.

    Without VNNI, x86 adds the products of two such neighbours in 16 bits, which is safe while their sum fits in 8.
    """
    return np.maximum(abs(weight).max(1), abs(weight[:, :-1:2] + weight[:, 1::2]).max(1, initial=0))


def to_int8(network: NetworkArrays, pixels: np.ndarray) -> NetworkArrays:
    """The blocks' layers, calibrated on the 0-255 pixels of a few images. One that would lose much stays in float."""
    written, (offset, gain) = NetworkGraph(network, Wanted(features_only=True)), network.image_processor.normalisation()
    layers = {name: network.tensors[f"{name}.weight"] for name in written.layer_inputs if ".blocks." in name}
    for name, weight in layers.items():
        written.graph.output(name, written.layer_inputs[name], (-1, weight.shape[1]))
    seen = {name: Inputs() for name in layers}
    for image in pixels:
        given = run_graph(written.graph, image[None] * gain + offset)
        for name, inputs in seen.items():
            inputs.add(given[name])

    quantised = {}
    for name, weight in layers.items():
        bias, tokens = network.tensors.get(f"{name}.bias"), given[name][:: len(given[name]) // _TRIED_TOKENS + 1]
        layer = Int8Linear.of(weight, bias, seen[name])
        if _error(layer(tokens), tokens @ weight.T + (0 if bias is None else bias)) <= _MOST_ERROR:
            quantised[name] = layer.write
    return replace(network, quantised=quantised)


def _error(outputs: np.ndarray, exact: np.ndarray) -> float:
    """Of a usual token, beside how far tokens lie apart."""
    errors, spreads = np.linalg.norm([outputs - exact, exact - exact.mean(0)], axis=-1)
    return float(np.median(errors) / np.median(spreads).clip(1e-12))
