"""The commands that put a model to work on new images, and its cache."""

import logging
from argparse import BooleanOptionalAction
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from ..data.options import InputOptions, ReadOptions
from ..serving.process import Server
from ..support.common_options import Device, Model, Overwrite
from ..support.options import Option, choice, part, path, switch, text, whole
from . import results
from .arguments import Arguments, command
from .shared import JobOptions, Speed, TrainData

if TYPE_CHECKING:
    from ..data.inputs import Input
    from ..heads.out_of_distribution import Drift
    from ..jobs.tasks import Task

logger = logging.getLogger("vitkit")
_DATA = "image files, folders, archives, manifests, Parquet files or Hub datasets; labels are not needed"
Images = Annotated[Any, Option(_DATA, "one or more images", lambda images: images, {"metavar": "DATA", "nargs": "+"})]
_ABSTAIN = switch(
    "say whether each answer is sure, unsure or unknown (default: if the model can)", action=BooleanOptionalAction
)
DRIFT_ADVICE = (
    "taken together, these photos are unlike the training photos, so the model may be wrong more often than its score "
    "says; label a few of each class, and train on both: vitkit train OLD-PHOTOS NEW-PHOTOS"
)


@dataclass(frozen=True)
class Predict(JobOptions, InputOptions, Speed, Arguments):
    model: Model
    images: Images
    _: KW_ONLY
    top_k: Annotated[int, whole("labels to give for each image, or more if more apply", metavar="K")] = 5
    csv: Annotated[str | Path | None, path("also write a table", "FILE")] = None
    abstain: Annotated[bool | None, _ABSTAIN] = None
    sort_into: Annotated[str | Path | None, path("copy each file into a folder for its class", "DIR")] = None
    link: Annotated[bool, switch("with --sort-into, make links in place of copies")] = False
    output: Annotated[str | Path | None, path("write the answers there as Parquet files, and print none", "DIR")] = None
    overwrite: Overwrite = False


@command(Predict)
def predict(args: Predict) -> results.Answers:
    """Label images.

        print(vitkit.predict("my-model", "new-photos").labels)

    `images` are files, or data as for `train` with or without labels, or bytes, PIL images, arrays or tensors. One that
    cannot be read gets an "error" in place of its answer. With `output`, the answers go to Parquet files, and are read
    back only if you ask for them. To open a model once for many calls, use `Classifier`.
    """
    from ..heads.out_of_distribution import Drift

    if args.output:
        return results.StoredAnswers(_predict_job(args), args.output)
    drift = Drift()
    records = list(each_answer(args, drift))
    answers = results.Answers(records, drift.is_found, args.csv or args.sort_into)
    for name, error in answers.unreadable.items():
        if len(answers.unreadable) == len(answers):
            raise ValueError(f"no image could be read; {name}: {error}")
        logger.warning(f"cannot read {name}: {error}")
    return answers


def _predict_job(args: Predict) -> dict[str, Any]:
    from ..jobs.tasks import Predicting

    if args.csv or args.sort_into or args.link:
        raise ValueError("--output writes Parquet files only; drop it, or drop --csv, --sort-into and --link")
    metrics = _run_job(Predicting(str(args.model), part(args.given, Speed), args.top_k, args.abstain), args)
    if metrics["drift"]:
        logger.warning(DRIFT_ADVICE)
    return metrics


def _run_job(task: "Task", args: "Predict | Embed") -> dict[str, Any]:
    from ..data.inputs.sources import Inputs
    from ..jobs.run import run_job

    inputs = Inputs(args.images, args, is_strict=True)
    metrics = run_job(task, inputs, Path(str(args.output)), args.resume, args.overwrite, args.cluster)
    inputs.report_passed_over()
    if metrics["unreadable"]:
        logger.warning(f"{metrics['unreadable']:,} of {metrics['count']:,} images could not be read")
    return metrics


def _refuse_job_options(args: JobOptions) -> None:
    if args.resume or args.cluster:
        raise ValueError(f"{'--resume' if args.resume else '--cluster'} goes with --output DIR; add that, or drop it")


def each_answer(args: Predict, drift: "Drift") -> Iterator[Any]:
    """The records of `predict` as they come, in bounded memory."""
    from .. import architecture
    from ..data.inputs import with_results
    from ..data.inputs.sources import Inputs
    from ..inference.classifier import Classifier
    from ..inference.sorting import Sorter
    from ..support.answers import as_record
    from .prediction_table import prediction_table

    _refuse_job_options(args)
    if args.link and not args.sort_into:
        raise ValueError("--link goes with --sort-into DIR; add that, or drop it")
    inputs = Inputs(args.images, args)
    if args.csv or args.sort_into:  # Their outputs are checked against the inputs before the first answer.
        inputs.sources = list(inputs.sources)
    csv = prediction_table(Path(args.csv), args.overwrite, str(args.model), inputs) if args.csv else nullcontext()
    with csv as table:
        images, has_ids = inputs.with_ids()
        files = _files_to_sort(images, Path(args.sort_into), args.link) if args.sort_into else []
        classifier = Classifier(args.model, **part(args.given, Speed))
        abstains = classifier.abstainer is not None if args.abstain is None else args.abstain
        sorter = Sorter(Path(args.sort_into), classifier, inputs.paths, args.link) if args.sort_into else None
        if sorter:
            waiting = set(sorter.not_yet_sorted(each.image or each.name for each in files))
            images = (each for each in files if (each.image or each.name) in waiting)
        if table:
            table.begin(abstains, has_ids, classifier.task is architecture.Task.MULTI_LABEL)
        answers = with_results(images, lambda images: classifier.stream(images, args.top_k, abstains, drift))
        for each, answer in answers:
            record = as_record(each.name, answer)
            if each.source:
                record |= {"id": each.id, "source": each.source, "row": each.row}
            if sorter and "error" not in record:
                record["sorted_to"] = sorter.place(record | {"path": each.image})
            if table:
                table.add(record)
            yield record
    if drift.is_found:
        logger.warning(DRIFT_ADVICE)
    if sorter:
        logger.info(sorter.summary())
    inputs.report_passed_over()


def _files_to_sort(images: Iterable["Input"], folder: Path, link: bool) -> list["Input"]:
    if folder.exists() and not folder.is_dir():
        raise FileExistsError(f"{folder} is a file; give --sort-into a folder")
    files = []
    for each in images:
        if not (each.error or isinstance(each.image, str)):
            raise ValueError(
                "--sort-into copies files, and some of these images are in memory or in a table; save them, or drop it"
            )
        if link and each.image not in (None, each.name):
            raise ValueError(f"{each.name} is in an archive, where no link can lead; drop --link")
        files.append(each)
    return files


@dataclass(frozen=True)
class Serve(Arguments):
    model: Model
    _: KW_ONLY
    host: Annotated[str, text("0.0.0.0 lets other computers in", "HOST")] = "127.0.0.1"
    port: Annotated[int, whole(most=65535)] = 7860
    device: Device = None


@command(Serve, uses_torch=False)
def serve(args: Serve) -> Server:
    """Open a web page and an HTTP API for a model.

        with vitkit.serve("my-model") as server:
            print(server.url)

    It returns once the page answers, and serves until `server.stop()`, the end of the block, or the end of Python.
    """
    return Server(str(args.model), args.host, args.port, args.device)


@dataclass(frozen=True)
class Explain(ReadOptions, Arguments):
    model: Model
    image: Annotated[str | Path, path("an image file", "IMAGE")]
    _: KW_ONLY
    output: Annotated[str | Path, path("the picture to write", "FILE.png")]
    method: Annotated[str, choice(("gradient", "rollout"), "gradient is specific to a class")] = "gradient"
    label: Annotated[str | None, text("the class to explain (default: the predicted one)", "LABEL")] = None
    train_data: TrainData = None
    overwrite: Overwrite = False
    device: Device = None


@command(Explain)
def explain(args: Explain) -> results.Explanation:
    """Draw where a model looked."""
    from ..architecture import Task
    from ..data.sources import load_data
    from ..evaluation.explanation import write_explanation
    from ..formats.opening import read_architecture

    train_data = None
    if args.train_data is not None:
        config = read_architecture(args.model)
        train_data = load_data(args.train_data, args, config.labels, multi_label=config.task is Task.MULTI_LABEL)
    options = args.method, args.label, args.overwrite, args.device, train_data
    metrics = write_explanation(str(args.model), str(args.image), Path(args.output), *options)
    return results.Explanation(metrics, args.output)


@dataclass(frozen=True)
class Embed(JobOptions, InputOptions, Speed, Arguments):
    model: Model
    images: Images
    _: KW_ONLY
    output: Annotated[str | Path, path("FILE.parquet, or a folder for a job that can be resumed", "PATH")]
    overwrite: Overwrite = False

    @property
    def is_job(self) -> bool:
        output = Path(self.output)
        return output.is_dir() or not (output.exists() or output.suffix.lower() in (".parquet", ".pq"))


@command(Embed)
def embed(args: Embed) -> results.Embeddings:
    """Write one vector per image to Parquet.

    `images` are as for `predict`.
    """
    from ..data.inputs.sources import Inputs
    from ..inference.embedding import write_embeddings

    model, speed = str(args.model), part(args.given, Speed)
    if args.is_job:
        from ..formats.opening import read_architecture
        from ..jobs.tasks import Embedding

        metrics = _run_job(Embedding(model, speed), args)
        del metrics["drift"]
        return results.StoredEmbeddings(metrics | {"width": read_architecture(model).hidden_size}, args.output)
    _refuse_job_options(args)
    inputs = Inputs(args.images, args)
    inputs.sources = list(inputs.sources)  # The output is checked against them first.
    return results.Embeddings(write_embeddings(model, inputs, Path(args.output), args.overwrite, **speed), args.output)


@dataclass(frozen=True, kw_only=True)
class Cache(Arguments):
    clear: Annotated[bool, switch("delete them")] = False


@command(Cache, uses_torch=False)
def cache(args: Cache) -> results.Cache:
    """Show where encoded images and unpacked archives are kept."""
    from ..data import archives
    from ..support import store
    from ..support.machine import cache_limit

    if args.clear:
        store.clear_store()
        archives.clear()
    size = sum(status.st_size for status in store.shards_in(store.store_folder()).values())
    encoded = {"folder": str(store.store_folder()), "images": store.count_records("features"), "bytes": size}
    return results.Cache(encoded | {"limit_bytes": cache_limit(), "archive_bytes": archives.stored_bytes()})
