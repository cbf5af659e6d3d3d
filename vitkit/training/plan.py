"""Choose what the user left open, from the data and the hardware, and build the model."""

import logging
import math
import statistics
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ..checkpoint import Checkpoint
from ..data.splits import LabelledData, Split
from ..formats.registration import ViTConfig, ViTForImageClassification
from ..image_processing import VitkitImageProcessor
from ..image_reading import read_image
from ..presets import PRESETS
from ..text import some
from .recipe import RECIPES, Recipe
from .settings import Settings

DEFAULT_MODEL = "facebook/dinov2-small"  # docs/benchmarks.md has the comparison
LORA_TARGETS = ["qkv", "proj", "fc1", "fc2"]
_FULL_FROM = 2000  # training images; with fewer, fine-tuning on a GPU is not worth its risk of overfitting
_CPU_ACTIVATION_BYTES = 2**29
logger = logging.getLogger("vitkit")


def plan(settings: Settings, changes: dict[str, Any], images: int, device: torch.device) -> Settings:
    """Settings with nothing left open. `changes` are recipe settings that the user gave."""
    model = settings.model or DEFAULT_MODEL
    scratch, method = model in PRESETS, settings.method
    if not scratch and "/" not in model and not Path(model).exists():
        raise ValueError(f"the model {model!r} is not a folder, a Hub id or a preset ({some(PRESETS, 99)})")
    if settings.unlabelled and not settings.teacher:
        raise ValueError("--unlabelled images need a teacher to label them; add --teacher")
    schedule = changes.keys() - {"balance_classes", "flip"}
    reason = "as asked"
    if method == "auto":
        reasons = {
            "a preset has no pretrained weights": scratch,
            "a teacher was given": settings.teacher,
            "a training schedule was given": settings.recipe or schedule,
            f"there is a GPU and {images} images": device.type == "cuda" and images >= _FULL_FROM,
        }
        method, reason = next(
            (("full", why) for why, holds in reasons.items() if holds),
            ("head", "few images" if device.type == "cuda" else "fine-tuning everything is slow without a CUDA GPU"),
        )
    if scratch and method != "full":
        raise ValueError(f"--method {method} needs pretrained weights, and {model} has none; use --method full")
    if method == "head" and settings.teacher:
        raise ValueError("--method head cannot learn from a teacher; use --method full or lora")
    if method == "head" and schedule:
        logger.warning(f"--method head fits to convergence, so {some(sorted(schedule))} has no effect")

    usual = settings.recipe or _default_recipe(method, scratch, images, device)
    recipe = usual.changed(**changes)
    if recipe.batch_size > images and "batch_size" not in changes and method != "head":
        recipe = recipe.changed(batch_size=2 ** int(math.log2(images)))
    if "batch_size" in changes and "learning_rate" not in changes:
        # DeiT scales its rate with the batch; for small batches the square root is the safer rule.
        factor = (recipe.batch_size / usual.batch_size) ** (1 if usual.batch_size >= 512 else 0.5)
        recipe = recipe.changed(learning_rate=recipe.learning_rate * factor)
    logger.info(f"model {model}, method {method} ({reason}), on {device.type}")
    if method != "head":
        logger.info(f"{recipe.epochs} epochs, batch {recipe.batch_size}, learning rate {recipe.learning_rate:.2g}")
    return replace(settings, model=model, method=method, recipe=recipe)


def _default_recipe(method: str, scratch: bool, images: int, device: torch.device) -> Recipe:
    if method == "head":
        return Recipe()
    recipe = RECIPES[("small-data" if device.type == "cuda" else "quick") if scratch else "fine-tune"]
    if method == "lora":
        recipe = recipe.changed(learning_rate=5e-4, layer_decay=1.0, head_boost=4.0)
    while recipe.batch_size > 8 and images < 16 * recipe.batch_size:  # Small sets need enough updates an epoch.
        recipe = recipe.changed(batch_size=recipe.batch_size // 2, learning_rate=recipe.learning_rate / 2**0.5)
    return recipe


def build_model(settings: Settings, data: LabelledData, allow_pickle: bool) -> ViTForImageClassification:
    options: dict[str, Any] = {
        "id2label": dict(enumerate(data.classes)),
        "problem_type": "multi_label_classification" if data.multi_label else "single_label_classification",
    }
    options |= {"num_channels": settings.channels} if settings.channels else {}
    options |= {"use_distillation_token": True, "use_distillation_head": True} if settings.teacher else {}
    if settings.model in PRESETS:
        options |= {"image_size": settings.image_size} if settings.image_size else {}
        model = ViTForImageClassification(ViTConfig(**PRESETS[settings.model] | options))
        if min(model.image_processor.output_size) >= 128:  # DeiT's evaluation: the middle 87.5%
            processor = VitkitImageProcessor({"shortest_edge": 256}, crop_size=224)
            model.image_processor = processor.fitted(model.config.image_size, model.config.num_channels)
    else:
        # DINOv2 stores positions for 518 px but is used at 224; resize them once, not at every pass.
        own = Checkpoint.find(str(settings.model)).processor()
        options |= {"image_size": size} if (size := settings.image_size or (own and list(own.output_size))) else {}
        options |= {"head_hidden_size": None} if settings.method == "head" else {}
        options |= {"use_safetensors": False} if allow_pickle else {}
        model, _ = ViTForImageClassification.from_pretrained(
            settings.model,
            dtype=torch.float32,
            token_merging=0,
            merge_adapter=True,
            output_loading_info=True,
            **options,
        )
    processor = model.image_processor
    if processor.crop_size and _typical_side(data.splits["train"]) < min(processor.output_size) / 2:
        logger.info("the images are thumbnails, so they are resized whole, without a centre crop")
        processor.size, processor.crop_size = processor.crop_size, None
    return model


def with_lora(model: ViTForImageClassification) -> Any:
    try:
        import peft
    except ImportError:
        raise ImportError("--method lora needs the extra vitkit[lora]; run `pip install peft`") from None
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules=LORA_TARGETS, modules_to_save=["classifier"])
    return peft.get_peft_model(model, config)


def device_batch(config: ViTConfig, per_process: int, limit: int | None, device: torch.device) -> int:
    """The largest divisor of the batch that fits. Linux kills a process that runs out of RAM, so a CPU cannot retry."""
    if limit is None and device.type == "cpu":
        tokens = config.patch_count + config.num_prefix_tokens
        floats = tokens * config.num_hidden_layers * (10 * config.hidden_size + 2 * config.intermediate_size)
        limit = max(1, _CPU_ACTIVATION_BYTES // (4 * floats))
    return max(size for size in range(1, min(limit or per_process, per_process) + 1) if per_process % size == 0)


def _typical_side(split: Split) -> float:
    return statistics.median(min(read_image(image, min_side=512).size) for image in split.peek(16))
