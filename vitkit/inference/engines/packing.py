"""A CPU's blocks on oneDNN: in bf16 where there are instructions for it, and in fp32 on AMD with AVX-512.

torch's default library lays the weights out anew for every product, and leaves half of such an AMD core idle. With
AVX2 alone, it is the faster of the two.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...network import Network
from ...support.machine import fast_half_precision, is_amd, release_freed_memory

_NARROWEST = 192  # Below this width, oneDNN's cost per call outweighs its gain.
_FEWEST_QUERIES = 128  # The same, for attention.
_LAYERS = "attention.qkv", "attention.proj", "fc1", "fc2"
_GELUS = {"gelu": "none", "gelu_pytorch_tanh": "tanh"}  # by oneDNN's names


class PackedLinear(nn.Module):
    """A linear layer, and if asked the GELU after it, as one oneDNN call on weights that were laid out once."""

    def __init__(self, weight: Tensor, bias: Tensor | None, gelu: str | None, rows: int) -> None:
        super().__init__()
        self.weight = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), rows)
        self.bias, self.gelu, self.rows = bias, gelu, rows

    def forward(self, x: Tensor) -> Tensor:
        after = "gelu" if self.gelu else "none"
        return torch.ops.mkldnn._linear_pointwise(
            x.to(self.weight.dtype), self.weight, self.bias, after, [], self.gelu or ""
        )

    def __reduce__(self) -> tuple[Any, ...]:  # A packed tensor cannot be pickled or copied as it is.
        return type(self), (self.weight.to_dense(), self.bias, self.gelu, self.rows)


def packing_pays(width: int, dtype: torch.dtype) -> bool:
    if width < _NARROWEST or not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.bfloat16:
        return fast_half_precision(torch.device("cpu"))
    return dtype == torch.float32 and _is_amd_with_wide_vectors()


def _is_amd_with_wide_vectors() -> bool:
    return is_amd() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def pack_blocks(model: Network, rows: int, dtype: torch.dtype) -> None:
    """In place and a layer at a time, so that the weights are never held twice. `rows` is the tokens in a batch.

    Only the products are in `dtype`. The stream that they add to stays in fp32, so that rounding does not pile up.
    """
    gelu = None if model.config.gated_mlp else _GELUS.get(model.config.hidden_act)
    block: Any  # Its parts are replaced by others of another type.
    for block in model.vit.encoder.blocks:
        if any(type(block.get_submodule(name)) is not nn.Linear for name in _LAYERS):
            continue  # A layer with an adapter shows only its base's weights, so its block stays as it is.
        for name in _LAYERS:
            layer = block.get_submodule(name)
            bias = None if layer.bias is None else layer.bias.detach().to(dtype)
            block.set_submodule(name, PackedLinear(layer.weight.to(dtype), bias, gelu if name == "fc1" else None, rows))
        release_freed_memory()
        if gelu:
            block.activation = nn.Identity()
        if _is_amd_with_wide_vectors():
            block.attention.attend = attend_by_convolution if dtype == torch.float32 else attend_by_products


def attend_by_products(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, dropout: float) -> Tensor:
    """In bf16, torch hands plain products to oneDNN, but not those inside its fused attention."""
    scores = (q * q.shape[3] ** -0.5) @ k.mT
    return (scores if bias is None else scores + bias).softmax(3) @ v


def attend_by_convolution(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, dropout: float) -> Tensor:
    """In fp32, the only batched product that torch hands to oneDNN is a 1 x 1 convolution, with a group a head."""
    _, heads, queries, width = q.shape
    if queries < _FEWEST_QUERIES or bias is not None:
        return F.scaled_dot_product_attention(q, k, v, bias)

    def per_head(rows: Tensor, weights: Tensor) -> Tensor:
        """(queries, heads, inputs) by (heads, outputs, inputs), giving (queries, heads, outputs)"""
        pixels = rows.reshape(1, queries, 1, -1).permute(0, 3, 1, 2)
        kernels = weights.flatten(0, 1)[..., None, None]
        products = torch.mkldnn_convolution(pixels, kernels, None, (0, 0), (1, 1), (1, 1), heads)
        return products.permute(0, 2, 3, 1).reshape(queries, heads, -1)

    outputs = []
    for own_q, own_k, own_v in zip(q, k, v, strict=True):  # One image's scores fit in the cache.
        weights = per_head(own_q.transpose(0, 1) * width**-0.5, own_k).softmax(2)
        outputs.append(per_head(weights, own_v.mT))
    return torch.stack(outputs).transpose(1, 2)
