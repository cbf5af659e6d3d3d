"""How long a user waits, as whole processes: for one answer, and for `train` again after one label has changed.

    python scripts/waiting.py PHOTOS... [--counts 60 2000]

PHOTOS have a subfolder for each class. Each count is drawn from all that lies under them. Times are medians, in
turns with a process that only imports torch.
"""

import argparse
import csv
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import hardware

import vitkit
from vitkit.data.files import walk_images

IMPORT_TORCH = "-c", "import torch"


def seconds(*arguments):
    start = time.perf_counter()
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)
    return time.perf_counter() - start


def in_turns(title, rounds, command):
    """`command` gives the arguments for a round."""
    own, torch = zip(*((seconds(*command(turn)), seconds(*IMPORT_TORCH)) for turn in range(rounds)), strict=True)
    own, torch = statistics.median(own), statistics.median(torch)
    print(f"{title}: {own:.2f} s, {own / torch:.2f} times torch's {torch:.2f}", flush=True)
    return own


def train_again(files, desk, rounds):
    def command(changed):
        rows = [(file, Path(files[-1] if index == changed else file).parent.name) for index, file in enumerate(files)]
        with (desk / "labels.csv").open("w", newline="") as manifest:
            csv.writer(manifest).writerows([("file", "label"), *rows])
        return "-m", "vitkit", "train", desk / "labels.csv", "--output", desk / "model", "--overwrite"

    first = seconds(*command(None))
    again = in_turns(f"train again, {len(files)} photos", rounds, command)
    print(f"  that is {again / first:.3f} of the first run's {first:.1f} s")


def first_answer(model, photo):
    taken = []
    next(vitkit.Classifier(model).stream(taken.append(photo) or photo for _ in range(100)))
    print(f"stream: {len(taken)} taken before the first answer")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", type=Path, nargs="+")
    parser.add_argument("--counts", type=int, nargs="+", default=[60])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    files = [file for folder in args.photos for file in walk_images(str(folder.resolve()), {})]
    print(hardware())
    with tempfile.TemporaryDirectory() as scratch:
        desk, model = Path(scratch), Path(scratch, "model")
        os.environ["VITKIT_CACHE"] = str(desk / "cache")
        for count in args.counts:
            vitkit.cache(clear=True)
            train_again(sorted(random.Random(0).sample(files, count)), desk, args.rounds)
        in_turns("predict, one photo", 3 * args.rounds, lambda _: ("-m", "vitkit", "predict", model, files[0]))
        first_answer(model, files[0])
        vitkit.export(model, format="standalone", output=desk / "alone")
        in_turns("standalone, one photo", args.rounds, lambda _: (desk / "alone/predict.py", files[0]))
        print(f"  it has {sum(file.stat().st_size for file in (desk / 'alone').glob('*.*')) / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
