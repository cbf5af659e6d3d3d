"""8-bit floating-point layers, for recent GPUs."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...network import Network
from .layers import replace_layers

_FP8_MAX = 448.0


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
    """By trying one product. On Windows and ROCm, the card's generation does not settle it."""
    if device.type != "cuda":
        return False
    try:
        layer = Fp8Linear(nn.Linear(16, 16, device="meta").to_empty(device=device).bfloat16().requires_grad_(False))
        layer(torch.ones(1, 16, 16, dtype=torch.bfloat16, device=device))
    except RuntimeError:
        return False
    return True


def to_fp8(model: Network) -> Network:
    """The kernel needs widths that are multiples of 16; other layers stay as they are."""
    return replace_layers(
        model, lambda _, layer: layer if any(n % 16 for n in layer.weight.shape) else Fp8Linear(layer)
    )
