"""The commands that read labelled images: to train, to score and to check them."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from ..data.options import ReadOptions
from ..results.learning import Calibration, Demo, Inspection, Review, Training
from ..support.common_options import Device, Model, Overwrite, Recall, SkipUnreadable, TargetAccuracy
from ..support.options import Option, at_home, declared, part, path, switch, text
from ..training.recipe import Recipe, get_recipe
from ..training.settings import Choices, Options, RecipeChanges, Settings
from . import results
from .arguments import Arguments, command
from .shared import Data, SpeedOptions, TrainData, data_option, optional_path

if TYPE_CHECKING:
    from evaluate import Metric

logger = logging.getLogger("vitkit")
_RECIPE = Option(
    "fine-tune, gentle, quick, small-data, deit, three-augment, or a JSON file",
    "a recipe's name, a JSON file or a dict",
    lambda recipe: recipe if isinstance(recipe, dict | Recipe) else at_home(recipe),
    {"metavar": "R"},
)


@dataclass(frozen=True)
class TrainArgs(ReadOptions, Options, RecipeChanges, Choices, Arguments):
    heading = RecipeChanges.heading

    data: Annotated[Any, data_option("*")] = None
    output: Annotated[str | Path, path("the model's folder", "DIR", required=True)] = "my-model"
    _: KW_ONLY
    recipe: Annotated[str | Path | dict[str, Any] | None, _RECIPE] = None
    settings: Annotated[str | Path | None, path("repeat an earlier run; other flags change it", "run.json")] = None
    crop: Annotated[bool | None, switch("see the centre of each image, not the whole of it")] = None


@command(TrainArgs, uses_torch=False)
def train(args: TrainArgs) -> Training:
    """Turn labelled images into a Hub-ready model folder.

        result = vitkit.train("photos", output="my-model")
        print(result.accuracy)

    `data` may also be a pandas DataFrame of files and labels, a `datasets` Dataset or DatasetDict, or a list of
    (image, label) pairs. What you leave out is chosen for you, or taken from `settings`.
    """
    if args.data is None and args.settings is None and args.classes is None:
        raise ValueError("train needs DATA, such as a folder with one subfolder per class, or --classes or --settings")
    from ..repository import asking_hub_once
    from ..training import run
    from ..training.inputs import has_facts
    from ..training.records import read_record, repeated_settings

    repeated, saved = None, Settings(None)
    if args.settings:
        repeated = read_record(Path(args.settings))
        facts = repeated.get("data", {})
        saved = repeated_settings(
            repeated, lambda old: has_facts(_source(args, old), _settings_of(args, old)[0], facts)
        )
    settings, changes = _settings_of(args, saved)
    source = _source(args, settings)
    with asking_hub_once(), _encoding_on(args) as cluster:
        return run.train(source, settings, Path(args.output), args, changes, repeated, cluster)


def _encoding_on(args: TrainArgs) -> AbstractContextManager[Any]:
    if args.cluster is None:
        return nullcontext()
    from ..jobs.encoding import encoding_on

    return encoding_on(args.cluster, args.device)


def _source(args: TrainArgs, settings: Settings) -> Any:
    return settings.data if args.data is None else args.data


def _settings_of(args: TrainArgs, saved: Settings) -> tuple[Settings, dict[str, Any]]:
    """What was given, over the settings of any earlier run; and the changes to the recipe."""
    from ..data.sources import describe, is_several
    from ..training.plan import carried_over

    reading = replace(saved.reading, **part(args.given, ReadOptions))
    asked, changes = replace(saved, reading=reading, **part(args.given, Choices)), part(args.given, RecipeChanges)
    if args.data is not None:
        asked = replace(asked, data=list(map(describe, args.data)) if is_several(args.data) else describe(args.data))
    if args.crop is not None:
        asked = replace(asked, centre_crop=args.crop)
    if args.recipe is not None:
        return replace(asked, recipe=get_recipe(args.recipe)), changes
    asked, kept = carried_over(saved, asked)
    return asked, kept | changes


@dataclass(frozen=True, kw_only=True)
class DemoArgs(Arguments):
    output: Annotated[str | Path, path("", "DIR")] = "vitkit-demo"
    overwrite: Overwrite = False


@command(DemoArgs)
def demo(args: DemoArgs) -> Demo:
    """Train, save and reload a small model on bundled digits, offline."""
    from .digits import run_demo

    return run_demo(Path(args.output), args.overwrite)


@dataclass(frozen=True)
class EvaluateArgs(ReadOptions, SpeedOptions, Arguments):
    model: Model
    data: Data
    _: KW_ONLY
    split: Annotated[str | None, text("train, validation or test (default: the last of these that exists)")] = None
    report: Annotated[str | Path | None, path("also write a self-contained page", "FILE.html")] = None
    against: Annotated[str | Path | None, path("an older model to compare it with, image by image", "OLD")] = None
    train_data: TrainData = None
    overwrite: Overwrite = False
    skip_unreadable: SkipUnreadable = False


@command(EvaluateArgs)
def evaluate(args: EvaluateArgs) -> results.Evaluation:
    """Score a model on labelled images.

        print(vitkit.evaluate("my-model", "test-photos").accuracy)
        print(vitkit.evaluate("new-model", "test-photos", against="my-model").against["verdict"])

    `data` is as for `train`.
    """
    from ..data.sources import describe, load_data_for, pick_split
    from ..evaluation.comparison import Comparison, Rival
    from ..evaluation.scoring import Scored, choose_images, estimate, score, task_to_score
    from ..formats.opening import open_model
    from ..inference.classifier import Classifier
    from ..support.outputs import output_file
    from ..support.ownership import model_files

    if args.train_data is not None and args.report is None:
        raise ValueError("--train-data goes with --report FILE.html; add that, or drop it")
    models = [str(each) for each in (args.model, args.against) if each is not None]
    new, *others = classifiers = [Classifier(each, **part(args.given, SpeedOptions)) for each in models]
    if others:
        task_to_score(new)
    read = partial(load_data_for, new.config, options=args)
    images, train_data = read(args.data), None if args.train_data is None else read(args.train_data)
    source, page = describe(args.data), optional_path(args.report)
    name = pick_split(images, args.split, source)
    rival = Rival(others[0], images.splits[name], args.exact_labels) if others else None
    suffix = f" ({name})" if len(images.splits) > 1 else ""
    inputs = chain(*map(model_files, models), images.files(), train_data.files() if train_data else ())
    with output_file(page, args.overwrite, inputs) if page else nullcontext() as draft:
        sample = choose_images(classifiers, images, name, args.skip_unreadable)
        scored = score(new, sample) if new.task else estimate(new, sample)
        comparison = Comparison.of(new, scored, rival) if rival and isinstance(scored, Scored) else None
        if draft:
            from ..evaluation.report import last_name, write_report, write_values_report
            from ..evaluation.similar import similar_to_mistakes

            model, shown = last_name(models[0]), last_name(args.data) + suffix
            if isinstance(scored, Scored):
                similar = similar_to_mistakes(models[0], new, scored, name, train_data)
                mapper = open_model(models[0], as_transformers=True) if new.config.patch_blocks else None
                write_report(draft, model, shown, scored, similar, comparison, mapper)
            else:
                write_values_report(draft, model, f"They are from {shown}.", scored, sample.skipped)
    found = sample.trained_on, list(sample.skipped), scored, comparison
    if isinstance(scored, Scored):
        return results.Evaluation(
            name, source + suffix, scored.drift.is_found, *found, scores=scored.scores, output=page
        )
    return results.Evaluation(name, source + suffix, None, *found, errors=scored.errors, output=page)


def metric(**options: Any) -> "Metric":
    """The scores of `evaluate` as a module of the `evaluate` library, with no download. It takes that one's options.

    print(vitkit.metric().compute(predictions=logits, references=labels))
    """
    from ..evaluation.module import Vitkit

    return Vitkit(**options)


@dataclass(frozen=True)
class CalibrateArgs(ReadOptions, Arguments):
    model: Model
    data: Data
    _: KW_ONLY
    output: Annotated[str | Path | None, path("default: the model's own folder", "DIR")] = None
    split: Annotated[str | None, text("default: validation, or else images that the model was not trained on")] = None
    target_accuracy: TargetAccuracy = Choices.target_accuracy
    recall: Recall = None
    overwrite: Overwrite = False
    skip_unreadable: SkipUnreadable = False
    device: Device = None


@command(CalibrateArgs)
def calibrate(args: CalibrateArgs) -> Calibration:
    """Fit a model's scores, the thresholds of --abstain, and any --recall to labelled images."""
    if args.output is None and not Path(args.model).is_dir():
        raise ValueError(f"{args.model} is not a folder; for a model on the Hub, pass --output for a calibrated copy")
    from ..training.calibration import Calibrator

    options = args.split, args.target_accuracy, args.recall, args.skip_unreadable, args.device
    return Calibrator(str(args.model), args.data, args, *options).run(Path(args.output or args.model), args.overwrite)


_CLASSES_TO_GIVE = replace(
    declared(Choices)["classes"], help='such as "cat,dog"; without --unlabelled, DATA is a folder of photos to label'
)


@dataclass(frozen=True)
class ReviewArgs(ReadOptions, Arguments):
    data: Annotated[Any, data_option("*")] = None
    _: KW_ONLY
    report: Annotated[str | Path | None, path("also write a page on which to give the labels", "FILE.html")] = None
    unlabelled: Annotated[str | Path | None, path("new photos to label, the most useful first", "DIR")] = None
    classes: Annotated[Sequence[str] | None, _CLASSES_TO_GIVE] = None
    split: Annotated[str | None, text("train, validation, test or all (default: all but test)")] = None
    model: Annotated[str | Path | None, path("whose features to use (default: the backbone that train uses)", "M")] = (
        None
    )
    overwrite: Overwrite = False
    skip_unreadable: SkipUnreadable = False
    device: Device = None


@command(ReviewArgs)
def review(args: ReviewArgs) -> Review:
    """Find wrong labels, near-duplicates and outliers, and label new photos.

    for issue in vitkit.review("photos").label_issues:
        print(issue["path"], issue["label"], issue["suggested"])
    """
    from ..reviewing.run import Reviewer

    options = args.split, args.model, args.device, args.skip_unreadable
    reviewer = Reviewer(args.data, args.unlabelled, args.classes, args, *options)
    return reviewer.run(optional_path(args.report), args.overwrite)


@dataclass(frozen=True)
class InspectArgs(ReadOptions, Arguments):
    data: Data


@command(InspectArgs, uses_torch=False)
def inspect(args: InspectArgs) -> Inspection:
    """Show what train would read, and what is wrong with it."""
    from ..data.audit import audit, imbalance, warn_of_imbalance
    from ..data.measurements import describe_values
    from ..data.sources import load_data

    with _warnings_noted() as warnings:
        data = load_data(args.data, args, shows_guesses=True)
        found = audit(data)
        for warning in found.warnings:
            logger.warning(warning)
        warn_of_imbalance(data)
    return Inspection(
        layout=data.layout,
        columns=data.columns,
        classes=data.classes,
        splits={name: split.counts() for name, split in data.splits.items()},
        images={name: len(split) for name, split in data.splits.items()},
        multi_label=data.task.is_multi_label,
        imbalance=imbalance(data),
        values=describe_values(data),
        ignored=data.ignored,
        unreadable=found.unreadable,
        duplicates_across_splits=found.across_splits,
        duplicates_across_labels=found.across_labels,
        warnings=warnings,
    )


@contextmanager
def _warnings_noted() -> Iterator[list[str]]:
    noted: list[str] = []

    def note(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING:
            noted.append(record.getMessage())
        return True

    logger.addFilter(note)
    try:
        yield noted
    finally:
        logger.removeFilter(note)
