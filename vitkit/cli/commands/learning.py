"""The commands that read labelled images: to train, to score and to check them."""

import logging
import os
import shlex
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

from ... import api
from ...architecture import Task
from .. import tables
from .common import Output, keywords, read_options, start_libraries

logger = logging.getLogger("vitkit")


def demo(args: Namespace) -> Output:
    start_libraries()
    from ..demo import run_demo

    result = run_demo(args.output, args.overwrite)
    model, example = shlex.quote(result["output"]), shlex.quote(result["example"])
    program = _program()
    lines = [
        f"Held-out digits: {tables.accuracy(result)}",
        f"That is {model}, as reloaded by AutoModelForImageClassification.",
        "Try next:",
        f"  {program} predict {model} {example}",
        f"  {program} explain {model} {example} --output heat-map.png",
        f"  {program} train photos/ --output my-model    # one subfolder per class",
    ]
    yield result, lines


def train(args: Namespace) -> Output:
    start_libraries()
    result = api.train(**keywords(args))
    metrics = result.metrics
    if metrics:  # Of several processes, only the first has any.
        advice = [*_what_to_review(args, metrics), *_what_may_do_better(args, metrics)]
        yield metrics, [*tables.training(metrics, args.output), *advice]


def _what_to_review(args: Namespace, metrics: dict[str, Any]) -> list[str]:
    from ...features.backbones import default_backbone

    if "doubtful_labels" not in metrics or args.data is None:
        return []
    words = [_program(), "review", args.data, *_flags(args, "skip_unreadable", "device"), "--report", "review.html"]
    if metrics["method"] == "head" and (metrics["model"] != default_backbone() or args.crop or args.image_size):
        words += ["--model", str(args.output)]  # Its features are in the cache.
    doubtful = f"{metrics['doubtful_labels']} of {metrics['count']} labels look doubtful"
    return [f"{doubtful}. To check the labels:", f"  {shlex.join(words)}"]


def _what_may_do_better(args: Namespace, metrics: dict[str, Any]) -> list[str]:
    """The command as it was typed, with a time limit."""
    has_schedule = any(
        (args.settings, args.recipe, args.epochs, args.batch_size, args.learning_rate, args.distillation)
    )
    if args.time_limit or has_schedule or args.classes or args.teacher or metrics["method"] != "head":
        return []
    typed = [word for word in args.typed if word not in ("--overwrite", "--resume")]
    end = typed.index("--") if "--" in typed else len(typed)
    words = [_program(), *typed[:end], "--overwrite", "--time-limit", "10", *typed[end:]]
    return ["More time may give a better model:", f"  {shlex.join(words)}"]


def _flags(args: Namespace, *others: str) -> Iterator[str]:
    """Those that were given for reading the data, and of the others."""
    for name in *(field.name for field in fields(read_options(args))), *others:
        value, flag = getattr(args, name), f"--{name.replace('_', '-')}"
        if value:
            yield flag if value is True else f"{flag}={value}"


def _program() -> str:
    return os.environ.get("VITKIT_COMMAND", "vitkit")  # ./run, in a checkout


def evaluate(args: Namespace) -> Output:
    start_libraries()
    result = api.evaluate(**keywords(args))
    scores = result.metrics
    lines = [*tables.per_class(scores), "", f"{scores['data']}: {tables.headline(scores)}", *tables.abstention(scores)]
    if result.output:
        lines.append(f"Wrote {result.output}")
    yield scores, lines


def calibrate(args: Namespace) -> Output:
    start_libraries()
    from ...training.calibration import Calibration

    if args.output is None and not Path(args.model).is_dir():
        raise ValueError(f"{args.model} is not a folder; for a model on the Hub, pass --output for a calibrated copy")
    options = args.split, args.target_accuracy, args.skip_unreadable, args.device
    calibration = Calibration(args.model, args.data, read_options(args), *options)
    result = calibration.run(args.output or Path(args.model), args.overwrite)
    errors = f"{result['calibration_error_before']:.1%} to {result['calibration_error']:.1%}"
    lines = [
        f"Answers as before: {tables.accuracy(result)}",
        f"Temperature {result['temperature']:.2f}, which takes the calibration error from {errors}",
        *tables.abstention(result),
        f"Saved in {result['output']}",
    ]
    yield result, lines


def review(args: Namespace) -> Output:
    start_libraries()
    result = api.review(**keywords(args))
    ending = f"Open {result.output} to correct them." if result.output else "--report FILE.html shows the pictures."
    yield result.metrics, [*tables.review(result.metrics), "", ending]


def inspect(args: Namespace) -> Output:
    from ...data.audit import audit, imbalance
    from ...data.sources import load_data

    with _warnings_noted() as warnings:
        data = load_data(args.data, read_options(args), shows_guesses=True)
        found = audit(data)
        for warning in found.warnings:
            logger.warning(warning)
    result = {
        "layout": data.layout,
        "columns": data.columns,
        "classes": data.classes,
        "splits": {name: split.counts() for name, split in data.splits.items()},
        "images": {name: len(split) for name, split in data.splits.items()},
        "multi_label": data.task is Task.MULTI_LABEL,
        "imbalance": imbalance(data),
        "ignored": data.ignored,
        "unreadable": found.unreadable,
        "duplicates_across_splits": found.across_splits,
        "duplicates_across_labels": found.across_labels,
        "warnings": warnings,
    }
    yield result, tables.inspection(result)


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
