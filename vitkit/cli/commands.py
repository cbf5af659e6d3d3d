"""What each command does. Each yields (a record for --json, lines of text) for everything that it has to say."""

import csv
import logging
import os
import shlex
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import fields, replace
from typing import TYPE_CHECKING, Any

from ..costs import model_costs
from ..presets import PRESETS
from ..text import csv_cell, some
from . import tables

if TYPE_CHECKING:
    from ..data.columns import ReadOptions

Output = Iterator[tuple[dict[str, Any], list[str]]]
logger = logging.getLogger("vitkit")


def _given(args: Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}


def _reading(args: Namespace, base: "ReadOptions | None" = None) -> "ReadOptions":
    from ..data.columns import ReadOptions

    names = [field.name for field in fields(ReadOptions) if getattr(args, field.name)]
    return replace(base or ReadOptions(), **_given(args, *names))


def _running(args: Namespace) -> dict[str, Any]:
    return _given(args, "device", "batch_size", "precision", "compile", "gpu_decode")


def _start_libraries() -> None:
    """Hide transformers' bars for instant steps, and tune the allocator, since this process is ours."""
    from transformers.utils import logging as transformers_logging

    from ..machine import keep_freed_memory

    keep_freed_memory()
    transformers_logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))


def demo(args: Namespace) -> Output:
    _start_libraries()
    from .demo import run_demo

    result = run_demo(args.output, args.overwrite)
    model, example = shlex.quote(result["output"]), shlex.quote(result["example"])
    program = os.environ.get("VITKIT_COMMAND", "vitkit")  # ./run, in a checkout
    lines = [
        f"Accuracy {result['accuracy']:.1%} on {result['count']} held-out digits, "
        f"from {model} as reloaded by AutoModelForImageClassification.",
        "Try next:",
        f"  {program} predict {model} {example}",
        f"  {program} explain {model} {example} --output heat-map.png",
        f"  {program} train photos/ --output my-model    # one subfolder per class",
    ]
    yield result, lines


def train(args: Namespace) -> Output:
    if args.data is None and args.settings is None:
        raise ValueError("train needs DATA, such as a folder with one subfolder per class, or --settings")
    _start_libraries()
    from ..training import run
    from ..training.recipe import get_recipe
    from ..training.settings import Settings

    settings = Settings.from_file(args.settings) if args.settings else Settings(args.data)
    settings = replace(
        settings,
        **_given(args, "data", "model", "method", "teacher", "unlabelled", "image_size", "channels", "seed"),
        reading=_reading(args, settings.reading),
        skip_unreadable=args.skip_unreadable or settings.skip_unreadable,
        recipe=get_recipe(args.recipe) if args.recipe else settings.recipe,
    )
    how = _given(args, *(field.name for field in fields(run.Options) if field.name != "cache_bytes"))
    changes = _given(args, "epochs", "batch_size", "learning_rate", "distillation", "flip", "balance_classes")
    if result := run.train(settings, args.output, run.Options(**how, cache_bytes=int(args.cache_gib * 2**30)), changes):
        pushed = f" and pushed to {result['url']}" if "url" in result else ""
        yield result, [f"Validation: {tables.headline(result)}", f"Saved in {args.output}{pushed}"]


def evaluate(args: Namespace) -> Output:
    _start_libraries()
    from ..data.sources import load_data, pick_split
    from ..evaluation.scoring import score
    from ..inference.classifier import Classifier
    from ..outputs import require_new_file

    if args.report:
        require_new_file(args.report, args.overwrite)
    data = load_data(args.data, _reading(args))
    name, classifier = pick_split(data, args.split, args.data), Classifier(args.model, **_running(args))
    scored = score(classifier, data.splits[name], args.skip_unreadable)
    result = scored.tally.summary() | {"split": name, "skipped": list(scored.skipped)}
    scope = f"{args.data} ({name})" if len(data.splits) > 1 else args.data
    lines = [*tables.per_class(result), "", f"{scope}: {tables.headline(result)}"]
    if args.report:
        from ..evaluation.report import write_report

        write_report(args.report, scored, args.model, scope)
        lines.append(f"Wrote {args.report}")
    yield result, lines


def predict(args: Namespace) -> Output:
    _start_libraries()
    from ..data.files import expand_folders
    from ..inference.classifier import Classifier
    from ..outputs import require_new_file, staged_file

    if args.csv:
        require_new_file(args.csv, args.overwrite)
    classifier, failures, ignored = Classifier(args.model, **_running(args)), 0, dict[str, str]()
    with ExitStack() as stack:
        if args.csv:
            draft = stack.enter_context(staged_file(args.csv))
            table = csv.writer(stack.enter_context(draft.open("w", -1, "utf-8-sig", "backslashreplace", newline="")))
            table.writerow(["path", "rank", "label", "score", "error"])
        for path, answer in classifier.stream(expand_folders(args.paths, ignored), args.top_k):
            if isinstance(answer, Exception):
                failures += 1
                fault = str(answer).removeprefix(f"{path}: ")
                rows = [["", "", "", csv_cell(fault)]]
                yield {"path": path, "error": fault}, [f"{path}: error: {fault}"]
            else:
                rows = [
                    [str(i + 1), csv_cell(each["label"]), f"{each['score']:.6g}", ""] for i, each in enumerate(answer)
                ]
                said = "; ".join(f"{each['label']} {each['score']:.3f}" for each in answer)
                yield {"path": path, "predictions": answer}, [f"{path}: {said}"]
            if args.csv:
                table.writerows([csv_cell(path), *row] for row in rows)
    if ignored:
        logger.info(f"passed over what is not an image: {some(ignored, 3)}")
    if failures:
        raise ValueError(f"{failures} of the files could not be read; each is reported on its own line")


def inspect(args: Namespace) -> Output:
    from ..data.audit import audit, imbalance
    from ..data.sources import load_data

    data = load_data(args.data, _reading(args))
    found = audit(data)
    for warning in found.warnings:
        logger.warning(warning)
    result = {
        "classes": data.classes,
        "splits": {name: split.counts() for name, split in data.splits.items()},
        "images": {name: len(split) for name, split in data.splits.items()},
        "multi_label": data.multi_label,
        "imbalance": imbalance(data),
        "ignored": data.ignored,
        "unreadable": found.unreadable,
        "duplicates_across_splits": found.across_splits,
        "duplicates_across_labels": found.across_labels,
        "warnings": found.warnings,
    }
    yield result, tables.inspection(result)


def tokens(args: Namespace) -> Output:
    if args.model not in PRESETS:
        raise ValueError(f"--model {args.model} is not a preset; choose among {some(PRESETS, 99)}")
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
    from ..outputs import require_new_file

    require_new_file(args.output, args.overwrite)
    result = write_explanation(args.model, args.image, args.output, args.method, args.label)
    yield result, [f"{result['label']} {result['score']:.3f}", f"Wrote {args.output}"]


def embed(args: Namespace) -> Output:
    _start_libraries()
    from ..inference.embedding import write_embeddings
    from ..outputs import require_new_file

    require_new_file(args.output, args.overwrite)
    result = write_embeddings(args.model, args.paths, args.output, **_running(args))
    yield result, [f"Wrote {result['count']} vectors of {result['width']} numbers to {args.output}"]
    if result["unreadable"]:
        raise ValueError(f"{len(result['unreadable'])} files could not be read, and have no vector; see above")


def optimize(args: Namespace) -> Output:
    _start_libraries()
    from ..optimization import search as optimization
    from ..outputs import require_vacant

    require_vacant(args.output, args.overwrite)
    images = optimization.choose_images(args.data, _reading(args), args.split, args.max_images)
    result = optimization.optimize(args.model, images, args.max_drop, args.output, args.device, args.seed)
    yield result, tables.optimization(result)


def export(args: Namespace) -> Output:
    _start_libraries()
    from ..formats.exporting import export_model

    difference = export_model(args.model, args.format, args.output, args.overwrite)
    result = {"format": args.format, "output": str(args.output), "max_logit_difference": difference}
    yield result, [f"Wrote {args.output}; in {args.format} its logits differ from ours by at most {difference:.1e}"]


def push(args: Namespace) -> Output:
    _start_libraries()
    from ..hub import publishing

    url = publishing.push(args.folder, args.repo, args.private)
    yield {"url": url}, [f"Pushed to {url}"]
