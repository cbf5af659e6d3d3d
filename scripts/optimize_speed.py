"""What `vitkit optimize` gains and loses on real photo sets, measured on the test photos that it never sees.

    python scripts/optimize_speed.py SETS --work DIR [--sets NAME ...] [--whole] [--model BACKBONE]

SETS holds NAME/train, NAME/test and NAME-few.csv. Models and results stay in DIR, so sets can be run one at a time; the
table has all that are there. Speeds are from pixels to logits, in turns with ONNX Runtime's fp32 on the unoptimised
model, an image to a core.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch
from common import cached_answers, hardware, set_names

from vitkit import Classifier
from vitkit.features.backbones import default_backbone
from vitkit.formats.onnx_format import to_onnx
from vitkit.formats.opening import open_model
from vitkit.inference.engines.onnx_runtime import OnnxEngine
from vitkit.inference.engines.workers import computing_cores
from vitkit.inference.streaming import outputs_for
from vitkit.support.ownership import INT8_GRAPH

ROUNDS = 5


def run(*arguments):
    """A command's result, and its seconds as a whole process."""
    start, command = time.perf_counter(), [sys.executable, "-m", "vitkit", *map(str, arguments), "--json"]
    done = subprocess.run(command, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout), time.perf_counter() - start


def pixels_of(images, model):
    return torch.from_numpy(np.stack([model.image_processor.pixels(image) for image in images]))


def seconds(engine, pixels):
    start = time.perf_counter()
    for batch in pixels.split(engine.batch_size):
        engine(batch)
    return time.perf_counter() - start


def compare(model, fast, data):
    answers, test = cached_answers(model, data)
    exact, chosen = open_model(model, as_transformers=True), open_model(fast, as_transformers=True)
    targets = test.targets(exact.config.labels, test.task)
    engine = Classifier(fast).engine
    logits = outputs_for(test, engine, chosen.image_processor, "testing").logits
    before, after = (100 * float((each.argmax(1) == targets).mean()) for each in (answers.logits, logits))
    peer, few = OnnxEngine(to_onnx(exact), exact.image_processor), test.sample(4 * computing_cores())
    turns = (peer, pixels_of(few, exact)), (engine, pixels_of(few, chosen))
    rounds = [[seconds(*turn) for turn in turns] for _ in range(ROUNDS + 1)][1:]  # The first prepares the kernels.
    return {"accuracy": before, "drop": before - after, "speedup": statistics.median(a / b for a, b in rounds)}


def megabytes(folder):
    """Of the weights that run."""
    graph = folder / INT8_GRAPH
    return (graph if graph.exists() else folder / "model.safetensors").stat().st_size / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, metavar="SETS")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--sets", nargs="*", help="with no names, only print the table")
    parser.add_argument("--whole", action="store_true", help="all of train/, and not the few-image draw")
    parser.add_argument("--model", default=default_backbone())
    parser.add_argument("--max-drop", type=float, default=1)
    args = parser.parse_args()
    work = args.work / f"{Path(args.model).name}-{'whole' if args.whole else 'few'}"
    for name in set_names(args.folder) if args.sets is None else args.sets:
        data = args.folder / (name if args.whole else f"{name}-few.csv")
        model, fast = work / name, work / f"{name}-fast"
        if not (model / "model.safetensors").exists():
            run("train", data, "--model", args.model, "--output", model, "--overwrite")
        found, took = run("optimize", model, data, "--max-drop", args.max_drop, "--output", fast, "--overwrite")
        row = {"set": name, "chosen": found["chosen"], "seconds": took, "megabytes": megabytes(fast)}
        (work / f"{name}.json").write_text(json.dumps(row | compare(model, fast, data)))

    rows = [json.loads(file.read_text()) for file in sorted(work.glob("*.json"))]
    mean = {key: statistics.mean(row[key] for row in rows) for key in rows[0] if key not in ("set", "chosen")}
    print(f"{hardware()}\n{work.name}")
    print(
        "| Set | What `optimize` chose | Seconds | Exact accuracy | Points lost on `test/` | MB | Over ONNX Runtime |"
    )
    print("|---|---|---:|---:|---:|---:|---:|")
    line = "| {set} | {chosen} | {seconds:.0f} | {accuracy:.1f} | {drop:.1f} | {megabytes:.0f} | {speedup:.2f} |"
    for row in [*rows, mean | {"set": "Mean", "chosen": ""}]:
        print(line.format(**row))


if __name__ == "__main__":
    main()
