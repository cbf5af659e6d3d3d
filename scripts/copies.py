"""How many planted copies are found as near-duplicates, and how many other images are joined.

    python scripts/copies.py SETS

SETS is as for transfer.py. Every copy loses up to 4% at each edge, is shrunk to 50-90%, and is saved as a JPEG of
quality 60 to 90, under a name that gives nothing away.
"""

import argparse
import random
import tempfile
import time
from pathlib import Path

from common import hardware, set_names
from PIL import Image, ImageEnhance

from vitkit.data.audit import audit, require_readable
from vitkit.data.duplicates.finding import near_duplicates
from vitkit.data.duplicates.links import members
from vitkit.data.sources import load_data

COPIES = 40


def cropped(image, rng, most):
    left, top, right, bottom = (rng.uniform(0, most) * side for side in image.size * 2)
    return image.crop((left, top, image.width - right, image.height - bottom))


def augmented(image, rng):
    """Mirrored or not, rotated by up to 15 degrees, cropped by up to a fifth, and up to a quarter lighter or darker."""
    image = rng.choice([image, image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)])
    image = cropped(image.rotate(rng.uniform(-15, 15), Image.Resampling.BILINEAR), rng, 0.06)
    return ImageEnhance.Brightness(image).enhance(rng.uniform(0.75, 1.25))


CHANGES = {
    "plain": lambda image, rng: image,
    "mirrored": lambda image, rng: image.transpose(Image.Transpose.FLIP_LEFT_RIGHT),
    "turned": lambda image, rng: image.transpose(rng.choice(list(Image.Transpose)[1:])),
    "augmented": augmented,
}


def plant(pairs, change, folder):
    """For each copy, the index of its source, and its own (file, class)."""
    rng = random.Random(0)
    for index in rng.sample(range(len(pairs)), COPIES):
        file, label = pairs[index]
        image, scale = cropped(change(Image.open(file).convert("RGB"), rng), rng, 0.04), rng.uniform(0.5, 0.9)
        copy = f"{folder}/{index}.jpg"
        image.resize([round(scale * side) for side in image.size]).save(copy, quality=rng.randint(60, 90))
        yield index, (copy, label)


def measure(folder, change):
    pairs = [(str(file), file.parent.name) for file in sorted(folder.glob("*/*"))]
    with tempfile.TemporaryDirectory() as scratch:
        sources, copies = zip(*plant(pairs, change, scratch), strict=True)
        data = load_data([*pairs, *copies])
        checked = audit(data, with_sketches=True)
        require_readable(data, checked, skip=False)
        start = time.perf_counter()
        groups = near_duplicates(data.splits["train"], checked.sketches).copies
        seconds = time.perf_counter() - start
    found = sum(groups[list(sources)] == groups[len(pairs) :])
    others = members(groups[: len(pairs)])
    return (
        f"{found} of {COPIES} copies found; {sum(map(len, others))} of the set's own {len(pairs)} images joined, "
        f"in {len(others)} groups; {seconds:.1f} s"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sets", type=Path)
    sets = parser.parse_args().sets
    print(hardware(), flush=True)
    for name in set_names(sets):
        for kind, change in CHANGES.items():
            print(f"{name}, {kind}: {measure(sets / name / 'train', change)}", flush=True)
