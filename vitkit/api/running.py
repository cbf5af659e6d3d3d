"""The commands that put a model to work on new images, and its cache."""

import logging
import os
from argparse import BooleanOptionalAction
from collections.abc import Iterable, Iterator
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from ..serving.process import Server
from ..support.common_options import Device, Model, Overwrite
from ..support.options import Option, at_home, choice, part, path, switch, text, whole
from ..support.text import first_few
from . import results
from .arguments import Arguments, command
from .shared import Speed, is_path, optional_path

if TYPE_CHECKING:
    from ..inference.habits import Drift

logger = logging.getLogger("vitkit")
_PATHS = "image files, or folders to search"
_PATHS_FLAG = {"metavar": "PATH", "nargs": "+"}
_ABSTAIN = switch(
    "say whether each answer is sure, unsure or unknown (default: if the model can)", action=BooleanOptionalAction
)
DRIFT_ADVICE = (
    "taken together, these photos are unlike the training photos, so the model may be wrong more often than its score "
    "says; label a few of each class, and train on both: vitkit train OLD-PHOTOS NEW-PHOTOS"
)


def _spelt_out(name: str | os.PathLike[str]) -> str:
    return at_home(name) or ""  # The reader reports a blank name, in its place among the others.


def _paths(paths: Any) -> list[str] | None:
    return [_spelt_out(each) for each in ([paths] if is_path(paths) else paths)] or None


@dataclass(frozen=True)
class Predict(Speed, Arguments):
    model: Model
    images: Annotated[Any, Option(_PATHS, "one or more images", lambda images: images, _PATHS_FLAG)]
    _: KW_ONLY
    top_k: Annotated[int, whole("labels to give for each image", metavar="K")] = 5
    csv: Annotated[str | Path | None, path("also write a table", "FILE")] = None
    abstain: Annotated[bool | None, _ABSTAIN] = None
    sort_into: Annotated[str | Path | None, path("copy each file into a folder for its class", "DIR")] = None
    link: Annotated[bool, switch("with --sort-into, make links in place of copies")] = False
    overwrite: Overwrite = False


@command(Predict)
def predict(args: Predict) -> results.Answers:
    """Label files and folders.

        print(vitkit.predict("my-model", "new-photos").labels)

    `images` may also be bytes, PIL images, arrays or tensors. One that cannot be read gets an "error" in place of its
    answer. To open a model once for many calls, or to get the answers as they come, use `Classifier`.
    """
    from ..inference.habits import Drift

    drift = Drift()
    records = list(each_answer(args, drift))
    answers = results.Answers(records, drift.is_found, args.csv or args.sort_into)
    for name, error in answers.unreadable.items():
        if len(answers.unreadable) == len(answers):
            raise ValueError(f"no image could be read; {name}: {error}")
        logger.warning(f"cannot read {name}: {error}")
    return answers


def each_answer(args: Predict, drift: "Drift") -> Iterator[Any]:
    """The records of `predict` as they come, in bounded memory."""
    from ..data.files import expand_folders
    from ..image_reading import each_image
    from ..inference.classifier import Classifier
    from ..inference.sorting import Sorter
    from ..support.answers import as_record
    from .prediction_table import prediction_table

    if args.link and not args.sort_into:
        raise ValueError("--link goes with --sort-into DIR; add that, or drop it")
    images: Iterable[Any] = (_spelt_out(each) if is_path(each) else each for each in each_image(args.images))
    paths: list[str] = []
    if args.csv or args.sort_into:  # Their outputs are checked against the inputs before the first answer.
        images = list(images)
        paths = list(filter(is_path, images))
        if args.sort_into and len(paths) < len(images):
            raise ValueError("--sort-into copies files, and some of these images are in memory; save them, or drop it")
    ignored: dict[str, str] = {}
    classifier = Classifier(args.model, **part(args.given, Speed))
    abstains = classifier.training_set is not None if args.abstain is None else args.abstain
    with prediction_table(optional_path(args.csv), args.overwrite, str(args.model), paths, abstains) as add_row:
        images, top_k = expand_folders(images, ignored), args.top_k
        sorter = Sorter(Path(args.sort_into), classifier, paths, args.link) if args.sort_into else None
        if sorter:
            images, top_k = sorter.not_yet_sorted(images), len(classifier.labels)
        for number, (image, answer) in enumerate(classifier.stream(images, top_k, abstains, drift), 1):
            record = as_record(image if is_path(image) else f"image {number}", answer)
            if sorter and "error" not in record:
                record["sorted_to"] = sorter.place(record)
                del record["predictions"][args.top_k :]
            add_row(record)
            yield record
    if drift.is_found:
        logger.warning(DRIFT_ADVICE)
    if sorter:
        logger.info(sorter.summary())
    if ignored:
        logger.info(f"passed over what is not an image: {first_few(ignored, 3)}")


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
class Explain(Arguments):
    model: Model
    image: Annotated[str | Path, path("an image file", "IMAGE")]
    _: KW_ONLY
    output: Annotated[str | Path, path("the picture to write", "FILE.png")]
    method: Annotated[str, choice(("gradient", "rollout"), "gradient is specific to a class")] = "gradient"
    label: Annotated[str | None, text("the class to explain (default: the predicted one)", "LABEL")] = None
    overwrite: Overwrite = False
    device: Device = None


@command(Explain)
def explain(args: Explain) -> results.Explanation:
    """Draw where a model looked."""
    from ..evaluation.explanation import write_explanation

    options = args.method, args.label, args.overwrite, args.device
    metrics = write_explanation(str(args.model), str(args.image), Path(args.output), *options)
    return results.Explanation(metrics, args.output)


@dataclass(frozen=True)
class Embed(Speed, Arguments):
    model: Model
    images: Annotated[Any, Option(_PATHS, _PATHS, _paths, _PATHS_FLAG)]
    _: KW_ONLY
    output: Annotated[str | Path, path("the table to write", "FILE.parquet")]
    overwrite: Overwrite = False


@command(Embed)
def embed(args: Embed) -> results.Embeddings:
    """Write one vector per image to Parquet."""
    from ..inference.embedding import write_embeddings

    speed = part(args.given, Speed)
    metrics = write_embeddings(str(args.model), args.images, Path(args.output), args.overwrite, **speed)
    return results.Embeddings(metrics, args.output)


@dataclass(frozen=True, kw_only=True)
class Cache(Arguments):
    clear: Annotated[bool, switch("delete them")] = False


@command(Cache, uses_torch=False)
def cache(args: Cache) -> results.Cache:
    """Show where encoded images and unpacked archives are kept."""
    from ..data import archives
    from ..features import cache as features
    from ..support.machine import cache_limit

    if args.clear:
        features.clear()
        archives.clear()
    sizes = [status.st_size for _, status in features.stored_files()]
    encoded = {"folder": str(features.features_folder()), "images": len(sizes), "bytes": sum(sizes)}
    return results.Cache(encoded | {"limit_bytes": cache_limit(), "archive_bytes": archives.stored_bytes()})
