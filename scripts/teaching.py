"""What a large model teaches a small one through unlabelled photos, and what names teach with no photos.

    python scripts/teaching.py teacher SETS     # SETS as for transfer.py
    python scripts/teaching.py names MANIFEST   # scored on its test split, or on all of it

`teacher` draws 10 labelled images a class with each of three seeds. The rest of train/ is unlabelled.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from common import cached_answers, draw, hardware, set_names

import vitkit
from vitkit.data.sources import load_data
from vitkit.features.backbones import small_backbone

PER_CLASS, SEEDS = 10, 3


def accuracy(result, source):
    """From the feature cache, since every model here has one of two frozen backbones."""
    answers, split = cached_answers(result.output, source)
    said = [(result.metrics["classes"][i],) for i in answers.logits.argmax(1)]
    return 100 * statistics.mean(guess == truth for guess, truth in zip(said, split.labels, strict=True))


def link_into(folder, pairs):
    folder.mkdir()
    for file, label in pairs:
        (folder / f"{label}-{file.name}").symlink_to(file)


def teacher(sets, only):
    for name in only or set_names(sets):
        rows = []
        for seed in range(SEEDS):
            with tempfile.TemporaryDirectory() as scratch:
                more = Path(scratch, "more")
                pairs, left_over = draw(sets / name / "train", PER_CLASS, seed)
                link_into(more, left_over)
                large = vitkit.train(pairs, Path(scratch, "large"))
                alone = vitkit.train(pairs, Path(scratch, "alone"), model=small_backbone())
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
                runs[f"{per_class} a class, {title}"] = vitkit.train(pairs, output, classes=classes)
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
