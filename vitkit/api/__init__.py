"""The whole job in Python. The commands parse their flags, call these, and print.

Each function imports what it needs when it is called, so that `vitkit --help` needs no torch.
"""

import csv
import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..architecture import Task
from ..support.global_state import global_state_kept
from ..support.text import clean_label
from .results import Result, Review

if TYPE_CHECKING:
    from evaluate import Metric


def train(
    data: Any = None,
    output: str | Path = "my-model",
    *,
    # What to train
    time_limit: float | None = None,
    classes: str | Sequence[str] | None = None,
    crop: bool | None = None,
    model: str | Path | None = None,
    method: str | None = None,
    teacher: str | Path | None = None,
    unlabelled: str | Path | None = None,
    image_size: int | Sequence[int] | None = None,
    channels: int | None = None,
    bit_depth: int | None = None,
    skip_unreadable: bool = False,
    # How to train
    recipe: str | Path | dict[str, Any] | None = None,
    settings: str | Path | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    distillation: str | None = None,
    flip: bool | None = None,
    balance_classes: bool | None = None,
    seed: int | None = None,
    target_accuracy: float | None = None,
    # The run
    overwrite: bool = False,
    resume: bool = False,
    push_to_hub: str | None = None,
    private: bool | None = None,
    report_to: str | Sequence[str] = (),
    device: str | None = None,
    device_batch_size: int | None = None,
    cache_gib: float = 1.0,
    compile: bool | None = None,
    allow_pickle: bool = False,
    # Reading the data
    image_column: str | None = None,
    label_column: str | None = None,
    split_column: str | None = None,
    label_separator: str | None = None,
    group_column: str | None = None,
    layout: str | None = None,
    encoding: str | None = None,
    image_folder: str | Path | None = None,
    exact_labels: bool = False,
    stream: bool = False,
    # The command's other spellings
    lr: float | None = None,
    no_flip: bool = False,
    unlabeled: str | Path | None = None,
) -> Result:
    """Turn labelled images into a model folder, as `vitkit train` does. Its flags are the keywords here.

        result = vitkit.train("photos", output="my-model")
        print(result.accuracy)

    `data` is a folder, a manifest, Parquet files or a Hub id; or a pandas DataFrame of files and labels, a `datasets`
    Dataset or DatasetDict, or a list of (image, label) pairs. What is left as None is chosen for you, or taken from
    `settings`, an earlier run.json; the seed is then 0.
    """
    started = time.monotonic()
    if data is None and settings is None and classes is None:
        raise ValueError("train needs DATA, such as a folder with one subfolder per class, or --classes or --settings")
    with global_state_kept(), _flags_as_keywords():
        from ..data.sources import describe
        from ..training import run
        from ..training.plan import carried_over
        from ..training.recipe import get_recipe
        from ..training.records import read_settings
        from ..training.settings import Options, Settings

        saved = read_settings(Path(settings).expanduser()) if settings else Settings(None)
        reading = _given(
            image_column=image_column,
            label_column=label_column,
            split_column=split_column,
            label_separator=label_separator,
            group_column=group_column,
            layout=layout,
            encoding=encoding,
            image_folder=_at_home(image_folder),
            exact_labels=exact_labels or None,
            stream=stream or None,
        )
        asked = _given(
            data=None if data is None else describe(data),
            reading=replace(saved.reading, **reading),
            skip_unreadable=skip_unreadable or None,
            unlabelled=_at_home(unlabelled or unlabeled),
            model=_at_home(model),
            teacher=_at_home(teacher),
            method=method,
            image_size=_sides(image_size),
            channels=channels,
            bit_depth=bit_depth,
            seed=seed,
            target_accuracy=target_accuracy,
            centre_crop=crop,
            classes=_names(classes),
        )
        changes = _given(
            epochs=epochs,
            batch_size=batch_size,
            learning_rate=lr if learning_rate is None else learning_rate,
            distillation=distillation,
            flip=False if no_flip else flip,
            balance_classes=balance_classes,
        )
        if recipe is None:
            chosen, kept = carried_over(saved, replace(saved, **asked))
        else:
            chosen, kept = replace(saved, **asked, recipe=get_recipe(recipe)), {}
        options = Options(
            resume=resume,
            overwrite=overwrite,
            push_to_hub=push_to_hub,
            private=private,
            device=device,
            device_batch_size=device_batch_size,
            cache_gib=cache_gib,
            report_to=[report_to] if isinstance(report_to, str) else report_to,
            compile=compile,
            allow_pickle=allow_pickle,
            time_limit=time_limit,
            started=started,
        )
        folder = Path(output).expanduser()
        metrics = run.train(chosen.data if data is None else data, chosen, folder, options, kept | changes)
    return Result(metrics, folder)


def evaluate(
    model: str | Path,
    data: Any,
    *,
    split: str | None = None,
    report: str | Path | None = None,
    overwrite: bool = False,
    skip_unreadable: bool = False,
    # Speed
    device: str | None = None,
    batch_size: int | None = None,
    precision: str | None = None,
    compile: bool = False,
    gpu_decode: bool = False,
    # Reading the data
    image_column: str | None = None,
    label_column: str | None = None,
    split_column: str | None = None,
    label_separator: str | None = None,
    group_column: str | None = None,
    layout: str | None = None,
    encoding: str | None = None,
    image_folder: str | Path | None = None,
    exact_labels: bool = False,
    stream: bool = False,
) -> Result:
    """Score a model on labelled images, as `vitkit evaluate` does. `data` is as for `train`.

    print(vitkit.evaluate("my-model", "test-photos").accuracy)
    """
    with global_state_kept(), _flags_as_keywords():
        from ..data.options import ReadOptions
        from ..data.sources import describe, load_data, pick_split
        from ..evaluation.scoring import score
        from ..inference.classifier import Classifier
        from ..support.outputs import output_file
        from ..support.ownership import model_files

        reading = ReadOptions(
            image_column=image_column,
            label_column=label_column,
            split_column=split_column,
            label_separator=label_separator,
            group_column=group_column,
            layout=layout,
            encoding=encoding,
            image_folder=_at_home(image_folder),
            exact_labels=exact_labels,
            stream=stream,
        )
        model = str(_at_home(model))
        classifier = Classifier(
            model, device=device, batch_size=batch_size, precision=precision, compile=compile, gpu_decode=gpu_decode
        )
        images = load_data(data, reading, classifier.labels, multi_label=classifier.task is Task.MULTI_LABEL)
        source = describe(data)
        name = pick_split(images, split, source)
        scope = f"{source} ({name})" if len(images.splits) > 1 else source
        page = Path(report).expanduser() if report else None
        inputs = chain(model_files(model), images.files())
        with output_file(page, overwrite, inputs) if page else nullcontext() as draft:
            scored = score(classifier, images.splits[name], skip_unreadable)
            if draft:
                from ..evaluation.report import write_report

                write_report(draft, scored, str(model), scope)
        metrics = scored.summary() | {"split": name, "data": scope, "skipped": list(scored.skipped)}
    return Result(metrics, page)


def review(
    data: Any,
    *,
    report: str | Path | None = None,
    overwrite: bool = False,
    split: str | None = None,
    model: str | Path | None = None,
    skip_unreadable: bool = False,
    device: str | None = None,
    # Reading the data
    image_column: str | None = None,
    label_column: str | None = None,
    split_column: str | None = None,
    label_separator: str | None = None,
    group_column: str | None = None,
    layout: str | None = None,
    encoding: str | None = None,
    image_folder: str | Path | None = None,
    exact_labels: bool = False,
    stream: bool = False,
) -> Review:
    """Find wrong labels, near-duplicates and outliers, as `vitkit review` does. `data` is as for `train`.

    for issue in vitkit.review("photos").label_issues:
        print(issue["path"], issue["label"], issue["suggested"])
    """
    with global_state_kept(), _flags_as_keywords():
        from ..data.options import ReadOptions
        from ..data.sources import describe, load_data
        from ..reviewing.findings import examine
        from ..reviewing.page import write_page
        from ..support.outputs import output_file

        reading = ReadOptions(
            image_column=image_column,
            label_column=label_column,
            split_column=split_column,
            label_separator=label_separator,
            group_column=group_column,
            layout=layout,
            encoding=encoding,
            image_folder=_at_home(image_folder),
            exact_labels=exact_labels,
            stream=stream,
        )
        images, source = load_data(data, reading), describe(data)
        page = Path(report).expanduser() if report else None
        with output_file(page, overwrite, images.files()) if page else nullcontext() as draft:
            findings = examine(images, source, split, _at_home(model), device, skip_unreadable)
            if draft:
                write_page(draft, findings, source, group_column)
    return Review(findings.record(), page)


def metric(**options: Any) -> "Metric":
    """The scores of `evaluate` as a module of the `evaluate` library, with no download. It takes that one's options.

    print(vitkit.metric().compute(predictions=logits, references=labels))
    """
    from ..evaluation.module import Vitkit

    return Vitkit(**options)


def _given(**values: Any) -> dict[str, Any]:
    """Those that are not None, with paths as text."""
    given = {name: value for name, value in values.items() if value is not None}
    return {name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in given.items()}


def _at_home(path: str | Path | None) -> str | None:
    """With ~ expanded. A Hub id stays as it is."""
    from ..repository import expanded

    return expanded(path) if path else None


def _names(classes: str | Sequence[str] | None) -> list[str] | None:
    """Text is read as a line of CSV, so a name that holds a comma goes in double quotes."""
    if isinstance(classes, str):
        classes = next(csv.reader([classes.replace("\n", ",")], skipinitialspace=True), [])
    return None if classes is None else [clean_label(name) for name in classes]


def _sides(size: int | Sequence[int] | None) -> list[int] | None:
    if size is None:
        return None
    return [size, size] if isinstance(size, int) else list(size)


@contextmanager
def _flags_as_keywords() -> Iterator[None]:
    """Messages name their cure by its flag. A note, which the command does not print, gives the keyword."""
    try:
        yield
    except (ValueError, OSError) as error:
        for flag in dict.fromkeys(re.findall(r" --([a-z][a-z-]+)\b", str(error))):
            error.add_note(f"In Python, --{flag} is the keyword {flag.replace('-', '_')}=")
        raise
