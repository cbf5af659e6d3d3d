"""Fit a linear head on the features of a frozen backbone."""

from typing import Any

import torch

from ...inference.engines.network import NetworkEngine
from ...inference.streaming import outputs_for
from ..heads import fit_head
from ..recipe import Recipe
from .base import Fitted, Job, Method


class Head(Method):
    follows_schedule = False

    def model_options(self) -> dict[str, Any]:
        return {"head_hidden_size": None}

    def default_recipe(self, from_scratch: bool, device: torch.device) -> Recipe:
        return Recipe()

    def fit(self, job: Job) -> Fitted:
        model, data = job.model.to(job.device).eval(), job.data
        engine = NetworkEngine(model.vit.features, model.image_processor, job.device)
        features, targets = {}, {}
        for name, split in data.splits.items():
            features[name] = outputs_for(split, engine, model.image_processor, f"encoding {name}")
            targets[name] = split.targets(data.classes, data.task)
        for i, head in enumerate(model.cpu().heads):
            train = features["train"][:, i].to(job.device), targets["train"]
            held_out = features["validation"][:, i], targets["validation"]
            fitted = fit_head(train, held_out, len(data.classes), data.task, job.recipe.balance_classes)
            head.load_state_dict(fitted.state_dict())
        return Fitted(model, torch.stack(model.head_logits(features["validation"])).mean(0).detach())


method = Head()
