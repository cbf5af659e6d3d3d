"""The commands that put a model to work on new images, and its cache."""

import logging
from argparse import BooleanOptionalAction
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import KW_ONLY, dataclass
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from ..data.options import InputOptions, ReadOptions
from ..serving.process import Server
from ..support.answers import USUAL_TOP_K, Answer
from ..support.buckets import AnyPath, is_in_bucket, path_of
from ..support.common_options import Device, Model, Overwrite
from ..support.options import Option, choice, part, path, switch, text, whole
from . import results
from .advice import drift_advice
from .arguments import Arguments, command
from .shared import JobOptions, SpeedOptions, TrainData, optional_path

if TYPE_CHECKING:
    from ..data.inputs.sources import Inputs
    from ..heads.out_of_distribution import Drift
    from ..inference.drivers import Driver, Predictor
    from ..jobs.run import JobCounts

logger = logging.getLogger("vitkit")
_DATA = "image files, folders, archives, manifests, Parquet files or Hub datasets; labels are not needed"
Images = Annotated[Any, Option(_DATA, "one or more images", lambda images: images, {"metavar": "DATA", "nargs": "+"})]
_ABSTAIN = switch(
    "say whether each answer is sure, unsure or unknown (default: if the model can)", action=BooleanOptionalAction
)


@dataclass(frozen=True)
class PredictArgs(JobOptions, InputOptions, SpeedOptions, Arguments):
    model: Model
    images: Images
    _: KW_ONLY
    top_k: Annotated[int, whole("labels to give for each image, or more if more apply", metavar="K")] = USUAL_TOP_K
    csv: Annotated[str | Path | None, path("also write a table", "FILE")] = None
    abstain: Annotated[bool | None, _ABSTAIN] = None
    sort_into: Annotated[str | Path | None, path("copy each file into a folder for its class", "DIR")] = None
    link: Annotated[bool, switch("with --sort-into, make links in place of copies")] = False
    output: Annotated[str | Path | None, path("write the answers there as Parquet files, and print none", "DIR")] = None
    overwrite: Overwrite = False

    def driver(self) -> "Predictor":
        from ..inference.drivers import Predictor

        return Predictor(str(self.model), part(self.given, SpeedOptions), self.top_k, self.abstain)


@command(PredictArgs, uses_torch=False)
def predict(args: PredictArgs) -> results.Answers:
    """Label images.

        print(vitkit.predict("my-model", "new-photos").labels)

    `images` are files, or data as for `train` with or without labels, or bytes, PIL images, arrays or tensors. One that
    cannot be read gets an "error" in place of its answer. With `output`, the answers go to Parquet files, and are read
    back only if you ask for them. To open a model once for many calls, use `Classifier`.
    """
    from ..heads.out_of_distribution import Drift

    if args.output:
        return _predict_job(args, path_of(args.output))
    drift = Drift()
    records = list(each_answer(args, drift))
    answers = results.Answers(records, drift.is_found, output=optional_path(args.csv or args.sort_into))
    for name, error in answers.unreadable.items():
        if len(answers.unreadable) == len(answers):
            raise ValueError(f"no image could be read; {name}: {error}")
        logger.warning(f"cannot read {name}: {error}")
    return answers


def each_answer(args: PredictArgs, drift: "Drift") -> Iterator[Answer]:
    """The records of `predict` as they come, in bounded memory."""
    from ..inference.answer_files import answer_file, csv_writer
    from ..inference.sorting import Sorter

    if args.link and not args.sort_into:
        raise ValueError("--link goes with --sort-into DIR; add that, or drop it")
    driver, inputs = args.driver(), _inputs(args, has_output=bool(args.csv or args.sort_into))
    if args.sort_into and any(map(is_in_bucket, inputs.paths)):
        raise ValueError(
            "--sort-into copies files of this computer, and the data is in a bucket; use --output or --csv"
        )
    images, has_ids = inputs.with_ids()
    table = args.csv and answer_file(csv_writer, Path(args.csv), args.overwrite, driver, inputs, has_ids)
    with table or nullcontext() as write:
        sorter = Sorter(Path(args.sort_into), driver, inputs.paths, args.link) if args.sort_into else None
        for batch in driver.run(sorter.not_yet_sorted(images) if sorter else images, drift):
            if write:
                write(batch)
            for answered in batch:
                record = answered.record()
                if sorter and "error" not in record:
                    record["sorted_to"] = sorter.place(Path(answered.input.image), record)
                yield record
    if drift.is_found:
        logger.warning(drift_advice(args.model, args.images))
    if sorter:
        logger.info(sorter.summary())
    inputs.report_passed_over()


def _inputs(args: "PredictArgs | EmbedArgs", has_output: bool) -> "Inputs":
    """Outside a job."""
    from ..data.inputs.sources import Inputs

    if args.resume or args.cluster:
        raise ValueError(f"{'--resume' if args.resume else '--cluster'} goes with --output DIR; add that, or drop it")
    inputs = Inputs(args.images, args)
    if has_output:  # It is checked against them before the first answer.
        inputs.sources = list(inputs.sources)
    return inputs


def _predict_job(args: PredictArgs, output: AnyPath) -> results.Answers:
    from ..jobs.parts import StoredAnswers

    if args.csv or args.sort_into or args.link:
        raise ValueError("--output writes Parquet files only; drop it, or drop --csv, --sort-into and --link")
    counts, drift = _run_job(args.driver(), args, output)
    if drift.is_found:
        logger.warning(drift_advice(args.model, args.images))
    return results.Answers(StoredAnswers(output.absolute()), drift.is_found, counts, output=output)


def _run_job(driver: "Driver", args: "PredictArgs | EmbedArgs", output: AnyPath) -> tuple["JobCounts", "Drift"]:
    from ..data.inputs.sources import Inputs
    from ..jobs.run import run_job

    return run_job(driver, Inputs(args.images, args, is_strict=True), output, args.resume, args.overwrite, args.cluster)


@dataclass(frozen=True)
class ServeArgs(Arguments):
    model: Model
    _: KW_ONLY
    host: Annotated[str, text("0.0.0.0 lets other computers in", "HOST")] = "127.0.0.1"
    port: Annotated[int, whole(most=65535)] = 7860
    device: Device = None


@command(ServeArgs, uses_torch=False)
def serve(args: ServeArgs) -> Server:
    """Open a web page and an HTTP API for a model.

        with vitkit.serve("my-model") as server:
            print(server.url)

    It returns once the page answers, and serves until `server.stop()`, the end of the block, or the end of Python.
    """
    return Server(str(args.model), args.host, args.port, args.device)


@dataclass(frozen=True)
class ExplainArgs(ReadOptions, Arguments):
    model: Model
    image: Annotated[str | Path, path("an image file", "IMAGE")]
    _: KW_ONLY
    output: Annotated[str | Path, path("the picture to write", "FILE.png")]
    method: Annotated[str, choice(("gradient", "rollout"), "gradient is specific to a class")] = "gradient"
    label: Annotated[str | None, text("the class to explain (default: the predicted one)", "LABEL")] = None
    train_data: TrainData = None
    overwrite: Overwrite = False
    device: Device = None


@command(ExplainArgs)
def explain(args: ExplainArgs) -> results.Explanation:
    """Draw where a model looked."""
    from ..data.sources import load_data_for
    from ..evaluation.explanation import explained, find_label, with_similar
    from ..evaluation.similar import given_photos
    from ..formats.opening import open_model, read_architecture
    from ..inference.training_set import TrainingSet
    from ..support.machine import pick_device
    from ..support.outputs import output_file
    from ..support.ownership import model_files

    source, file, output = str(args.model), str(args.image), Path(args.output)
    if output.suffix.lower() not in (".png", ".jpg", ".jpeg", ".webp"):
        raise ValueError(f"--output {output} must end in .png, .jpg or .webp")
    if args.label is not None and args.method == "rollout":
        raise ValueError("rollout is the same for every class; drop --label, or use --method gradient")
    architecture, data = read_architecture(source), None
    target = None if args.label is None else find_label(args.label, architecture.labels)
    if args.train_data is not None:
        data = load_data_for(architecture, args.train_data, args)
    with output_file(output, args.overwrite, chain([file], model_files(source), data.files() if data else ())) as draft:
        model = open_model(source, as_transformers=True).to(pick_device(args.device))
        found = explained(model, file, args.method, target)
        result = results.Explanation(found.label, found.score, found.method, found.heat.tolist(), output=output)
        picture = found.picture
        if data:
            photos = given_photos(data, source, TrainingSet.if_any(source))
            picture, result.similar = with_similar(found, model, file, photos)
            result.similar_are_learnt = photos.are_learnt
        picture.save(draft)
    return result


@dataclass(frozen=True)
class EmbedArgs(JobOptions, InputOptions, SpeedOptions, Arguments):
    model: Model
    images: Images
    _: KW_ONLY
    output: Annotated[str | Path, path("FILE.parquet, or a folder for a job that can be resumed", "PATH")]
    overwrite: Overwrite = False

    @property
    def is_job(self) -> bool:
        output = path_of(self.output)
        return output.is_dir() or not (output.exists() or output.name.lower().endswith((".parquet", ".pq")))


@command(EmbedArgs)
def embed(args: EmbedArgs) -> results.EmbeddedImages:
    """Write one vector per image to Parquet.

    `images` are as for `predict`.
    """
    from tqdm.auto import tqdm

    from ..inference.answer_files import answer_file, embeddings_writer
    from ..inference.drivers import Embedder
    from ..jobs.parts import StoredAnswers

    driver, output = Embedder(str(args.model), part(args.given, SpeedOptions)), path_of(args.output)
    if args.is_job:
        counts, _ = _run_job(driver, args, output)
        return results.EmbeddedImages(
            counts.count, driver.width, StoredAnswers(output.absolute()), counts, output=output
        )
    inputs = _inputs(args, has_output=True)
    images, has_ids = inputs.with_ids()
    count, failures = 0, list[Answer]()
    with answer_file(embeddings_writer, Path(args.output), args.overwrite, driver, inputs, has_ids) as write:
        for batch in driver.run(tqdm(images, "encoding", unit="img", leave=False, delay=2)):
            write(batch)
            for answered in batch:
                if answered.error is None:
                    count += 1
                else:
                    logger.warning(f"{answered.input.name}: {answered.error}")
                    failures.append(answered.record())
    return results.EmbeddedImages(count, driver.width, failures, output=output)


@dataclass(frozen=True, kw_only=True)
class CacheArgs(Arguments):
    clear: Annotated[bool, switch("delete them")] = False


@command(CacheArgs, uses_torch=False)
def cache(args: CacheArgs) -> results.Cache:
    """Show where encoded images and unpacked archives are kept."""
    from ..data import archives
    from ..support import notes, store
    from ..support.machine import cache_limit

    if args.clear:
        store.clear_store()
        archives.clear()
        notes.keep_latest_notes(0)
    folder = store.store_folder()
    size = sum(status.st_size for status in store.shards_in(folder).values())
    return results.Cache(str(folder), store.count_records("features"), size, cache_limit(), archives.stored_bytes())
