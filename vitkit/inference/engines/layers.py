"""Swap a model's linear layers from outside, in a copy that shares its other weights."""

import copy
from collections.abc import Callable
from typing import TypeVar

from torch import nn

from ...network import Network

Model = TypeVar("Model", bound=Network)


def block_layers(model: Network) -> dict[str, nn.Linear]:
    return {name: m for name, m in model.named_modules() if isinstance(m, nn.Linear) and ".blocks." in name}


def light_copy(model: Model) -> Model:
    """A copy that can be moved, cast or rebuilt on its own, and until then shares the weights' memory."""
    return copy.deepcopy(model, {id(p): nn.Parameter(p.detach(), p.requires_grad) for p in model.parameters()})


def replace_layers(model: Model, make: Callable[[str, nn.Linear], nn.Module]) -> Model:
    copied = light_copy(model)
    for name, layer in block_layers(copied).items():
        copied.set_submodule(name, make(name, layer))
    return copied
