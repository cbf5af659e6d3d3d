"""Test accuracy at other image sizes, with the outliers of the positions carried over and with plain interpolation.

python scripts/image_sizes.py SETS --sizes 128 160     # SETS as for transfer.py
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from common import hardware, set_names

import vitkit
from vitkit.features.backbones import default_backbone


def accuracies(sets, names, backbone, size, bicubic):
    with tempfile.TemporaryDirectory() as scratch:
        base = Path(scratch, "base")
        vitkit.ViTModel.from_pretrained(backbone, image_size=size, bicubic_positions=bicubic).save_pretrained(base)
        for name in names:
            data = sets / f"{name}-few.csv"
            yield vitkit.evaluate(vitkit.train(data, Path(scratch, name), model=base).output, data).accuracy


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", type=Path)
    parser.add_argument("--sizes", type=int, nargs="+", default=[128, 160])
    parser.add_argument("--model", default=default_backbone())
    parser.add_argument("--only", nargs="+")
    args = parser.parse_args()
    names = args.only or set_names(args.sets)
    print(hardware(), names, sep="\n")
    for size in args.sizes:
        for bicubic in False, True:
            scores = list(accuracies(args.sets, names, args.model, size, bicubic))
            cells = " | ".join(f"{100 * score:.1f}" for score in [*scores, statistics.mean(scores)])
            print(f"| {size}, {'bicubic' if bicubic else 'vitkit'} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
