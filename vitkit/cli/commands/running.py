"""The commands that put a model to work on new images, and its cache."""

import logging
from argparse import Namespace
from collections.abc import Iterable

from ...support.text import first_few
from .. import tables
from .common import Output, speed_options, start_libraries, start_torch

logger = logging.getLogger("vitkit")


def predict(args: Namespace) -> Output:
    from ...data.files import expand_folders
    from ...formats.opening import read_plain
    from ...inference.classifier import Classifier
    from ...inference.sorting import Sorter
    from ...support.answers import SOME_UNREADABLE, as_record
    from ..prediction_table import prediction_table

    if args.link and not args.sort_into:
        raise ValueError("--link goes with --sort-into DIR; add that, or drop it")
    if read_plain(args.model):
        start_torch()  # transformers takes longer to import than all the rest.
    else:
        start_libraries()
    ignored: dict[str, str] = {}
    failures = 0
    with prediction_table(args.csv, args.overwrite, args.model, args.paths, args.abstain) as add_row:
        classifier = Classifier(args.model, **speed_options(args))
        files: Iterable[str] = expand_folders(args.paths, ignored)
        sorter = Sorter(args.sort_into, classifier, args.paths, args.link) if args.sort_into else None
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


def serve(args: Namespace) -> Output:
    start_libraries()
    from ...serving.server import serving, wait_for_interrupt

    with serving(args.model, args.host, args.port, args.device) as url:
        yield {"url": url}, [f"Serving {args.model} at {url}; Ctrl+C stops it"]
        wait_for_interrupt()


def explain(args: Namespace) -> Output:
    start_libraries()
    from ...evaluation.explanation import write_explanation

    result = write_explanation(
        args.model, args.image, args.output, args.method, args.label, args.overwrite, args.device
    )
    yield result, [f"{result['label']} {result['score']:.3f}", f"Wrote {args.output}"]


def embed(args: Namespace) -> Output:
    start_libraries()
    from ...inference.embedding import write_embeddings

    result = write_embeddings(args.model, args.paths, args.output, args.overwrite, **speed_options(args))
    yield result, [f"Wrote {result['count']} vectors of {result['width']} numbers to {args.output}"]
    if result["unreadable"]:
        raise ValueError(f"{len(result['unreadable'])} files could not be read, and have no vector; see above")


def cache(args: Namespace) -> Output:
    from ...data import archives
    from ...features import cache as features
    from ...support.machine import CACHE_LIMIT_VARIABLE, cache_limit

    if args.clear:
        features.clear()
        archives.clear()
    unpacked = archives.stored_bytes()
    sizes = [status.st_size for _, status in features.stored_files()]
    folder, limit = features.features_folder(), cache_limit()
    lines = [
        f"{len(sizes)} encoded images, {sum(sizes) / 2**30:.2f} of {limit / 2**30:.2f} GiB, in {folder}",
        f"{unpacked / 2**30:.2f} GiB of unpacked archives, in {archives.archives_folder()}",
        f"VITKIT_CACHE moves the folder, and {CACHE_LIMIT_VARIABLE} sets the limit",
    ]
    encoded = {"folder": str(folder), "images": len(sizes), "bytes": sum(sizes), "limit_bytes": limit}
    yield encoded | {"archive_bytes": unpacked}, lines
