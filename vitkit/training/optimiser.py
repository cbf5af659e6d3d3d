"""Parameter groups, and the moving average of the weights."""

import re
from collections import defaultdict
from typing import Any

import torch
from torch import nn

from .recipe import Recipe


def decays(name: str) -> bool:
    """Weight decay is for matrices, not for biases, norms, LayerScale, tokens or positions."""
    return not re.search(r"(bias|scale|tokens|positions|norm\d?\.weight)$", name)


def parameter_groups(
    model: nn.Module, layers: int, learning_rate: float, weight_decay: float, recipe: Recipe
) -> list[dict[str, Any]]:
    """Each block learns `layer_decay` times as fast as the one above, and the heads `head_boost` times as fast."""
    groups = defaultdict(list)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            block = re.search(r"blocks\.(\d+)\.", name)
            below_top = layers - int(block[1]) if block else layers + 1 if "embeddings." in name else 0
            scale = recipe.head_boost if "classifier." in name else recipe.layer_decay**below_top
            groups[scale, decays(name)].append(parameter)
    # Trainer logs the first group's rate, so the unscaled one leads.
    return [
        {"params": parameters, "lr": learning_rate * scale, "weight_decay": weight_decay if decay else 0.0}
        for (scale, decay), parameters in sorted(groups.items(), key=lambda item: item[0][0] != 1)
    ]


class MovingAverage:
    """EMA of the weights. It lives in the optimiser's state, and so is saved, sharded and restored with that."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.state = optimizer.state
        self.weights = [p for group in optimizer.param_groups for p in group["params"]]

    @torch.no_grad()
    def update(self, decay: float, step: int) -> None:
        weights = [p for p in self.weights if p.grad is not None]
        for weight in weights:
            if "ema" not in self.state[weight]:
                self.state[weight]["ema"] = weight.detach().clone()
        decay = min(decay, (1 + step) / (10 + step))  # Or a short run would end near its starting weights.
        torch._foreach_lerp_([self.state[weight]["ema"] for weight in weights], weights, 1 - decay)

    @torch.no_grad()
    def swap(self) -> None:
        """Exchange the weights and their average."""
        for weight in self.weights:
            if (average := self.state.get(weight, {}).get("ema")) is not None:
                kept = weight.detach().clone()
                weight.copy_(average)
                average.copy_(kept)
