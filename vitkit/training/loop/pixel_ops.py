"""Image operations on whole batches: (batch, channels, height, width) floats in 0-255, one amount per image."""

import torch
import torch.nn.functional as F
from torch import Tensor


def _each(amount: Tensor) -> Tensor:
    return amount[:, None, None, None]


def _blend(x: Tensor, other: Tensor, factor: Tensor) -> Tensor:
    return torch.lerp(other, x, _each(factor)).clamp_(0, 255)


def greyscale(x: Tensor) -> Tensor:
    if x.shape[1] != 3:
        return x.mean(1, keepdim=True).expand_as(x)
    return (0.299 * x[:, :1] + 0.587 * x[:, 1:2] + 0.114 * x[:, 2:]).expand_as(x)


def brightness(x: Tensor, factor: Tensor) -> Tensor:
    return (x * _each(factor)).clamp_(0, 255)


def saturation(x: Tensor, factor: Tensor) -> Tensor:
    return _blend(x, greyscale(x), factor)


def contrast(x: Tensor, factor: Tensor) -> Tensor:
    return _blend(x, greyscale(x)[:, :1].mean((2, 3), keepdim=True), factor)


def sharpness(x: Tensor, factor: Tensor) -> Tensor:
    smooth = x.clone()
    if min(x.shape[2:]) > 2:  # The border has no full neighbourhood, and stays.
        smooth[..., 1:-1, 1:-1] = (9 * F.avg_pool2d(x, 3, stride=1) + 4 * x[..., 1:-1, 1:-1]) / 13
    return _blend(x, smooth, factor)


def posterize(x: Tensor, bits: Tensor) -> Tensor:
    step = _each(2 ** (8 - bits))
    return (x / step).floor_() * step


def solarize(x: Tensor, threshold: Tensor) -> Tensor:
    return torch.where(x >= _each(threshold), 255 - x, x)


def solarize_add(x: Tensor, amount: Tensor) -> Tensor:
    return torch.where(x < 128, (x + _each(amount)).clamp_(max=255), x)


def autocontrast(x: Tensor) -> Tensor:
    low, high = x.amin((2, 3), keepdim=True), x.amax((2, 3), keepdim=True)
    return torch.where(high - low >= 1, (x - low) * (255 / (high - low).clamp(min=1)), x)


def equalize(x: Tensor) -> Tensor:
    levels = x.round().long().flatten(2)  # (batch, channels, pixels)
    histogram = levels.new_zeros(*x.shape[:2], 256).scatter_add_(2, levels, torch.ones_like(levels))
    step = (levels.shape[2] - histogram.gather(2, levels.amax(2, keepdim=True))) // 255
    table = ((histogram.cumsum(2) - histogram + step // 2) // step.clamp(min=1)).clamp_(max=255)
    return torch.where(step[..., None] > 0, table.gather(2, levels).view(x.shape).to(x.dtype), x)


def blur(x: Tensor, sigma: Tensor) -> Tensor:
    batch, channels, height, width = x.shape
    radius = min(4, height - 1, width - 1)
    kernel = (-0.5 * (torch.arange(-radius, radius + 1, device=x.device) / sigma[:, None]) ** 2).softmax(1)
    kernel = kernel.repeat_interleave(channels, 0)[:, None]  # (batch x channels, 1, taps)
    planes = F.pad(x.reshape(1, -1, height, width), (radius,) * 4, mode="reflect")
    planes = F.conv2d(planes, kernel[:, :, None], groups=batch * channels)
    return F.conv2d(planes, kernel[..., None], groups=batch * channels).view(x.shape)


def warp(x: Tensor, theta: Tensor, size: tuple[int, int], mode: str = "bilinear", fill: float | None = None) -> Tensor:
    """Resample through (batch, 2, 3) affine maps from output to input, both spanning -1 to 1.

    Outside the image is `fill`, or else the nearest edge.
    """
    grid = F.affine_grid(theta, [*x.shape[:2], *size], align_corners=False)
    if x.device.type not in ("cpu", "cuda"):  # MPS has no bicubic sampling, and in some versions no border padding.
        mode, edges = "bilinear", 1 - 1 / grid.new_tensor([x.shape[3], x.shape[2]])
        if fill is None:
            return F.grid_sample(x, grid.clamp(-edges, edges), mode, "zeros", align_corners=False).clamp_(0, 255)
    if fill is None:
        return F.grid_sample(x, grid, mode, "border", align_corners=False).clamp_(0, 255)
    return F.grid_sample(x - fill, grid, mode, "zeros", align_corners=False).add_(fill).clamp_(0, 255)
