"""How to train: a few named recipes, each a full set of settings."""

import json
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from ..support.text import first_few

_CHOICES = {"augment": ("none", "rand", "three"), "distillation": ("hard", "soft"), "flip": (True, False, "auto")}
_KINDS = {int: "a whole number", float: "a number", bool: "true or false"}
_POSITIVE = "epochs", "batch_size", "learning_rate", "layer_decay", "lora_alpha", "crop", "repeats", "temperature"
_HIGHEST = {
    "magnitude": 10,
    **dict.fromkeys(("warmup", "ema", "drop_path", "shift"), 0.999999),
    **dict.fromkeys(("layer_decay", "crop", "erase", "mix_chance", "label_smoothing", "alpha"), 1),
}


@dataclass(frozen=True)
class Recipe:
    """The defaults switch everything off. docs/training.md describes each setting."""

    # The schedule. In Python these only fill in TrainingArguments, which have the last word.
    epochs: int = 10
    batch_size: int = 32  # images per update, over all devices and accumulation steps
    learning_rate: float = 1e-3
    weight_decay: float = 0.05
    warmup: float = 0.05  # share of all updates
    clip: float = 0.0
    # The optimiser.
    muon: bool = False
    layer_decay: float = 1.0
    head_boost: float = 1.0
    ema: float = 0.0
    patience: int = 0
    lora_alpha: int = 16
    # Each image.
    crop: float = 1.0  # smallest share of the area that a random crop keeps
    shift: float = 0.0  # largest random translation, as a share of the side
    squash: bool = False  # crop the image as it is once resized whole, not in its own proportions
    flip: bool | str = False  # "auto" mirrors images only if the data shows that to be harmless.
    augment: str = "none"
    magnitude: float = 9.0
    erase: float = 0.0
    repeats: int = 1
    # Pairs of images.
    mixup: float = 0.0
    cutmix: float = 0.0
    mix_chance: float = 1.0
    # The loss.
    drop_path: float = 0.0
    label_smoothing: float = 0.0
    balance_classes: bool = False
    distillation: str = "hard"
    alpha: float = 0.5
    temperature: float = 3.0

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            requirement = _unmet_requirement(field.name, field.type, value)
            if requirement:
                raise ValueError(f"the setting {field.name} is {value!r}; it must be {requirement}")

    def changed(self, **changes: Any) -> "Recipe":
        unknown = changes.keys() - vars(self).keys()
        if unknown:
            raise ValueError(
                f"{first_few(sorted(unknown))} is not a recipe setting; choose among {first_few(vars(self), 50)}"
            )
        return replace(self, **changes)

    def in_effect(self, follows_schedule: bool, with_teacher: bool, with_lora: bool = False) -> dict[str, Any]:
        """The settings that are switched on and that the run uses."""
        used = set(vars(self)) if follows_schedule else {"balance_classes"}
        if not with_teacher:
            used -= {"distillation", "alpha", "temperature"}
        if not with_lora:
            used -= {"lora_alpha"}
        if self.augment != "rand":
            used -= {"magnitude"}
        return {name: value for name, value in vars(self).items() if value and name in used}

    def schedule(self) -> dict[str, Any]:
        """The schedule as keywords for TrainingArguments, but for the batch size."""
        return {
            "num_train_epochs": self.epochs,
            "learning_rate": self.learning_rate,
            "weight_decay": self.weight_decay,
            "warmup_steps": self.warmup,
            "max_grad_norm": self.clip,
            "lr_scheduler_type": "cosine",
        }


def _unmet_requirement(name: str, kind: Any, value: Any) -> str | None:
    if name in _CHOICES:
        is_choice = isinstance(value, str | bool) and value in _CHOICES[name]
        return None if is_choice else f"one of {', '.join(map(json.dumps, _CHOICES[name]))}"
    if type(value) is not kind and not (kind is float and type(value) is int):
        return _KINDS[kind]
    if name in _POSITIVE and not value > 0:
        return "above 0"
    if not value >= 0:
        return "0 or more"
    if value > _HIGHEST.get(name, value):
        return f"at most {_HIGHEST[name]}"
    return None


_DEIT = Recipe(
    epochs=300,
    batch_size=1024,
    learning_rate=1e-3,
    warmup=5 / 300,
    ema=0.99996,
    crop=0.08,
    flip=True,
    augment="rand",
    erase=0.25,
    repeats=3,
    mixup=0.8,
    cutmix=1.0,
    drop_path=0.1,
    label_smoothing=0.1,
)
RECIPES = {
    "fine-tune": Recipe(
        epochs=5,
        learning_rate=1e-4,
        warmup=0.1,
        clip=1.0,
        layer_decay=0.75,
        head_boost=20.0,
        patience=3,
        crop=0.7,
        flip="auto",
        label_smoothing=0.1,
    ),
    "quick": Recipe(
        epochs=30, batch_size=128, learning_rate=2e-3, clip=1.0, shift=0.04, flip="auto", label_smoothing=0.1
    ),
    "small-data": replace(
        _DEIT,
        epochs=200,
        batch_size=256,
        warmup=0.05,
        clip=1.0,
        ema=0.999,
        crop=0.6,
        flip="auto",
        repeats=1,
        mix_chance=0.5,
    ),
    "deit": _DEIT,
    "three-augment": replace(_DEIT, augment="three", erase=0.0, label_smoothing=0.0),
}


def get_recipe(recipe: "Recipe | str | Path | dict[str, Any]") -> Recipe:
    """A recipe by name, or from a dict or JSON file of settings that change the one named under "base"."""
    if isinstance(recipe, Recipe):
        return recipe
    if isinstance(recipe, dict):
        base = get_recipe(recipe["base"]) if "base" in recipe else Recipe()
        return base.changed(**{name: value for name, value in recipe.items() if name != "base"})
    if recipe in RECIPES:
        return RECIPES[str(recipe)]
    if not Path(recipe).is_file():
        raise ValueError(f"there is no recipe {str(recipe)!r}; give a JSON file or one of {first_few(RECIPES, 9)}")
    try:
        return get_recipe(dict(json.loads(Path(recipe).read_bytes())))
    except RecursionError:
        raise ValueError(f"{recipe} is nested too deeply, or is its own base; list its settings plainly") from None
    except (ValueError, TypeError) as error:
        raise ValueError(f"{recipe} is not a valid recipe: {error}") from None
