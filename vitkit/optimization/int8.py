"""int8 linear layers for ONNX Runtime, and their calibration."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..formats.graph import Graph, Value
from ..inference.engines.layers import block_layers, replace_layers
from ..modeling import ViTForImageClassification

CALIBRATION_IMAGES = 24
_WEIGHT_LEVELS = 127
_LEAST_SPAN = 1e-6
_SMOOTHING = 0.3, 0.5, 0.7
_MOST_ERROR = 0.1  # relative error of a layer's output, past which it stays in float


class Int8Linear(nn.Module):
    """Weights in int8 per output, and inputs in uint8 per image. `forward` simulates what `write` puts in a graph.

    A few input channels of a ViT are far larger than the rest, and would use up the 8 bits. Dividing each channel by
    a power of its range, and multiplying its weights by the same, shares the trouble (SmoothQuant, Xiao et al., 2023).
    After the activation a few tokens are far larger too, so a layer that narrows scales each token by itself.
    """

    def __init__(self, layer: nn.Linear, inputs: Tensor, smoothing: float) -> None:
        super().__init__()
        reach = inputs.abs().amax((0, 1))
        reach = reach.clamp(min=max(reach.median().item() / 4, 1e-5))  # A channel that was quiet so far may yet fire.
        divisor = reach**smoothing / layer.weight.abs().amax(0).clamp(min=1e-5) ** (1 - smoothing)
        weight = (layer.weight * divisor).T
        step = _reach_of_weights(weight).clamp(min=1e-12) / _WEIGHT_LEVELS
        rounded = (weight / step).round()
        drift = (inputs.mean((0, 1)) / divisor) @ (rounded * step - weight)  # what rounding adds to the mean output
        self.gain, self.step = nn.Buffer(1 / divisor), nn.Buffer(step)
        self.weight = nn.Buffer(rounded.to(torch.int8).contiguous())
        self.bias = nn.Buffer(-drift if layer.bias is None else layer.bias - drift)
        self.scales_tokens = layer.out_features < layer.in_features

    def forward(self, x: Tensor) -> Tensor:
        x = x * self.gain
        span = (x.amax(2, keepdim=True) - x.amin(2, keepdim=True) + _LEAST_SPAN) if self.scales_tokens else 1
        x = x / span
        low, high = x.amin((1, 2), keepdim=True).clamp(max=0), x.amax((1, 2), keepdim=True).clamp(min=0)
        step = (high - low).clamp(min=1e-12) / 255
        return ((x / step).round() * step) @ (self.weight * self.step) * span + self.bias

    def write(self, g: Graph, x: Value) -> Value:
        def product(x: Value, bias: Tensor | None) -> Value:
            return g("DynamicQuantizeMatMul", x, self.weight, self.step, None, bias, domain="com.microsoft")

        x = g("Mul", x, self.gain)
        if not self.scales_tokens:
            return product(x, self.bias)
        span = g("Add", g("Sub", g("ReduceMax", x, [2]), g("ReduceMin", x, [2])), _LEAST_SPAN)
        return g("Add", g("Mul", product(g("Mul", x, g("Reciprocal", span)), None), span), self.bias)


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

            def error(smoothing: float) -> float:
                trial = Int8Linear(layer, args[0][few:], smoothing)(args[0][:few])
                return float((trial - exact[:few]).norm(dim=-1).median() / spread)

            least, smoothing = min((error(smoothing), smoothing) for smoothing in _SMOOTHING)
            if least <= _MOST_ERROR:
                chosen[name] = Int8Linear(layer, args[0], smoothing)

        return hook

    hooks = [layer.register_forward_hook(calibrate(name)) for name, layer in block_layers(model).items()]
    try:
        model.vit.encode(pixel_values)
    finally:
        for hook in hooks:
            hook.remove()
    return replace_layers(model, lambda name, layer: chosen.get(name, layer))
