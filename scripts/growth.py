"""How the time and peak memory of `train` and `review` grow with the number of photos.

    python scripts/growth.py [--counts 2000 20000 200000] [--model BACKBONE]

The photos are made-up 32-pixel JPEGs in ten classes. The backbone is by default a tiny random one, so that encoding,
which takes the same time for every photo, hides nothing.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from common import hardware, measure
from PIL import Image

from vitkit import ViTConfig, ViTForImageClassification

TINY = {"image_size": 32, "patch_size": 8, "hidden_size": 64, "intermediate_size": 128}
TINY |= {"num_hidden_layers": 2, "num_attention_heads": 2}


def add_photos(folder, start, stop):
    tints = np.random.default_rng(0).normal(128, 20, (10, 3))
    for index in range(start, stop):
        blotches = np.random.default_rng(index).normal(tints[index % 10], 50, (8, 8, 3))
        (folder / f"class-{index % 10}").mkdir(parents=True, exist_ok=True)
        photo = Image.fromarray(blotches.clip(0, 255).astype(np.uint8)).resize((32, 32))
        photo.save(folder / f"class-{index % 10}" / f"{index}.jpg")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--counts", type=int, nargs="+", default=[2000, 20_000, 200_000])
    parser.add_argument("--model")
    args = parser.parse_args()
    print(hardware())
    with tempfile.TemporaryDirectory() as scratch:
        desk, counts = Path(scratch), sorted(args.counts)
        ViTForImageClassification(ViTConfig(**TINY)).save_pretrained(desk / "tiny")
        for before, count in zip([0, *counts], counts, strict=False):
            add_photos(desk / "photos", before, count)
            for command, flag, name in ("train", "--output", "model"), ("review", "--report", "review.html"):
                words = command, desk / "photos", "--model", args.model or desk / "tiny", flag, desk / name
                cache = str(desk / f"cache-{command}-{count}")
                run = measure("-m", "vitkit", *words, "--overwrite", "--json", VITKIT_CACHE=cache)
                print(f"{command}, {count:,} photos: {run['seconds']:.1f} s, {run['peak_gb']:.2f} GB", flush=True)


if __name__ == "__main__":
    main()
