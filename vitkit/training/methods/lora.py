"""Train rank-8 adapters and the head, and merge them into the weights."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ...modeling import ViTForImageClassification
from ...repository import ADAPTER_CONFIG, read_json
from ..recipe import RECIPES, Recipe
from .base import Job, Start
from .fine_tune import FineTune

LORA_TARGETS = ["qkv", "proj", "fc1", "fc2"]
_HEADS = "classifier", "distillation_classifier"


class Lora(FineTune):
    needs_pretrained_weights = True
    has_adapters = True
    works_with_fsdp = False

    def default_recipe(self, start: Start, device: torch.device) -> Recipe:
        if start is Start.DELICATE:
            return RECIPES["gentle"].changed(learning_rate=2e-4, lora_alpha=128)
        # A few hundred updates move the adapters little, so what they learn is scaled up.
        rates = {"learning_rate": 2e-3, "layer_decay": 0.7, "head_boost": 0.4}
        return RECIPES["fine-tune"].changed(batch_size=16, lora_alpha=128, **rates)

    def prepare(self, job: Job, checkpoint: Path | None) -> Any:
        # Earlier releases' checkpoints hold only the first head.
        heads = _HEADS if checkpoint is None else read_json(checkpoint / ADAPTER_CONFIG)["modules_to_save"]
        return with_lora(job.model, job.recipe.lora_alpha, heads)

    def restore(self, trained: Any) -> ViTForImageClassification:
        return trained.merge_and_unload()


def with_lora(model: ViTForImageClassification, alpha: int = Recipe.lora_alpha, heads: Sequence[str] = _HEADS) -> Any:
    try:
        import peft
    except ImportError:
        raise ImportError("--method lora needs the extra vitkit[lora]; run `pip install peft`") from None
    config = peft.LoraConfig(r=8, lora_alpha=alpha, target_modules=LORA_TARGETS, modules_to_save=list(heads))
    return peft.get_peft_model(model, config)


method = Lora()
