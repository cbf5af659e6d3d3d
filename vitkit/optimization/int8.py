"""int8 linear layers, in ONNX's standard operators, and their calibration."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..formats.graph import Graph, Value
from ..inference.engines.layers import block_layers, replace_layers
from ..modeling import ViTForImageClassification

CALIBRATION_IMAGES = 24
_WEIGHT_LEVELS, _INPUT_LEVELS = 127, 255
_LEAST_REACH = 1e-6
_SMOOTHING = 0.3, 0.5, 0.7
_MOST_ERROR = 0.1  # relative error of a layer's output, past which it stays in float
_WORTH_SCALING = 1.5  # Scaling each token takes time, so it has to divide the error by this.


class Channels(NamedTuple):
    """Of a layer's input, over some images."""

    low: Tensor
    high: Tensor
    mean: Tensor

    @classmethod
    def of(cls, inputs: Tensor) -> "Channels":
        return cls(inputs.amin((0, 1)), inputs.amax((0, 1)), inputs.mean((0, 1)))


class Int8Linear(nn.Module):
    """Weights in int8 per output, and inputs in uint8 of a fixed range. `forward` simulates what `write` writes.

    A few input channels of a ViT are far larger than the rest, and would use up the 8 bits. Dividing each channel by
    a power of its range, and multiplying its weights by the same, shares the trouble (SmoothQuant, Xiao et al., 2023).
    In some layers a few tokens are far larger too, so a layer that `scales_tokens` brings each to the same range.
    """

    def __init__(self, layer: nn.Linear, seen: Channels, smoothing: float, scales_tokens: bool = False) -> None:
        super().__init__()
        reach = torch.maximum(-seen.low, seen.high)
        reach = reach.clamp(min=max(reach.median().item() / 4, 1e-5))  # A channel that was quiet so far may yet fire.
        divisor = reach**smoothing / layer.weight.abs().amax(0).clamp(min=1e-5) ** (1 - smoothing)
        weight = (layer.weight * divisor).T
        step = _reach_of_weights(weight).clamp(min=1e-12) / _WEIGHT_LEVELS
        rounded = (weight / step).round()
        drift = (seen.mean / divisor) @ (rounded * step - weight)  # what rounding adds to the mean output
        self.gain, self.step = nn.Buffer(1 / divisor), nn.Buffer(step)
        self.weight = nn.Buffer(rounded.to(torch.int8).contiguous())
        self.bias = nn.Buffer(-drift if layer.bias is None else layer.bias - drift)
        self.scales_tokens = scales_tokens
        low, high = min((seen.low / divisor).min().item(), 0), max((seen.high / divisor).max().item(), _LEAST_REACH)
        self.input_step = 1 / _WEIGHT_LEVELS if scales_tokens else (high - low) / _INPUT_LEVELS
        self.input_zero = _WEIGHT_LEVELS + 1 if scales_tokens else round(-low / self.input_step)

    def forward(self, x: Tensor) -> Tensor:
        x = x * self.gain
        reach = x.abs().amax(2, keepdim=True) + _LEAST_REACH if self.scales_tokens else 1
        levels = (x / reach / self.input_step).round().clamp(-self.input_zero, _INPUT_LEVELS - self.input_zero)
        return (levels * self.input_step) @ (self.weight * self.step) * reach + self.bias

    def write(self, g: Graph, x: Value) -> Value:
        def product(x: Value) -> Value:
            scale = self.input_step, np.array(self.input_zero, np.uint8)
            weight = g("DequantizeLinear", self.weight, self.step, np.zeros(len(self.step), np.int8), axis=1)
            return g("MatMul", g("DequantizeLinear", g("QuantizeLinear", x, *scale), *scale), weight)

        x = g("Mul", x, self.gain)
        if not self.scales_tokens:
            # With a flat bias, ONNX Runtime would join the two into a Gemm, which it runs in floats.
            return g("Add", product(x), self.bias[None, None])
        reach = g("Add", g("ReduceMax", g("Abs", x), [2]), _LEAST_REACH)
        return g("Add", g("Mul", product(g("Div", x, reach)), reach), self.bias)


def _reach_of_weights(weight: Tensor) -> Tensor:
    """For each output of an (inputs, outputs) matrix: the greatest weight, or sum of an even row's and the next's.

    Without VNNI, x86 adds the products of two such neighbours in 16 bits, which is safe while their sum fits in 8.
    """
    pairs = F.pad(weight, (0, 0, 0, len(weight) % 2)).unflatten(0, (-1, 2)).sum(1)
    return torch.maximum(weight.abs().amax(0), pairs.abs().amax(0))


@torch.no_grad()
def to_int8(model: ViTForImageClassification, pixel_values: Tensor) -> ViTForImageClassification:
    """Calibrate on a few images. Each layer gets the smoothing that suits it, or stays in float if none will do."""
    chosen: dict[str, nn.Module] = {}

    def calibrate(name: str) -> Callable[..., None]:
        def hook(layer: nn.Linear, args: tuple[Tensor], exact: Tensor) -> None:
            # Ranges come from the later images and are judged on the first, as they will be on new ones.
            few = max(1, len(exact) // 8)
            spread = (exact[:few] - exact[:few].mean((0, 1))).norm(dim=-1).median().clamp(min=1e-12)

            seen = Channels.of(args[0][few:])

            def error(smoothing: float, scales_tokens: bool = False) -> float:
                trial = Int8Linear(layer, seen, smoothing, scales_tokens)(args[0][:few])
                return float((trial - exact[:few]).norm(dim=-1).median() / spread)

            least, smoothing = min((error(smoothing), smoothing) for smoothing in _SMOOTHING)
            scaled = error(smoothing, True) if layer.out_features < layer.in_features else least
            scales_tokens = scaled * _WORTH_SCALING < least or scaled <= _MOST_ERROR < least
            if min(least, scaled) <= _MOST_ERROR:
                chosen[name] = Int8Linear(layer, Channels.of(args[0]), smoothing, scales_tokens)

        return hook

    hooks = [layer.register_forward_hook(calibrate(name)) for name, layer in block_layers(model).items()]
    try:
        model.vit.encode(pixel_values)
    finally:
        for hook in hooks:
            hook.remove()
    return replace_layers(model, lambda name, layer: chosen.get(name, layer))
