"""What each command prints. Each yields (a record for --json, lines of text) for everything that it has to say."""

import csv
import io
import math
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from .. import api
from ..api import running
from ..api.advice import program
from ..api.arguments import Arguments
from ..api.learning import CalibrateArgs, ReviewArgs, TrainArgs
from ..data.options import ReadOptions
from ..results.learning import Review, Training
from ..support.answers import SOME_UNREADABLE, answer_text
from ..support.global_state import hide_loading_bars
from ..support.machine import CACHE_LIMIT_VARIABLE, keep_threads_to_cores
from ..support.options import declared, flag_of
from ..training.methods import get_method
from . import tables

Output = Iterator[tuple[Mapping[str, Any], list[str]]]
_FEWEST_MINUTES, _IMAGES_A_MINUTE = 3, 100  # That lets a laptop try the large backbone. Further steps gain little.


def demo(args: Arguments) -> Output:
    result = api.demo(**args.given)
    model, example = shlex.quote(str(result.output)), shlex.quote(result.example)
    lines = [
        *tables.summary("Held-out digits", result.scores),
        f"That is {model}, as reloaded by AutoModelForImageClassification.",
        "Try next:",
        f"  {program()} predict {model} {example}",
        f"  {program()} explain {model} {example} --output heat-map.png",
        f"  {program()} train photos/ --output my-model    # one subfolder per class",
    ]
    yield result.metrics, lines


def train(args: TrainArgs, typed: list[str]) -> Output:
    result = api.train(**args.given)
    if result.is_main_process:
        advice = [*_what_to_review(args, result), *_what_may_do_better(args, typed, result)]
        yield result.metrics, [*tables.training(result), *advice]


def _what_to_review(args: TrainArgs, result: Training) -> list[str]:
    from ..features.backbones import default_backbone

    scores = result.scores or result.errors
    if result.doubtful_labels is None or scores is None or args.data is None:
        return []
    words = [program(), "review", *([args.data] if isinstance(args.data, str) else args.data)]
    for name in *declared(ReadOptions), "skip_unreadable", "device":
        if value := getattr(args, name):
            words.append(flag_of(name) if value is True else f"{flag_of(name)}={value}")
    words += ["--report", "review.html"]
    has_own_features = result.model != default_backbone() or args.crop or args.image_size or args.pad is not None
    if has_own_features and get_method(result.method).fits_head_only:
        words += ["--model", str(Path(args.output))]  # Its features are in the cache.
    doubtful = f"{result.doubtful_labels} of {scores.count} labels look doubtful"
    return [f"{doubtful}. To check the labels:", f"  {shlex.join(words)}"]


def _what_may_do_better(args: TrainArgs, typed: list[str], result: Training) -> list[str]:
    """The command as it was typed, with a time limit."""
    schedule = args.settings, args.recipe, args.epochs, args.batch_size, args.learning_rate, args.distillation
    is_open = not (args.time_limit or any(schedule) or args.classes or args.teacher)
    if not (is_open and get_method(result.method).fits_head_only):
        return []
    typed = [word for word in typed if word not in ("--overwrite", "--resume")]
    end = typed.index("--") if "--" in typed else len(typed)
    minutes = max(_FEWEST_MINUTES, math.ceil((result.train_images or 0) / _IMAGES_A_MINUTE))
    words = [program(), *typed[:end], "--overwrite", "--time-limit", str(minutes), *typed[end:]]
    return ["More time may give a better model:", f"  {shlex.join(words)}"]


def evaluate(args: Arguments) -> Output:
    result = api.evaluate(**args.given)
    if result.errors:
        lines = tables.errors(result.data, result.errors)
    else:
        lines = [*tables.per_class(result.scores), "", *tables.summary(result.data, result.scores)]
    if result.drift:
        lines.append("These photos are unlike the training photos. To do better on such photos, train on both.")
    if result.comparison:
        lines += ["", *tables.comparison(result.comparison)]
    if result.output:
        lines.append(f"Wrote {result.output}. It holds thumbnails of the photos, so share it as you would them.")
    yield result.metrics, lines


def calibrate(args: CalibrateArgs) -> Output:
    result = api.calibrate(**args.given)
    errors = f"{result.calibration_error_before:.1%} to {result.calibration_error:.1%}"
    lines = [
        *tables.summary("With the new operating points" if args.recall else "Answers as before", result.scores),
        f"Temperature {result.temperature:.2f}, which takes the calibration error from {errors}",
        f"Saved in {result.output}",
    ]
    yield result.metrics, lines


def predict(args: running.PredictArgs) -> Output:
    keep_threads_to_cores()
    from ..formats.opening import read_plain
    from ..heads.out_of_distribution import Drift

    if not read_plain(args.model):  # Otherwise transformers is never imported.
        hide_loading_bars()
    if args.output:
        yield from _job(api.predict(**args.given).metrics, "answers")
        return
    failures = 0
    for record in running.each_answer(args, Drift()):
        failures += "error" in record
        yield record, [f"{record['path']}: {answer_text(record)}"]
    if failures:
        raise ValueError(SOME_UNREADABLE.format(failures))


def _job(metrics: dict[str, Any], rows: str) -> Output:
    yield metrics, [f"{metrics['output']} is complete, with {metrics['count'] - metrics['unreadable']:,} {rows}"]
    if metrics["unreadable"]:
        raise ValueError(f"{metrics['unreadable']:,} images have no answer; their rows say why, in the column `error`")


def review(args: ReviewArgs) -> Output:
    result = api.review(**args.given)
    yield result.metrics, [*tables.review(result), "", *_after_review(args, result)]


def _after_review(args: ReviewArgs, result: Review) -> list[str]:
    if args.report is None:
        return ["--report FILE.html shows the photos, on a page where any classes can be corrected."]
    lines = [f"Open {args.report}. It holds thumbnails of the photos, so share it only as you would them."]
    manifest = result.manifest
    if manifest is None:
        return lines
    reading = [f"--group-column={args.group_column}"] if args.group_column and result.count else []
    reading += [flag_of(name) for name in ("exact_labels", "labels_checked") if getattr(args, name)]
    lines += [
        f"Save its manifest as {manifest}, and then:",
        f"  {shlex.join([program(), 'train', manifest, *reading, '--output', 'my-model'])}",
    ]
    if not result.unlabelled_folders or len(result.unlabelled_folders) > 1:
        return lines
    again = [program(), "review", manifest, *reading, "--unlabelled", *result.unlabelled_folders]
    if args.classes:
        csv.writer(names := io.StringIO(), lineterminator="").writerow(args.classes)
        again.append(f"--classes={names.getvalue()}")
    again += ["--model", str(args.model)] if args.model else []
    again += ["--skip-unreadable"] if args.skip_unreadable else []
    again += ["--report", str(args.report), "--overwrite"]
    return [*lines, "Or, after two screenfuls or so, get better suggestions for the rest:", f"  {shlex.join(again)}"]


def serve(args: running.ServeArgs) -> Output:
    """This process is ours, so it needs no second one."""
    from ..serving.server import serving, wait_for_interrupt

    keep_threads_to_cores()
    with serving(args.model, args.host, args.port, args.device) as url:
        yield {"url": url}, [f"Serving {args.model} at {url}; Ctrl+C stops it"]
        wait_for_interrupt()


def inspect(args: Arguments) -> Output:
    result = api.inspect(**args.given)
    yield result.metrics, tables.inspection(result)


def tokens(args: Arguments) -> Output:
    result = api.tokens(**args.given)
    yield result.metrics, tables.costs(result)


def explain(args: Arguments) -> Output:
    result = api.explain(**args.given)
    similar = tables.similar(result.similar, bool(result.similar_are_learnt))
    yield result.metrics, [f"{result.label} {result.score:.3f}", *similar, f"Wrote {result.output}"]


def embed(args: running.EmbedArgs) -> Output:
    result = api.embed(**args.given)
    if args.is_job:
        yield from _job(result.metrics, f"vectors of {result.width} numbers")
        return
    yield result.metrics, [f"Wrote {result.count} vectors of {result.width} numbers to {result.output}"]
    if result.unreadable:
        raise ValueError(f"{len(result.unreadable)} files could not be read, and have no vector; see above")


def optimize(args: Arguments) -> Output:
    result = api.optimize(**args.given)
    yield result.metrics, tables.optimization(result)


def export(args: Arguments) -> Output:
    result = api.export(**args.given)
    check = f"in {result.format} its logits differ from ours by at most {result.max_logit_difference:.1e}"
    lines = [f"Wrote {result.output}; {check}"]
    if result.format == "web":
        lines.append("To try it, run `python -m http.server --bind 127.0.0.1` there, and open http://127.0.0.1:8000")
    yield result.metrics, lines


def push(args: Arguments) -> Output:
    result = api.push(**args.given)
    yield result.metrics, result.lines()


def refresh(args: Arguments) -> Output:
    result = api.refresh(**args.given)
    yield result.metrics, [f"Refreshed the code of {folder}" for folder in result.refreshed]


def cache(args: Arguments) -> Output:
    from ..data.archives import archives_folder

    result = api.cache(**args.given)
    used = f"{result.bytes / 2**30:.2f} of {result.limit_bytes / 2**30:.2f} GiB"
    lines = [
        f"{result.images} encoded images, {used}, in {result.folder}",
        f"{result.archive_bytes / 2**30:.2f} GiB of unpacked archives, in {archives_folder()}",
        f"VITKIT_CACHE moves the folder, and {CACHE_LIMIT_VARIABLE} sets the limit",
    ]
    yield result.metrics, lines
