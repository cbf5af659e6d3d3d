"""What a run is asked to do, and how. Each option here is a flag of `vitkit train`, and a keyword in Python."""

import csv
import json
import time
from argparse import BooleanOptionalAction
from collections import Counter
from collections.abc import Sequence
from dataclasses import KW_ONLY, asdict, dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

from ..data.options import ReadOptions
from ..features.backbones import SMALL_ADVANTAGE, default_backbone, small_backbone
from ..features.views import VIEWS
from ..support.common_options import Device, ImageSize, Overwrite, Private, Recall, Seed, SkipUnreadable, TargetAccuracy
from ..support.options import Option, checked, choice, declared, flag_of, number, path, switch, text, whole
from ..support.text import clean_label, first_few
from .recipe import Recipe, get_recipe

# Each method, and its file in methods/
METHODS = {"head": "head", "blocks": "blocks", "lora": "lora", "full": "fine_tune"}
METHODS |= {"zero-shot": "zero_shot", "patches": "patches"}
# Each setting that only a search sets, and its key in run.json
SEARCHED = {"views": "views", "uses_names": "names", "most_images": "most_images", "folds": "folds"}


def _class_names(classes: str | Sequence[str]) -> list[str] | None:
    """Text is read as a line of CSV, so a name that holds a comma goes in double quotes."""
    if isinstance(classes, str):
        classes = next(csv.reader([classes.replace("\n", ",")], skipinitialspace=True), [])
    names = [clean_label(name) for name in classes]
    return names if len(names) > 1 and all(names) else None


_CLASSES = Option(
    'such as "cat,dog": a classifier from names alone, which DATA can refine',
    'two or more names, and none blank, such as "cat,dog"',
    _class_names,
    {"metavar": "NAMES"},
)
_NORMAL = Option(
    "find defects: learn what this class's images are like, from those alone if there are no others",
    "the name of a class",
    lambda name: clean_label(name) or None,
    {"metavar": "CLASS"},
)
_MODEL = path(
    f"the folder or Hub id to start from (default: {default_backbone()}). {small_backbone()} is {SMALL_ADVANTAGE}, "
    "and is the default with --teacher or --normal. A preset, such as deit-small, trains from scratch",
    "MODEL",
)
_EPOCHS = replace(
    declared(Recipe)["epochs"],
    help="fine-tune for N passes over the images. Unless --method is given, this trains the backbone too, in place of "
    "only a head, which takes far longer",
)
_PAD = switch("keep proportions, between black bars (default: if they may matter)", action=BooleanOptionalAction)
_LOGGERS = Option(
    "tensorboard, wandb, mlflow, ...",
    "one or more loggers' names",
    lambda names: [names] if isinstance(names, str) else list(names),
    {"metavar": "LOGGER", "action": "append"},
)


@dataclass(frozen=True, kw_only=True)
class Choices:
    """The user's settings. run.json records them, and `--settings` repeats them. None leaves the choice to `plan`."""

    heading = "what to train (chosen for the data and hardware by default)"

    classes: Annotated[Sequence[str] | None, _CLASSES] = None
    normal: Annotated[str | None, _NORMAL] = None
    recall: Recall = None
    model: Annotated[str | Path | None, _MODEL] = None
    method: Annotated[str, choice(("auto", *METHODS), "which weights learn")] = "auto"
    teacher: Annotated[str | Path | None, path("any image classifier to learn from: a folder or Hub id", "T")] = None
    unlabelled: Annotated[str | Path | None, path("new photos to adapt to, or for a teacher to label", "DIR")] = None
    image_size: ImageSize = None
    pad: Annotated[bool | None, _PAD] = None
    channels: Annotated[int | None, choice((1, 3))] = None
    bit_depth: Annotated[int | None, whole("how many bits 16-bit files use, such as 12", 8, 16)] = None
    skip_unreadable: SkipUnreadable = False
    seed: Seed = 0
    target_accuracy: TargetAccuracy = 0.95


@dataclass(frozen=True)
class Settings(Choices):
    """Everything that decides a run's weights.

    A run.json that lacks a field was made before it existed, and gets its default; see `records.migrated`.
    """

    data: str | list[str] | None
    _: KW_ONLY
    reading: ReadOptions = field(default_factory=ReadOptions)
    recipe: Recipe | None = None
    centre_crop: bool | None = None  # the backbone's own preprocessing, in place of the whole image
    groups_near_duplicates: bool = True  # The first releases kept only identical files together.
    finds_groups: bool = True  # Earlier ones grouped only by --group-column, and scored every validation image.
    bicubic_positions: bool = False  # Earlier ones resized even a table with outliers that way.
    # No flag sets these; the search of a time limit does.
    views: tuple[str, ...] = ("whole",)  # of each training image
    uses_names: bool = False  # of the classes, as the head's prior
    most_images: int | None = None
    folds: int | None = None  # on which tuning is scored

    def __post_init__(self) -> None:
        checked(Choices, vars(self), flag_of)  # A run.json may have been edited.
        if self.pad and self.centre_crop:
            raise ValueError("--pad keeps the whole image, and --crop cuts it; drop --crop, or pass --no-pad")
        counts = Counter(name.casefold() for name in self.classes or ())
        if repeated := [name for name, count in counts.items() if count > 1]:
            raise ValueError(f"--classes names {first_few(repeated)} more than once; give each name once")
        if self.views[:1] != ("whole",) or not set(self.views) <= set(VIEWS):
            raise ValueError(f"views is {list(self.views)!r}; it must start with 'whole', and choose among {VIEWS}")

    def changed(self, **changes: Any) -> "Settings":
        return replace(self, **changes)

    def record(self) -> dict[str, Any]:
        """Under the keys of run.json."""
        saved = json.loads(json.dumps(asdict(self)))  # Tuples become lists.
        saved["finds_occasions"] = saved.pop("finds_groups")
        return saved | {"effort": {key: saved.pop(name) for name, key in SEARCHED.items()}}

    @classmethod
    def of_record(cls, record: dict[str, Any]) -> "Settings":
        saved = dict(record)
        searched = saved.pop("effort", {})  # Format 1 has its keys among the others.
        saved |= {name: searched[key] for name, key in SEARCHED.items() if key in searched}
        saved["finds_groups"], saved["views"] = saved.pop("finds_occasions"), tuple(saved.get("views", cls.views))
        saved["reading"], saved["recipe"] = ReadOptions(**saved["reading"]), get_recipe(saved["recipe"])
        return cls(**saved)


@dataclass(frozen=True, kw_only=True)
class RecipeChanges:
    """The settings of a recipe that have a flag."""

    heading = "how to train"

    epochs: Annotated[int | None, _EPOCHS] = None
    batch_size: Annotated[int | None, declared(Recipe)["batch_size"]] = None
    learning_rate: Annotated[float | None, declared(Recipe)["learning_rate"]] = None
    distillation: Annotated[str | None, declared(Recipe)["distillation"]] = None
    balance_classes: Annotated[bool | None, declared(Recipe)["balance_classes"]] = None
    flip: Annotated[
        bool | None, switch("mirror images (default: if the data shows it harmless)", action=BooleanOptionalAction)
    ] = None


@dataclass(frozen=True, kw_only=True)
class Options:
    """How a run is carried out. Given the settings, none of this changes its weights beyond rounding."""

    heading = "the run"

    time_limit: Annotated[  # The settings that it finds are what is recorded.
        float | None, number("search for the most accurate model in this time", "MINUTES", "minutes", above=0)
    ] = None
    resume: Annotated[bool, switch("continue from the last whole checkpoint")] = False
    overwrite: Overwrite = False
    push_to_hub: Annotated[str | None, text("also share it on the Hub, as your-name/model-name", "REPO")] = None
    private: Private = None  # None is public, unless the base model is private or gated.
    report_to: Annotated[Sequence[str], _LOGGERS] = ()
    device: Device = None
    cluster: Annotated[str | None, text("of a Ray cluster to encode on; local starts one here", "ADDRESS")] = None
    device_batch_size: Annotated[int | None, whole("most images in memory at once; the rest accumulates")] = None
    cache_gib: Annotated[float, number("memory for decoded images")] = 1
    compile: Annotated[
        bool | None, switch("pays for long runs on CUDA (default: off)", action=BooleanOptionalAction)
    ] = None
    allow_pickle: Annotated[bool, switch("accept a model or teacher that has only pytorch_model.bin")] = False
    started: float = field(default_factory=lambda: time.monotonic(), init=False)
