"""How to train: a few named recipes, each a full set of settings."""

import json
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from ..support.options import choice, declared, number, switch, whole
from ..support.text import first_few

Amount = Annotated[float, number()]
Positive = Annotated[float, number(above=0)]
Chance = Annotated[float, number(at_most=1)]
Share = Annotated[float, number(below=1)]
Factor = Annotated[float, number(above=0, at_most=1)]
Switch = Annotated[bool, switch()]


@dataclass(frozen=True)
class Recipe:
    """The defaults switch everything off. docs/training.md describes each setting."""

    # The schedule. In Python these only fill in TrainingArguments, which have the last word.
    epochs: Annotated[int, whole()] = 10
    batch_size: Annotated[int, whole("images per update, over all devices")] = 32
    learning_rate: Positive = 1e-3
    weight_decay: Amount = 0.05
    warmup: Share = 0.05  # of all updates
    clip: Annotated[float, number(at_most=math.inf)] = 0.0
    # The optimiser.
    muon: Switch = False
    layer_decay: Factor = 1.0
    head_boost: Amount = 1.0
    ema: Share = 0.0
    patience: Annotated[int, whole(least=0)] = 0
    lora_alpha: Annotated[int, whole()] = 16
    # Each image.
    crop: Factor = 1.0  # smallest share of the area that a random crop keeps
    shift: Share = 0.0  # of the side, in the largest random translation
    squash: Switch = False  # crop the image as it is once resized whole, not in its own proportions
    flip: Annotated[bool | str, choice((True, False, "auto"))] = False  # "auto" is: if the data shows it harmless
    augment: Annotated[str, choice(("none", "rand", "three"))] = "none"
    magnitude: Annotated[float, number(at_most=10)] = 9.0
    erase: Chance = 0.0
    repeats: Annotated[int, whole()] = 1
    # Pairs of images.
    mixup: Amount = 0.0
    cutmix: Amount = 0.0
    mix_chance: Chance = 1.0
    # The loss.
    drop_path: Share = 0.0
    label_smoothing: Chance = 0.0
    balance_classes: Annotated[bool, switch("weight rare classes up")] = False
    distillation: Annotated[str, choice(("hard", "soft"))] = "hard"
    alpha: Chance = 0.5
    temperature: Positive = 3.0

    def __post_init__(self) -> None:
        for name, option in declared(Recipe).items():
            vars(self)[name] = option.checked(f"the setting {name}", getattr(self, name))

    def changed(self, **changes: Any) -> "Recipe":
        unknown = changes.keys() - vars(self).keys()
        if unknown:
            raise ValueError(
                f"{first_few(sorted(unknown))} is not a recipe setting; choose among {first_few(vars(self), 50)}"
            )
        return replace(self, **changes)

    def in_effect(self, follows_schedule: bool, with_teacher: bool, with_adapters: bool) -> dict[str, Any]:
        """The settings that are switched on and that the run uses."""
        used = set(vars(self)) if follows_schedule else {"balance_classes"}
        if not with_teacher:
            used -= {"distillation", "alpha", "temperature"}
        if not with_adapters:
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
    "gentle": Recipe(
        epochs=4,
        batch_size=8,
        learning_rate=3e-5,
        weight_decay=0.0,
        warmup=0.15,
        clip=1.0,
        layer_decay=0.7,
        head_boost=0.0,
        crop=0.45,
        flip="auto",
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
