"""What a large model teaches a small one through unlabelled photos, and what names teach with no photos.

    python scripts/teaching.py teacher SETS     # SETS as for transfer.py
    python scripts/teaching.py names MANIFEST   # scored on its test split, or on all of it

`teacher` draws 10 labelled images a class with each of three seeds. The rest of train/ is unlabelled.
"""

import argparse
import random
import statistics
import tempfile
from pathlib import Path

import torch
from common import hardware

import vitkit
from vitkit.data.audit import audit, require_readable
from vitkit.data.sources import load_data
from vitkit.formats.opening import open_classifier
from vitkit.inference.features import FeatureReader
from vitkit.machine import pick_device
from vitkit.training.plan import TEXT_PAIRED_MODEL
from vitkit.training.probing import logits_for

PER_CLASS, SEEDS = 10, 3


def accuracy(result, source):
    """From the feature cache, since every model here has one of two frozen backbones."""
    data, model = load_data(source), open_classifier(result.output)
    require_readable(data, audit(data), skip=False)
    split = list(data.splits.values())[-1]
    logits, _ = logits_for(FeatureReader(model, pick_device()), split, "testing")
    targets = torch.from_numpy(split.targets(model.config.labels, model.config.task))
    return 100 * float((logits.argmax(1) == targets).float().mean())


def draw(folder, seed, unlabelled):
    """Labelled pairs. The other images are linked into `unlabelled`."""
    unlabelled.mkdir()
    pairs = []
    for subfolder in sorted(folder.resolve().iterdir()):
        files = sorted(subfolder.iterdir())
        random.Random(seed).shuffle(files)
        pairs += [(file, subfolder.name) for file in files[:PER_CLASS]]
        for file in files[PER_CLASS:]:
            (unlabelled / f"{subfolder.name}-{file.name}").symlink_to(file)
    return pairs


def teacher(sets, only):
    for name in only or sorted(file.name.removesuffix("-few.csv") for file in sets.glob("*-few.csv")):
        rows = []
        for seed in range(SEEDS):
            with tempfile.TemporaryDirectory() as scratch:
                more = Path(scratch, "more")
                pairs = draw(sets / name / "train", seed, more)
                large = vitkit.train(pairs, Path(scratch, "large"), model=TEXT_PAIRED_MODEL)
                alone = vitkit.train(pairs, Path(scratch, "alone"))
                taught = vitkit.train(pairs, Path(scratch, "taught"), teacher=large.output, unlabelled=more)
                rows.append([accuracy(each, sets / name / "test") for each in (large, alone, taught)])
        means = [f"{statistics.mean(column):.1f}" for column in zip(*rows, strict=True)]
        gains = ", ".join(f"{taught - alone:+.1f}" for _, alone, taught in rows)
        print(f"{name}: teacher, student alone, taught: {', '.join(means)}; gain by seed {gains}", flush=True)


def names(manifest):
    data = load_data(manifest)
    with tempfile.TemporaryDirectory() as scratch:
        runs = {"names alone": vitkit.train(classes=data.classes, output=Path(scratch, "names"))}
        for per_class in (1, 10) if "test" in data.splits else ():
            train = data.splits["train"].even_sample(per_class * len(data.classes), seed=0)
            pairs = [(image, label) for image, (label,) in zip(train, train.labels, strict=True)]
            for title, classes in ("images alone", None), ("with the names", data.classes):
                output = Path(scratch, f"{per_class} {title}")
                runs[f"{per_class} a class, {title}"] = vitkit.train(
                    pairs, output, model=TEXT_PAIRED_MODEL, classes=classes
                )
        for title, result in runs.items():
            print(f"{title}: {accuracy(result, manifest):.1f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=("teacher", "names"))
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", metavar="SET")
    args = parser.parse_args()
    print(hardware(), flush=True)
    if args.job == "teacher":
        teacher(args.data, args.only)
    else:
        names(args.data)
