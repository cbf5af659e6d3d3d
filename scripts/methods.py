"""From how many images each `--method` is the most accurate, for the small backbone.

    python scripts/methods.py SETS --results methods.json     # SETS as for transfer.py

Every method trains on the same images, drawn from train/, and is scored on test/. Each result is saved as it comes, so
the same command resumes. Time is that of `vitkit.train`, with the feature cache off.
"""

import argparse
import itertools
import json
import os
import statistics
import tempfile
import time
from pathlib import Path

from common import draw, hardware, set_names

import vitkit
from vitkit.features.backbones import small_backbone

METHODS = "head", "blocks", "lora", "full"


def run(folder, per_class, method, image_size):
    pairs, _ = draw(folder / "train", per_class, seed=0)
    with tempfile.TemporaryDirectory() as scratch:
        start = time.perf_counter()
        trained = vitkit.train(pairs, scratch, model=small_backbone(), method=method, image_size=image_size)
        seconds = time.perf_counter() - start
        return {"accuracy": vitkit.evaluate(trained.output, folder / "test").accuracy, "seconds": seconds}


def print_table(results, names, counts):
    print("| Images a class | Method |", " | ".join(names), "| Mean | Mean seconds |")
    print("|---:|---|" + "---:|" * (len(names) + 2))
    for per_class, method in itertools.product(counts, METHODS):
        row = [results[f"{per_class}/{name}/{method}"] for name in names]
        accuracies = [100 * result["accuracy"] for result in row]
        cells = [f"{accuracy:.1f}" for accuracy in [*accuracies, statistics.mean(accuracies)]]
        seconds = statistics.mean(result["seconds"] for result in row)
        print(f"| {per_class} | `{method}` |", " | ".join(cells), f"| {seconds:.0f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sets", type=Path)
    parser.add_argument("--results", type=Path, required=True)
    parser.add_argument("--per-class", type=int, nargs="+", default=[5, 20, 70])
    parser.add_argument("--image-size", type=int)
    parser.add_argument("--only", nargs="+", metavar="SET")
    args = parser.parse_args()

    os.environ["VITKIT_CACHE_GIB"] = "0"
    names = args.only or set_names(args.sets)
    results = json.loads(args.results.read_text()) if args.results.exists() else {}
    print(hardware(), flush=True)
    for per_class, name, method in itertools.product(args.per_class, names, METHODS):
        key = f"{per_class}/{name}/{method}"
        if key not in results:
            results[key] = run(args.sets / name, per_class, method, args.image_size)
            args.results.write_text(json.dumps(results, indent=1))
    print_table(results, names, args.per_class)


if __name__ == "__main__":
    main()
