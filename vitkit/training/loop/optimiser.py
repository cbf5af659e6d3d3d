"""Parameter groups, Muon, and the moving average of the weights."""

import re
from collections import defaultdict
from typing import Any

import torch
from torch import nn

from ..recipe import Recipe


def decays(name: str) -> bool:
    """Weight decay is for matrices, not for biases, norms, LayerScale, tokens or positions."""
    return not re.search(r"(bias|scale|tokens|positions|query|norm\d?\.weight)$", name)


def parameter_groups(
    model: nn.Module, layers: int, learning_rate: float, weight_decay: float, recipe: Recipe
) -> list[dict[str, Any]]:
    """Each block learns `layer_decay` times as fast as the one above, and the heads `head_boost` times as fast."""
    groups = defaultdict(list)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            block = re.search(r"blocks\.(\d+)\.", name)
            if block:
                below_top = layers - int(block[1])
            elif "embeddings." in name:
                below_top = layers + 1
            else:
                below_top = 0
            scale = recipe.head_boost if "classifier." in name else recipe.layer_decay**below_top
            groups[scale, decays(name), bool(block) and recipe.muon and decays(name)].append(parameter)
    # Trainer logs the first group's rate, so the unscaled one leads.
    return [
        {"params": parameters, "lr": learning_rate * scale, "weight_decay": weight_decay * decay, "muon": muon}
        for (scale, decay, muon), parameters in sorted(groups.items(), key=lambda item: item[0][0] != 1)
    ]


def without_idle_weights(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    """A hook for loading. In format 2, a summary head's plain head was among the weights, and never took a step."""
    groups = zip(optimizer.param_groups, saved["param_groups"], strict=False)
    saved["param_groups"] = [
        old | {"params": [index for index in old["params"] if index in saved["state"]]}
        if len(old["params"]) > len(new["params"])
        else old
        for new, old in groups
    ]


class MuonAdamW(torch.optim.AdamW):
    """Muon (Jordan et al., 2024) for the groups marked "muon", and AdamW for the rest.

    Muon steps along the momentum with its singular values evened out. torch's own is a second optimiser, where
    Trainer takes one, and works in bf16, which most CPUs are slow at.
    """

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        everything = self.param_groups
        for group in everything:
            for weight in group["params"] if group["muon"] else ():
                if weight.grad is not None:
                    if "momentum" not in self.state[weight]:  # AdamW expects a step when it loads.
                        self.state[weight].update(momentum=torch.zeros_like(weight), step=torch.zeros(()))
                    momentum = self.state[weight]["momentum"]
                    direction = _orthogonalise(weight.grad.lerp(momentum.lerp_(weight.grad, 0.05), 0.95))
                    size = 0.2 * max(weight.shape) ** 0.5  # about that of an AdamW update, so one rate serves both
                    weight.mul_(1 - group["lr"] * group["weight_decay"]).add_(direction, alpha=-group["lr"] * size)
        self.param_groups = [group for group in everything if not group["muon"]]
        try:
            super().step()
        finally:
            self.param_groups = everything


def _orthogonalise(matrix: torch.Tensor) -> torch.Tensor:
    """Five Newton-Schulz steps, which bring the singular values near 1."""
    tall = matrix.shape[0] > matrix.shape[1]
    x = (matrix.T if tall else matrix) / matrix.norm().clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.T if tall else x


class MovingAverage:
    """EMA of the weights. It lives in the optimiser's state, and so is saved, sharded and restored with that."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.state = optimizer.state
        self.weights = [p for group in optimizer.param_groups for p in group["params"]]

    def start(self, weights: list[torch.Tensor]) -> list[torch.Tensor]:
        """Give these weights an average if they have none. The optimiser must have made its own state first."""
        for weight in weights:
            if "ema" not in self.state[weight]:
                self.state[weight]["ema"] = weight.detach().clone()
        return weights

    @torch.no_grad()
    def update(self, decay: float, step: int) -> None:
        weights = self.start([p for p in self.weights if p.grad is not None])
        decay = min(decay, (1 + step) / (10 + step))  # Or a short run would end near its starting weights.
        torch._foreach_lerp_([self.state[weight]["ema"] for weight in weights], weights, 1 - decay)

    @torch.no_grad()
    def swap(self) -> None:
        """Exchange the weights and their average."""
        for weight in self.weights:
            average = self.state.get(weight, {}).get("ema")
            if average is not None:
                kept = weight.detach().clone()
                weight.copy_(average)
                average.copy_(kept)
