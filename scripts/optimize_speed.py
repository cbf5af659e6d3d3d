"""What `vitkit optimize` gains and loses on real photo sets, measured on the test photos that it never sees.

    python scripts/optimize_speed.py SETS --work DIR [--sets NAME ...] [--whole] [--model BACKBONE]

SETS holds NAME/train, NAME/test and NAME-few.csv. Models and results stay in DIR, so sets can be run one at a time; the
table has all that are there. Speeds are from pixels to logits, in turns with ONNX Runtime's fp32 on the unoptimised
model, an image to a core. With --nncf, which needs `pip install nncf`, its static int8 on OpenVINO takes turns too.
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
from runtimes import openvino

from vitkit import Classifier
from vitkit.data.sources import load_data
from vitkit.features.backbones import default_backbone
from vitkit.formats.onnx_format import to_onnx
from vitkit.formats.opening import open_model
from vitkit.formats.runtime import import_openvino
from vitkit.inference.engines import EngineOutputs
from vitkit.inference.engines.onnx_runtime import OnnxEngine
from vitkit.inference.streaming import outputs_for
from vitkit.support.machine import computing_cores, fast_half_precision
from vitkit.support.ownership import INT8_GRAPH

ROUNDS = 40


def run(*arguments):
    """A command's result, and its seconds as a whole process."""
    start, command = time.perf_counter(), [sys.executable, "-m", "vitkit", *map(str, arguments), "--json"]
    done = subprocess.run(command, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout), time.perf_counter() - start


def pixels_of(images, model):
    return np.stack([model.image_processor.pixels(image) for image in images])


def seconds(engine, pixels):
    start = time.perf_counter()
    engine(pixels)
    return time.perf_counter() - start


def nncf_engine(graph, processor, pixels):
    """As NNCF's manual has it for a transformer, with every shape fixed."""
    sys.modules["openvino_telemetry"] = None  # NNCF would report through it.
    runtime, (offset, gain) = import_openvino(), processor.normalisation()
    import nncf

    model = runtime.Core().read_model(graph)
    model.reshape([1, *pixels.shape[1:]])
    photos = nncf.Dataset(list(pixels[:, None] * gain + offset))
    small = nncf.quantize(model, photos, model_type=nncf.ModelType.TRANSFORMER, subset_size=len(pixels))
    run = openvino(small, processor, "bf16" if fast_half_precision("cpu") else "f32", 1, image_per_core=True)

    def engine(batch):
        return EngineOutputs(run(torch.from_numpy(batch)).numpy())

    engine.batch_size = 8 * computing_cores()
    return engine


def compare(model, fast, data, with_nncf):
    answers, test = cached_answers(model, data, "fp32")
    exact, chosen = open_model(model, as_transformers=True), open_model(fast, as_transformers=True)
    targets = test.targets(exact.config.labels, test.task)
    graph, processor, few = to_onnx(exact), exact.image_processor, test.sample(4 * computing_cores())
    engines = {"": (Classifier(fast).engine, chosen)}
    if with_nncf:
        photos = pixels_of(load_data(data).splits["train"].sample(30), exact)
        engines["nncf_"] = nncf_engine(graph, processor, photos), exact
    turns = [(engine, pixels_of(few, of)) for engine, of in [(OnnxEngine(graph, processor), exact), *engines.values()]]
    rounds = np.array([[seconds(*turn) for turn in turns] for _ in range(ROUNDS + 1)][1:])  # The first warms up.
    row = {"accuracy": 100 * float((answers.logits.argmax(1) == targets).mean())}
    for column, (prefix, (engine, of)) in enumerate(engines.items(), 1):
        labels = outputs_for(test, engine, of.image_processor, "testing").logits.argmax(1)
        row[f"{prefix}drop"] = row["accuracy"] - 100 * float((labels == targets).mean())
        row[f"{prefix}changed"] = 100 * float((labels != answers.logits.argmax(1)).mean())
        row[f"{prefix}speedup"] = float(np.median(rounds[:, 0] / rounds[:, column]))
    return row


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
    parser.add_argument("--nncf", action="store_true")
    parser.add_argument("--time-limit", type=float, default=3)
    args = parser.parse_args()
    work = args.work / f"{Path(args.model).name}-{'whole' if args.whole else 'few'}"
    for name in set_names(args.folder) if args.sets is None else args.sets:
        data = args.folder / (name if args.whole else f"{name}-few.csv")
        model, fast = work / name, work / f"{name}-fast"
        if not (model / "model.safetensors").exists():
            run("train", data, "--model", args.model, "--output", model, "--overwrite")
        options = "--max-drop", args.max_drop, "--time-limit", args.time_limit
        found, took = run("optimize", model, data, *options, "--output", fast, "--overwrite")
        row = {"set": name, "chosen": found["chosen"], "seconds": took, "megabytes": megabytes(fast)}
        (work / f"{name}.json").write_text(json.dumps(row | compare(model, fast, data, args.nncf)))

    rows = [json.loads(file.read_text()) for file in sorted(work.glob("*.json"))]
    mean = {key: statistics.mean(row[key] for row in rows) for key in rows[0] if key not in ("set", "chosen")}
    print(f"{hardware()}\n{work.name}")
    print("| set | chosen |", " | ".join(mean), "|")
    print("|---|---|" + "---:|" * len(mean))
    for row in [*rows, mean | {"set": "Mean", "chosen": ""}]:
        print(f"| {row['set']} | {row['chosen']} |", " | ".join(f"{row[key]:.2f}" for key in mean), "|")


if __name__ == "__main__":
    main()
