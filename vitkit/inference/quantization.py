"""8-bit linear layers, swapped in from outside the model: int8 for ONNX Runtime on CPUs, fp8 for recent GPUs."""

import copy
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..modeling import ViTForImageClassification

# Without VNNI, x86 sums pairs of 8-bit products in 16 bits. Weights within this range cannot overflow that.
_WEIGHT_LEVELS = 63
_SMOOTHING = 0.3, 0.5, 0.7
_MOST_ERROR = 0.1  # relative error of a layer's output, past which it stays in float
_FP8_MAX = 448.0


def _block_layers(model: ViTForImageClassification) -> dict[str, nn.Linear]:
    return {name: m for name, m in model.named_modules() if isinstance(m, nn.Linear) and ".blocks." in name}


def light_copy(model: ViTForImageClassification) -> ViTForImageClassification:
    """A copy that can be moved, cast or rebuilt on its own, and until then shares the weights' memory."""
    return copy.deepcopy(model, {id(p): nn.Parameter(p.detach(), p.requires_grad) for p in model.parameters()})


def _replace_layers(
    model: ViTForImageClassification, make: Callable[[str, nn.Linear], nn.Module]
) -> ViTForImageClassification:
    copied = light_copy(model)
    for name, layer in _block_layers(copied).items():
        copied.set_submodule(name, make(name, layer))
    return copied


class Int8Linear(nn.Module):
    """Weights in int8 per output, and inputs in uint8 per image. Outside an ONNX export, it simulates that.

    A few input channels of a ViT are far larger than the rest, and would use up the 8 bits. Dividing each channel by
    a power of its range, and multiplying its weights by the same, shares the trouble (SmoothQuant, Xiao et al., 2023).
    """

    def __init__(self, layer: nn.Linear, inputs: Tensor, smoothing: float) -> None:
        super().__init__()
        reach = inputs.abs().amax((0, 1))
        reach = reach.clamp(min=max(reach.median().item() / 4, 1e-5))  # A channel that was quiet so far may yet fire.
        divisor = reach**smoothing / layer.weight.abs().amax(0).clamp(min=1e-5) ** (1 - smoothing)
        weight = (layer.weight * divisor).T
        step = weight.abs().amax(0).clamp(min=1e-12) / _WEIGHT_LEVELS
        rounded = (weight / step).round()
        drift = (inputs.mean((0, 1)) / divisor) @ (rounded * step - weight)  # what rounding adds to the mean output
        self.gain, self.step = nn.Buffer(1 / divisor), nn.Buffer(step)
        self.weight = nn.Buffer(rounded.to(torch.int8).contiguous())
        self.bias = nn.Buffer(-drift if layer.bias is None else layer.bias - drift)

    def forward(self, x: Tensor) -> Tensor:
        x = x * self.gain
        if torch.onnx.is_in_onnx_export():
            inputs, shape = (x, self.weight, self.step, None, self.bias), (*x.shape[:-1], len(self.step))
            return torch.onnx.ops.symbolic(
                "com.microsoft::DynamicQuantizeMatMul", inputs, dtype=x.dtype, shape=shape, version=1
            )
        low, high = x.amin((1, 2), keepdim=True).clamp(max=0), x.amax((1, 2), keepdim=True).clamp(min=0)
        step = (high - low).clamp(min=1e-12) / 255
        return ((x / step).round() * step) @ (self.weight * self.step) + self.bias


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

    hooks = [layer.register_forward_hook(calibrate(name)) for name, layer in _block_layers(model).items()]
    try:
        model.vit.encode(pixel_values)
    finally:
        for hook in hooks:
            hook.remove()
    return _replace_layers(model, lambda name, layer: chosen.get(name, layer))


class Fp8Linear(nn.Module):
    """e4m3 inputs and weights, each row with its own scale. Where the hardware lacks fp8, the rounding is simulated."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        weight, scale = _to_fp8(layer.weight.detach())
        self.weight, self.scale, self.bias = nn.Buffer(weight), nn.Buffer(scale.T.contiguous()), layer.bias

    def forward(self, x: Tensor) -> Tensor:
        rows, scale = _to_fp8(x.flatten(0, -2))
        if x.is_cuda:
            out = torch._scaled_mm(rows, self.weight.T, scale, self.scale, self.bias, out_dtype=torch.bfloat16)
        else:
            out = F.linear(rows.float(), self.weight.float()) * scale * self.scale
            out = out if self.bias is None else out + self.bias
        return out.to(x.dtype).unflatten(0, x.shape[:-1])


def _to_fp8(rows: Tensor) -> tuple[Tensor, Tensor]:
    scale = rows.abs().amax(1, keepdim=True).float().clamp(min=1e-12) / _FP8_MAX
    return (rows / scale).clamp(-_FP8_MAX, _FP8_MAX).to(torch.float8_e4m3fn), scale


def has_fp8(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)


def to_fp8(model: ViTForImageClassification) -> ViTForImageClassification:
    """The kernel needs widths that are multiples of 16; other layers stay as they are."""
    return _replace_layers(
        model, lambda _, layer: layer if any(n % 16 for n in layer.weight.shape) else Fp8Linear(layer)
    )
