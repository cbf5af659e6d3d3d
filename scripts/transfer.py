"""Accuracy against minutes on real photo sets, for vitkit and its peers.

    python scripts/transfer.py SETS --results transfer.json --plot transfer.png

SETS holds a folder for each set, with train/ and test/, and beside it NAME-few.csv, a draw of a few training images.
The draws few-2 and few-3 take as many others from train/, and full takes them all. Each result is saved as it comes, so
the same command resumes. Time is that of the whole training process, with the weights downloaded and an empty feature
cache. The fastai peer needs `pip install fastai fastprogress==1.0.3`.
"""

import argparse
import csv
import itertools
import json
import random
import statistics
import tempfile
from collections import Counter
from pathlib import Path

from common import cached_answers, hardware, measure, set_names

from vitkit.heads.tasks import SINGLE_LABEL

VITKIT = {
    "vitkit": [],
    "vitkit, small": ["--model", "facebook/dinov2-small"],
    "vitkit, 3 min": ["--time-limit", 3],
    "vitkit, 10 min": ["--time-limit", 10],
    **{f"vitkit, {method}": ["--method", method] for method in ("blocks", "lora", "full")},
}
PEERS = {f"{peer}, {minutes} min": (peer, minutes) for peer in ("fastai", "timm", "trainer") for minutes in (1, 3, 10)}
PEERS |= {"resnet50, 10 min": ("resnet50", 10), "sklearn": ("sklearn", 10)}
FEW_DRAWS = "few", "few-2", "few-3"


def manifest_for(sets, name, draw, scratch):
    if draw == "few":
        return sets / f"{name}-few.csv"
    train, test = (sorted((sets / name / split).resolve().glob("*/*")) for split in ("train", "test"))
    if draw in FEW_DRAWS:
        listed = csv.DictReader((sets / f"{name}-few.csv").read_text().splitlines())
        counts, rng = Counter(row["label"] for row in listed if row["split"] == "train"), random.Random(draw)
        of_class = {label: [image for image in train if image.parent.name == label] for label in counts}
        train = [image for label, count in counts.items() for image in rng.sample(of_class[label], count)]
    with (scratch / "draw.csv").open("w", newline="") as file:
        rows = [[image, image.parent.name, image.parts[-3]] for image in train + test]
        csv.writer(file).writerows([["file", "label", "split"], *rows])
    return scratch / "draw.csv"


def run(contender, manifest, scratch):
    if contender in PEERS:
        peer, minutes = PEERS[contender]
        result = measure(Path(__file__).with_name("peers.py"), peer, manifest, minutes)
        return {key: result[key] for key in ("seconds", "peak_gb", "accuracy")}
    command = "-m", "vitkit", "train", manifest, "--output", scratch / "model", "--json", *VITKIT[contender]
    trained = measure(*command, VITKIT_CACHE=str(scratch / "cache"))
    answers, test = cached_answers(scratch / "model", manifest)  # Most contenders share a backbone.
    right = answers.logits.argmax(1) == test.targets(trained["classes"], SINGLE_LABEL)
    kept = {key: trained[key] for key in ("seconds", "peak_gb", "model", "method", "tried") if key in trained}
    return kept | {"accuracy": float(right.mean()), "printed_accuracy": trained["accuracy"]}


def complete_rows(results, names, draws):
    """For each contender, each set's means over those of the draws that it has run on every set."""
    rows = {}
    for contender in VITKIT | PEERS:
        by_draw = [[results.get(f"{draw}/{name}/{contender}") for name in names] for draw in draws]
        if done := list(filter(all, by_draw)):
            by_set = zip(*done, strict=True)
            rows[contender] = [
                {key: mean(runs, key) for key in ("accuracy", "seconds")} | {"draws": len(done)} for runs in by_set
            ]
    return rows


def mean(row, key):
    return statistics.mean(result[key] for result in row)


def print_table(rows, names):
    print("| Contender |", " | ".join(names), "| Mean | Mean seconds | Draws |")
    print("|---|" + "---:|" * (len(names) + 3))
    for contender, row in rows.items():
        cells = [f"{100 * result['accuracy']:.1f}" for result in row] + [f"{100 * mean(row, 'accuracy'):.1f}"]
        cells += [f"{mean(row, 'seconds'):.0f}", str(row[0]["draws"])]
        print(f"| {contender} |", " | ".join(cells), "|")


def minutes_of(contender, row):
    """A peer that overruns is not marked down for it."""
    used = mean(row, "seconds") / 60
    return min(used, PEERS[contender][1]) if contender in PEERS else used


def plot(rows, path):
    from matplotlib.figure import Figure

    figure = Figure((6.5, 3.8), dpi=120, layout="constrained")
    axes = figure.subplots()
    titles = {
        "vitkit": "vitkit",
        "sklearn": "scikit-learn, on the same frozen backbone",
        "fastai": "fastai, ResNet-18",
        "timm": "timm, ResNet-18",
        "trainer": "Trainer, ViT-B/16",
    }
    for library, title in titles.items():
        timed = [name for name in rows if name == library or (name.startswith(library) and "min" in name)]
        points = [(minutes_of(name, rows[name]), 100 * mean(rows[name], "accuracy")) for name in timed]
        if points:
            axes.plot(*zip(*points, strict=True), marker="o", label=title)
        for name, point in zip(timed, points, strict=True):
            text = f"{point[1]:.1f}" + name.removeprefix(library).replace(", ", "\ngiven ")
            axes.annotate(text, point, xytext=(0, -8), textcoords="offset points", ha="center", va="top", size=8)
    axes.margins(0.1)
    axes.set(xlabel="minutes of training", ylabel="test accuracy, mean of the sets (%)", xlim=0)
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sets", type=Path)
    parser.add_argument("--results", type=Path, required=True)
    parser.add_argument("--contenders", nargs="*", choices=VITKIT | PEERS, default=list(VITKIT | PEERS))
    parser.add_argument("--draws", nargs="+", choices=(*FEW_DRAWS, "full"), default=[*FEW_DRAWS, "full"])
    parser.add_argument("--only", nargs="+", metavar="SET")
    parser.add_argument("--plot", type=Path, help="of the few-image draws")
    args = parser.parse_args()

    names = args.only or set_names(args.sets)
    results = json.loads(args.results.read_text()) if args.results.exists() else {}
    print(results.setdefault("hardware", hardware()), flush=True)
    for draw, contender, name in itertools.product(args.draws, args.contenders, names):
        key = f"{draw}/{name}/{contender}"
        if key not in results:
            with tempfile.TemporaryDirectory() as scratch:
                results[key] = run(contender, manifest_for(args.sets, name, draw, Path(scratch)), Path(scratch))
            args.results.write_text(json.dumps(results, indent=1) + "\n")
            print(f"{key}: {results[key]['accuracy']:.1%} in {results[key]['seconds']:.0f} s", flush=True)
    for draws in FEW_DRAWS, ["full"]:
        print(f"\n{draws[0]}")
        print_table(complete_rows(results, names, draws), names)
    if args.plot:
        plot(complete_rows(results, names, FEW_DRAWS), args.plot)


if __name__ == "__main__":
    main()
