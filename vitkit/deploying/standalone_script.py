"""Label images with the model in this folder, one line of JSON each: python predict.py IMAGE_OR_FOLDER..."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from ..data.files import expand_folders
from ..formats.runtime import import_onnxruntime
from ..heads.predictions import answers_of
from ..image_reading import ImageError
from ..preprocessor import Preprocessor
from ..quantity import Quantity
from ..support.answers import SOME_UNREADABLE, STATUSES


def open_graph(graph: Path) -> Any:
    onnxruntime = import_onnxruntime()
    try:
        return onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"])
    except Exception:  # ONNX Runtime's errors share no base class.
        sys.exit(f"vitkit: error: {graph} is missing or damaged; copy or export it again")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", metavar="PATH", help="image files, or folders to search")
    parser.add_argument("--top-k", type=int, default=5, metavar="K", help="labels to give for each image (default: 5)")
    parser.add_argument("--abstain", action=argparse.BooleanOptionalAction, help="give a status (default: if it can)")
    args = parser.parse_args()
    if args.top_k < 1:
        parser.error("--top-k must be at least 1")

    session, status_graph = open_graph(Path(__file__).with_name("model.onnx")), Path(__file__).with_name("status.onnx")
    abstains = status_graph.exists() if args.abstain is None else args.abstain
    status_rule = open_graph(status_graph) if abstains else None
    notes = session.get_modelmeta().custom_metadata_map
    labels, task, settings = (json.loads(notes[name]) for name in ("labels", "problem_type", "preprocessing"))
    quantity = Quantity(**json.loads(notes["measured"])) if "measured" in notes else None
    processor = Preprocessor.of(settings)
    offset, gain = processor.normalisation()

    failures = 0
    for path in expand_folders(args.paths, {}):
        try:
            pixel_values = processor.pixels(path)[None] * gain + offset
            logits, pooled = session.run(["logits", "pooled"], {"pixel_values": pixel_values})
            record = {"path": path, **answers_of(logits, labels, task, quantity, args.top_k)[0]}
            if status_rule:
                (status,) = status_rule.run(None, {"logits": logits, "pooled": pooled})
                record["status"] = STATUSES[int(status[0])]
        except ImageError as error:
            record = {"path": path, "error": str(error).removeprefix(f"{path}: ")}
            failures += 1
        print(json.dumps(record), flush=True)
    if failures:
        sys.exit(f"vitkit: error: {SOME_UNREADABLE.format(failures)}")


if __name__ == "__main__":
    main()
