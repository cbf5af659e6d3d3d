"""What each command does. Each yields (a record for --json, lines of text) for everything that it has to say."""

import logging
import os
import shlex
import shutil
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from typing import TYPE_CHECKING, Any

from .. import api
from ..costs import model_costs
from ..presets import PRESETS
from ..task import Task
from ..text import first_few
from . import tables

if TYPE_CHECKING:
    from ..data.columns import ReadOptions

Output = Iterator[tuple[dict[str, Any], list[str]]]
logger = logging.getLogger("vitkit")


def _given(args: Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}


def _keywords(args: Namespace) -> dict[str, Any]:
    """Every flag of the command, by its name."""
    return {name: value for name, value in vars(args).items() if name not in ("command", "run", "json")}


def _reading(args: Namespace) -> "ReadOptions":
    from ..data.columns import ReadOptions

    return ReadOptions(**{field.name: getattr(args, field.name) for field in fields(ReadOptions)})


def _running(args: Namespace) -> dict[str, Any]:
    return _given(args, "device", "batch_size", "precision", "compile", "gpu_decode")


def _start_libraries() -> None:
    """Also hide transformers' bars for instant steps."""
    from transformers.utils import logging as transformers_logging

    _start_torch()
    transformers_logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))


def _start_torch() -> None:
    """This process is ours, so we may tune its allocator and its threads."""
    from ..machine import keep_freed_memory, keep_threads_to_cores

    keep_freed_memory()
    keep_threads_to_cores()


def demo(args: Namespace) -> Output:
    _start_libraries()
    from .demo import run_demo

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
    _start_libraries()
    result = api.train(**_keywords(args))
    metrics = result.metrics
    if metrics:  # Of several processes, only the first has any.
        advice = [*_what_to_review(args, metrics), *_what_may_do_better(args, metrics)]
        yield metrics, [*tables.training(metrics, args.output), *advice]


def _what_to_review(args: Namespace, metrics: dict[str, Any]) -> list[str]:
    from ..training.plan import DEFAULT_MODEL

    if "doubtful_labels" not in metrics or args.data is None:
        return []
    words = [_program(), "review", args.data, *_flags(args, "skip_unreadable"), "--report", "review.html"]
    if metrics["method"] == "head" and (metrics["model"] != DEFAULT_MODEL or args.crop or args.image_size):
        words += ["--model", str(args.output)]  # Its features are in the cache.
    doubtful = f"{metrics['doubtful_labels']} of {metrics['count']} labels look doubtful"
    return [f"{doubtful}. To check the labels:", f"  {shlex.join(words)}"]


def _what_may_do_better(args: Namespace, metrics: dict[str, Any]) -> list[str]:
    if args.time_limit or args.data is None or args.classes or args.teacher or metrics["method"] != "head":
        return []
    flags = _flags(args, "skip_unreadable", "balance_classes", "crop", "target_accuracy")
    words = [_program(), "train", args.data, *flags, "--output", str(args.output), "--overwrite", "--time-limit", "10"]
    return ["More time may give a better model:", f"  {shlex.join(words)}"]


def _flags(args: Namespace, *others: str) -> Iterator[str]:
    """Those that were given for reading the data, and of the others."""
    for name in *(field.name for field in fields(_reading(args))), *others:
        value, flag = getattr(args, name), f"--{name.replace('_', '-')}"
        if value:
            yield flag if value is True else f"{flag}={value}"


def _program() -> str:
    return os.environ.get("VITKIT_COMMAND", "vitkit")  # ./run, in a checkout


def evaluate(args: Namespace) -> Output:
    _start_libraries()
    result = api.evaluate(**_keywords(args))
    scores = result.metrics
    lines = [*tables.per_class(scores), "", f"{scores['data']}: {tables.headline(scores)}", *tables.abstention(scores)]
    if result.output:
        lines.append(f"Wrote {result.output}")
    yield scores, lines


def predict(args: Namespace) -> Output:
    from ..answers import SOME_UNREADABLE, as_record
    from ..data.files import expand_folders
    from ..formats.plain_loading import read_plain
    from ..inference.classifier import Classifier
    from ..inference.sorting import Sorter
    from .prediction_table import prediction_table

    if args.link and not args.sort_into:
        raise ValueError("--link goes with --sort-into DIR; add that, or drop it")
    if read_plain(args.model):
        _start_torch()  # transformers takes longer to import than all the rest.
    else:
        _start_libraries()
    ignored: dict[str, str] = {}
    failures = 0
    with prediction_table(args.csv, args.overwrite, args.model, args.paths, args.abstain) as add_row:
        classifier = Classifier(args.model, **_running(args))
        files = expand_folders(args.paths, ignored)
        sorter = Sorter(args.sort_into, classifier, args.link) if args.sort_into else None
        if sorter:
            files = sorter.not_yet_sorted(files)
        for path, answer in classifier.stream(files, len(classifier.labels) if sorter else args.top_k, args.abstain):
            record = as_record(path, answer)
            if "error" in record:
                failures += 1
            elif sorter:
                record["sorted_to"] = sorter.place(record)
                del record["predictions"][args.top_k :]
            add_row(record)
            yield record, [tables.prediction(record)]
    if sorter:
        logger.info(sorter.summary())
    if ignored:
        logger.info(f"passed over what is not an image: {first_few(ignored, 3)}")
    if failures:
        raise ValueError(SOME_UNREADABLE.format(failures))


def review(args: Namespace) -> Output:
    _start_libraries()
    result = api.review(**_keywords(args))
    ending = f"Open {result.output} to correct them." if result.output else "--report FILE.html shows the pictures."
    yield result.metrics, [*tables.review(result.metrics), "", ending]


def serve(args: Namespace) -> Output:
    _start_libraries()
    from ..serving.server import serving, wait_for_interrupt

    with serving(args.model, args.host, args.port, args.device) as url:
        yield {"url": url}, [f"Serving {args.model} at {url}; Ctrl+C stops it"]
        wait_for_interrupt()


def inspect(args: Namespace) -> Output:
    from ..data.audit import audit, imbalance
    from ..data.sources import load_data

    with _warnings_noted() as warnings:
        data = load_data(args.data, _reading(args))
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


def tokens(args: Namespace) -> Output:
    if args.model not in PRESETS:
        raise ValueError(f"--model {args.model} is not a preset; choose among {first_few(PRESETS, 99)}")
    preset = PRESETS[args.model]
    width = args.embed_dim or preset["hidden_size"]
    costs = model_costs(
        args.image_size or (preset["image_size"],) * 2,
        args.patch_size or preset["patch_size"],
        args.channels,
        width,
        args.layers or preset["num_hidden_layers"],
        width * preset["intermediate_size"] // preset["hidden_size"],
        args.classes,
        preset["use_distillation_token"],
    )
    costs |= {"context_tokens": args.frames * costs["num_patches"]} if args.frames > 1 else {}
    yield costs, tables.costs(costs)


def explain(args: Namespace) -> Output:
    _start_libraries()
    from ..evaluation.explanation import write_explanation

    result = write_explanation(
        args.model, args.image, args.output, args.method, args.label, args.overwrite, args.device
    )
    yield result, [f"{result['label']} {result['score']:.3f}", f"Wrote {args.output}"]


def embed(args: Namespace) -> Output:
    _start_libraries()
    from ..inference.embedding import write_embeddings

    result = write_embeddings(args.model, args.paths, args.output, args.overwrite, **_running(args))
    yield result, [f"Wrote {result['count']} vectors of {result['width']} numbers to {args.output}"]
    if result["unreadable"]:
        raise ValueError(f"{len(result['unreadable'])} files could not be read, and have no vector; see above")


def optimize(args: Namespace) -> Output:
    _start_libraries()
    from ..optimization import search
    from ..optimization.judges import Wish

    wish = Wish(args.data, _reading(args), args.split, args.max_images, args.seed)
    result = search.optimize(args.model, wish, args.max_drop, args.output, args.device, args.overwrite)
    yield result, tables.optimization(result)


def export(args: Namespace) -> Output:
    _start_libraries()
    from ..formats.exporting import export_model

    difference = export_model(args.model, args.format, args.output, args.overwrite)
    result = {"format": args.format, "output": str(args.output), "max_logit_difference": difference}
    yield result, [f"Wrote {args.output}; in {args.format} its logits differ from ours by at most {difference:.1e}"]


def push(args: Namespace) -> Output:
    _start_libraries()
    from ..formats import registration  # noqa: F401  (so that an export loads too)
    from ..hub import publishing
    from ..serving.space import prepare_space, push_space

    space = prepare_space(args.folder, args.repo, args.private) if args.space else None  # before any upload
    urls = {"url": publishing.push(args.folder, args.repo, args.private)}
    if space:
        urls["space_url"] = push_space(args.folder, space)
    yield urls, [f"Pushed to {url}" for url in urls.values()]


def refresh(args: Namespace) -> Output:
    _start_libraries()
    from ..hub.refresh import refresh

    folders = [str(folder) for folder in refresh(args.folder)]
    yield {"refreshed": folders}, [f"Refreshed the code of {folder}" for folder in folders]


def cache(args: Namespace) -> Output:
    from ..data.archives import archives_folder
    from ..inference import cache as features

    if args.clear:
        features.clear()
        shutil.rmtree(archives_folder(), ignore_errors=True)
    unpacked = sum(file.stat().st_size for file in archives_folder().rglob("*") if file.is_file())
    sizes = [status.st_size for _, status in features.stored_files()]
    folder, limit = features.features_folder(), features.size_limit()
    lines = [
        f"{len(sizes)} encoded images, {sum(sizes) / 2**30:.2f} of {limit / 2**30:.2f} GiB, in {folder}",
        f"{unpacked / 2**30:.2f} GiB of unpacked archives, in {archives_folder()}",
        f"VITKIT_CACHE moves the folder, and {features.LIMIT_VARIABLE} sets the limit",
    ]
    encoded = {"folder": str(folder), "images": len(sizes), "bytes": sum(sizes), "limit_bytes": limit}
    yield encoded | {"archive_bytes": unpacked}, lines
