"""Label images with the model in this folder, one line of JSON each: python predict.py IMAGE_OR_FOLDER...

A program can import `classify` from here.
"""

import argparse
import json
import sys
from functools import cache
from pathlib import Path
from typing import Any

from ..data.files import expand_folders
from ..formats.runtime import import_onnxruntime
from ..heads.predictions import answers_of
from ..image_reading import ImageError
from ..preprocessor import Preprocessor
from ..quantity import Quantity
from ..support.answers import SOME_UNREADABLE, STATUSES

_MODEL, _STATUS_RULE = Path(__file__).with_name("model.onnx"), Path(__file__).with_name("status.onnx")


@cache
def _session(graph: Path) -> Any:
    onnxruntime = import_onnxruntime()
    try:
        return onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's errors share no base class.
        raise OSError(f"{graph} is missing or damaged; copy or export it again") from error


@cache
def _notes() -> dict[str, Any]:
    return {name: json.loads(text) for name, text in _session(_MODEL).get_modelmeta().custom_metadata_map.items()}


def classify(image: Any, top_k: int = 5, abstain: bool | None = None) -> dict[str, Any]:
    """One image's "predictions", best first, and its "status" if the model can abstain.

    The image is an RGB array, a PIL image, bytes or a path. OpenCV's frames are BGR: give `frame[..., ::-1]`.
    """
    if top_k < 1:
        raise ValueError(f"top_k must be at least 1, not {top_k}")
    session, notes = _session(_MODEL), _notes()
    processor = Preprocessor.of(notes["preprocessing"])
    offset, gain = processor.normalisation()
    logits, pooled = session.run(["logits", "pooled"], {"pixel_values": processor.pixels(image)[None] * gain + offset})
    quantity = Quantity(**notes["measured"]) if "measured" in notes else None
    (answer,) = answers_of(logits, notes["labels"], notes["problem_type"], quantity, top_k)
    if abstain or (abstain is None and _STATUS_RULE.exists()):
        (status,) = _session(_STATUS_RULE).run(None, {"logits": logits, "pooled": pooled})
        answer["status"] = STATUSES[int(status[0])]
    return answer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", metavar="PATH", help="image files, or folders to search")
    parser.add_argument("--top-k", type=int, default=5, metavar="K", help="labels to give for each image (default: 5)")
    parser.add_argument("--abstain", action=argparse.BooleanOptionalAction, help="give a status (default: if it can)")
    args = parser.parse_args()
    if args.top_k < 1:
        parser.error("--top-k must be at least 1")

    failures = 0
    for path in expand_folders(args.paths, {}):
        try:
            record = {"path": path, **classify(path, args.top_k, args.abstain)}
        except ImageError as error:
            record = {"path": path, "error": str(error).removeprefix(f"{path}: ")}
            failures += 1
        except OSError as error:
            sys.exit(f"vitkit: error: {error}")
        print(json.dumps(record), flush=True)
    if failures:
        sys.exit(f"vitkit: error: {SOME_UNREADABLE.format(failures)}")


if __name__ == "__main__":
    main()
