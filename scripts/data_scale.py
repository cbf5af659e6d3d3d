"""Time and peak memory as the data and the classes grow, and for very large images.

python scripts/data_scale.py [--counts 10000 100000]
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from common import hardware, measure
from PIL import Image

READ_ONE = """
import json, resource, sys, time
from transformers import ViTImageProcessor
from transformers.image_utils import load_image
from vitkit import VitkitImageProcessor
ours, theirs = VitkitImageProcessor(), ViTImageProcessor()
peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
before, start = peak(), time.perf_counter()
ours(sys.argv[2]) if sys.argv[1] == "vitkit" else theirs(load_image(sys.argv[2]))
print(json.dumps({"read_seconds": time.perf_counter() - start, "extra_mb": peak() - before}))
"""
FIT_HEAD = """
import json, sys, time, numpy as np, torch
from vitkit.data.splits import Split
from vitkit.heads.ridge import Problem, solve
classes, labels_each, rng = int(sys.argv[1]), int(sys.argv[2]), np.random.default_rng(0)
ids = np.stack([np.arange(10 * classes) % classes, *rng.integers(classes, size=(labels_each - 1, 10 * classes))], 1)
features = (torch.randn(classes, 768)[ids].sum(1) + 4 * torch.randn(len(ids), 768)) / (768 * (16 + labels_each)) ** 0.5
split, start = Split.of(ids, [tuple(set(map(str, row))) for row in ids]), time.perf_counter()
task = split.task
solve(features.numpy(), Problem.of(task, task.labels(split, list(map(str, range(classes))))))
print(json.dumps({"fit_seconds": time.perf_counter() - start}))
"""
READ_LARGEST = "import sys, vitkit; vitkit.read_image(sys.argv[1], min_side=672); print('{}')"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", type=int, nargs="*", default=[10_000, 100_000])
    args, rng = parser.parse_args(), np.random.default_rng(0)
    print(hardware())
    with tempfile.TemporaryDirectory() as scratch:
        photos, model, written = Path(scratch, "photos"), Path(scratch, "model"), 0
        for count in sorted(args.counts):
            for i in range(written, count):
                (photos / str(i % 10)).mkdir(parents=True, exist_ok=True)
                Image.fromarray(rng.integers(0, 256, (32, 32, 3), np.uint8)).save(photos / str(i % 10) / f"{i}.jpg")
            written = count
            train = "train", photos, "--output", model, "--model", "vit-pico-28", "--epochs", 1, "--cache-gib", 0
            for command in ("inspect", photos), (*train, "--overwrite"), ("predict", model, photos):
                run = measure("-m", "vitkit", *command, "--json")
                print(f"{command[0]}, {count} files: {run['seconds']:.1f} s, {run['peak_gb']:.2f} GB", flush=True)

        large = Path(scratch, "large.jpg")
        Image.fromarray(rng.integers(0, 256, (75, 100, 3), np.uint8)).resize((11547, 8660)).save(large)
        for library in "vitkit", "transformers":
            run = measure("-c", READ_ONE, library, large)
            print(f"100-megapixel JPEG, {library}: {run['read_seconds']:.2f} s, {run['extra_mb']:.0f} MB more")
        Image.new("RGBA", (17_290, 17_290), (9, 99, 199, 128)).save(large.with_suffix(".png"), compress_level=1)
        run = measure("-c", READ_LARGEST, large.with_suffix(".png"))
        print(f"299-megapixel RGBA PNG: {run['seconds']:.1f} s, {run['peak_gb']:.2f} GB")
    for labels_each in 1, 3:
        for classes in 200, 2000:
            run = measure("-c", FIT_HEAD, classes, labels_each)
            print(
                f"head, {classes} classes, {labels_each} an image: {run['fit_seconds']:.1f} s, {run['peak_gb']:.2f} GB"
            )


if __name__ == "__main__":
    main()
