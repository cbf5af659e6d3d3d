"""Label images with the model in this folder, one line of JSON each: python predict.py IMAGE_OR_FOLDER..."""

import argparse
import json
import sys
from pathlib import Path

from ..data.files import expand_folders
from ..framing import Framing
from ..image_reading import ImageError
from ..support.answers import SOME_UNREADABLE, as_record, ranked
from .runtime import import_onnxruntime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", metavar="PATH", help="image files, or folders to search")
    parser.add_argument("--top-k", type=int, default=5, metavar="K", help="labels to give for each image (default: 5)")
    args = parser.parse_args()
    if args.top_k < 1:
        parser.error("--top-k must be at least 1")

    onnxruntime = import_onnxruntime()
    graph = Path(__file__).with_name("model.onnx")
    try:
        session = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"])
    except Exception:  # ONNX Runtime's errors share no base class.
        sys.exit(f"vitkit: error: {graph} is missing or damaged; copy or export it again")
    notes = session.get_modelmeta().custom_metadata_map
    labels, task, settings = (json.loads(notes[name]) for name in ("labels", "problem_type", "preprocessing"))
    framing = Framing.of(settings)
    offset, gain = framing.normalisation()

    failures = 0
    for path in expand_folders(args.paths, {}):
        try:
            (logits,) = session.run(["logits"], {"pixel_values": framing.pixels(path)[None] * gain + offset})
            record = as_record(path, ranked(logits[0], labels, task, args.top_k))
        except ImageError as error:
            record = as_record(path, error)
            failures += 1
        print(json.dumps(record), flush=True)
    if failures:
        sys.exit(f"vitkit: error: {SOME_UNREADABLE.format(failures)}")


if __name__ == "__main__":
    main()
