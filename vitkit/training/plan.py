"""Choose what the user left open, from the data. The method is the same on every device."""

import logging
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..features.backbones import SMALL_ADVANTAGE, default_backbone, small_backbone
from ..formats.opening import has_text_tower, read_architecture
from ..support.presets import PRESETS
from ..support.text import first_few
from .methods import get_method
from .methods.base import Method, Start
from .recipe import Recipe
from .settings import SEARCHED, Settings

_DELICATE_BELOW = 2000  # training images
_ABOUT_THE_DATA = {"balance_classes", "flip"}  # recipe settings that say nothing of a schedule
logger = logging.getLogger("vitkit")


def plan(settings: Settings, changes: dict[str, Any], images: int, device: str, searches: bool = False) -> Settings:
    """Settings with nothing left open. `changes` are recipe settings that the user gave."""
    model = starting_model(settings)
    from_scratch = model in PRESETS
    if not from_scratch and "/" not in model and not Path(model).exists():
        raise ValueError(f"the model {model!r} is not a folder, a Hub id or a preset ({first_few(PRESETS, 99)})")
    schedule = changes.keys() - _ABOUT_THE_DATA
    name, reason = _choose_method(settings, from_scratch, bool(schedule), searches, images)
    method = get_method(name)
    if from_scratch and method.needs_pretrained_weights:
        raise ValueError(f"--method {name} needs pretrained weights, and {model} has none; use --method full")
    _require_usable(name, method, settings)
    if settings.classes and not has_text_tower(model):
        raise ValueError(f"{model} has no text tower to read --classes; drop --model, or give a whole SigLIP or CLIP")
    if settings.uses_names and (from_scratch or not has_text_tower(model)):  # They were for another model.
        settings = settings.changed(uses_names=False)
    logger.info(f"model {model}, method {name} ({reason}), on {device.partition(':')[0]}")
    if settings.model is None and model == default_backbone() and not settings.classes:
        logger.info(f"--model {small_backbone()} is {SMALL_ADVANTAGE}, but loses more under a change of scene")
    if settings.most_images:
        logger.warning(f"training on at most {settings.most_images} images, as the run that this repeats did")

    if method.follows_schedule:
        import torch

        usual = settings.recipe or method.default_recipe(_start(settings, images), torch.device(device))
        recipe = _scheduled(usual if settings.recipe else _with_enough_updates(usual, images), changes, images)
        if from_scratch and not recipe.head_boost:
            raise ValueError(f"head_boost 0 freezes the head, and that of {model} is random; choose another --recipe")
        logger.info(f"{recipe.epochs} epochs, batch {recipe.batch_size}, learning rate {recipe.learning_rate:.2g}")
    else:
        recipe = (settings.recipe or Recipe()).changed(**changes)
        if schedule:
            logger.warning(f"--method {name} has no schedule, so {first_few(sorted(schedule))} has no effect")
    if recipe.crop < 1:
        recipe = recipe.changed(squash=not settings.centre_crop)
    return replace(settings, model=model, method=name, recipe=recipe, centre_crop=bool(settings.centre_crop))


def _start(settings: Settings, images: int) -> Start:
    """With many images, or a teacher, the head has to learn too."""
    if (model := starting_model(settings)) in PRESETS:
        return Start.SCRATCH
    may_be_delicate = images < _DELICATE_BELOW and not settings.teacher
    return Start.DELICATE if may_be_delicate and read_architecture(model).pooling == "attention" else Start.PRETRAINED


def with_padding(settings: Settings, needs_padding: bool) -> Settings:
    if settings.pad is not None:
        return settings
    pads = needs_padding and not (settings.centre_crop or settings.normal)
    if pads:
        logger.info("the proportions of the images may tell the classes apart, so they are padded, not stretched")
    return replace(settings, pad=pads)


def starting_model(settings: Settings) -> str:
    """A teacher's student is there to be small and fast. The small backbone's patches are also the finer ones."""
    is_small = settings.normal or (settings.teacher and not settings.classes)
    return str(settings.model or (small_backbone() if is_small else default_backbone()))


def may_adapt(settings: Settings, changes: dict[str, Any]) -> bool:
    """Whether nothing that was asked for rules out a head that learns from its own guesses."""
    has_schedule = settings.method == "auto" and bool(settings.recipe or changes.keys() - _ABOUT_THE_DATA)
    is_head = settings.method in ("auto", "head") and not has_schedule and settings.model not in PRESETS
    return is_head and not (settings.teacher or settings.normal)


def require_open_to_search(settings: Settings, changes: dict[str, Any]) -> None:
    if settings.normal:
        raise ValueError(
            "--normal has nothing to search for; drop --time-limit, and for more patches raise --image-size"
        )
    schedule = sorted(changes.keys() - _ABOUT_THE_DATA)
    may_start = settings.method == "auto" or get_method(settings.method).fits_head_only
    if schedule or settings.recipe or not may_start or settings.model in PRESETS:
        raise ValueError(
            "--time-limit chooses the method and its schedule for a pretrained model; "
            "drop it, or drop --method, --settings, a preset and the flags of a recipe"
        )


def _require_usable(name: str, method: Method, settings: Settings) -> None:
    if bool(settings.normal) != (name == "patches"):
        raise ValueError("--normal CLASS and --method patches go together; give the first, and drop --method")
    if settings.reading.task == "regression" and (name != "head" or settings.teacher or settings.classes):
        raise ValueError(
            "numbers are learnt by a head on a pretrained model; drop --method, --teacher, --classes, a preset and "
            "the flags of a recipe, and for a better model give --time-limit"
        )
    if settings.recall and settings.data is None:
        raise ValueError("--recall is fitted to images; give DATA, or use `vitkit calibrate` later")
    if settings.unlabelled and not settings.teacher and name != "head":
        raise ValueError(
            f"--unlabelled adapts a head on a pretrained model, and this run's method is {name}; "
            "drop --method, --normal, a preset and the flags of a recipe, or add a --teacher to label the images"
        )
    if settings.teacher and not method.takes_teacher:
        raise ValueError(f"--method {name} cannot learn from a teacher; use --method head, full or lora")
    if settings.teacher and not (method.follows_schedule or settings.unlabelled):
        raise ValueError(
            f"--method {name} cannot learn from a teacher without --unlabelled images; or use full or lora"
        )
    if settings.classes and not method.takes_class_names:
        raise ValueError(f"--method {name} cannot use --classes; drop one of them")
    if method.needs_data and settings.data is None:
        raise ValueError(f"--method {name} needs DATA; give it, or drop --method")
    if not method.needs_data and (settings.data is not None or not settings.classes):
        raise ValueError(f"--method {name} takes --classes and no DATA; drop --method to use both")


def carried_over(saved: Settings, now: Settings) -> tuple[Settings, dict[str, Any]]:
    """`now`, which repeats `saved` with changes, and the recipe settings to keep.

    A recipe is made for one method, and for pretrained weights or none. Of another, we keep what fits the data.
    """
    is_alike = now.method == saved.method and (now.model in PRESETS) == (saved.model in PRESETS)
    if is_alike or saved.recipe is None:
        return now, {}
    kept = _ABOUT_THE_DATA if get_method(saved.method).writes_checkpoints else {"balance_classes"}
    unsearched = {name: getattr(Settings, name) for name in SEARCHED}
    return now.changed(recipe=None, **unsearched), {name: getattr(saved.recipe, name) for name in kept}


def _choose_method(
    settings: Settings, from_scratch: bool, has_schedule: bool, searches: bool, images: int
) -> tuple[str, str]:
    """The method, and why."""
    if settings.method != "auto":
        return settings.method, "as asked"
    if settings.normal:
        return "patches", "a normal class was given"
    if searches and settings.data is not None:
        return "head", "to start the search"
    if settings.classes:
        return ("zero-shot", "there are no images") if settings.data is None else ("head", "the names are its prior")
    if from_scratch:
        return "full", "a preset has no pretrained weights"
    if has_schedule and not settings.recipe and _start(settings, images) is Start.DELICATE:
        return "blocks", "a training schedule was given, and there are few images"
    if settings.recipe or has_schedule:
        return "full", "a training schedule was given"
    if settings.teacher and not settings.unlabelled:
        return "full", "a teacher was given"
    return "head", "the quickest"


def _with_enough_updates(recipe: Recipe, images: int) -> Recipe:
    while recipe.batch_size > 8 and images < 16 * recipe.batch_size:
        recipe = recipe.changed(batch_size=recipe.batch_size // 2, learning_rate=recipe.learning_rate / 2**0.5)
    return recipe


def _scheduled(usual: Recipe, changes: dict[str, Any], images: int) -> Recipe:
    recipe = usual.changed(**changes)
    if "batch_size" not in changes:
        return recipe if recipe.batch_size <= images else recipe.changed(batch_size=2 ** int(math.log2(images)))
    if "learning_rate" in changes:
        return recipe
    # DeiT scales its rate with the batch; for small batches the square root is the safer rule.
    power = 1 if usual.batch_size >= 512 else 0.5
    return recipe.changed(learning_rate=recipe.learning_rate * (recipe.batch_size / usual.batch_size) ** power)
