"""Exact fp32 layers for AMD CPUs, where torch's default library lays the weights out anew for every product."""

from typing import Any

import torch
from torch import Tensor, nn

from ...machine import is_amd, release_freed_memory

_NARROWEST = 192  # Below this width, oneDNN's cost per call outweighs its gain.


class PackedLinear(nn.Module):
    """A linear layer, and if asked the GELU after it, as one oneDNN call on weights that were laid out once."""

    def __init__(self, weight: Tensor, bias: Tensor | None, gelu: bool, rows: int) -> None:
        super().__init__()
        self.weight = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), rows)
        self.bias, self.gelu, self.rows = bias, gelu, rows

    def forward(self, x: Tensor) -> Tensor:
        after, variant = ("gelu", "none") if self.gelu else ("none", "")
        x = x.float()  # A caller's autocast makes attention give bf16.
        return torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, after, [], variant)

    def __reduce__(self) -> tuple[Any, ...]:  # A packed tensor cannot be pickled or copied as it is.
        return type(self), (self.weight.to_dense(), self.bias, self.gelu, self.rows)


def packing_pays(width: int) -> bool:
    return width >= _NARROWEST and torch.backends.mkldnn.is_available() and is_amd()


def pack_blocks(model: Any, rows: int) -> None:
    """In place and a layer at a time, so that the weights are never held twice. `rows` is the tokens in a batch."""
    fuse = model.config.hidden_act == "gelu" and not model.config.gated_mlp
    for block in model.base_model.encoder.blocks:
        for name in "attention.qkv", "attention.proj", "fc1", "fc2":
            layer = block.get_submodule(name)
            block.set_submodule(name, PackedLinear(layer.weight, layer.bias, fuse and name == "fc1", rows))
            release_freed_memory()
        if fuse:
            block.activation = nn.Identity()
