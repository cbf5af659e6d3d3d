"""What the fine-tuning example in a model's card does to its test accuracy.

    python scripts/fine_tuning.py SETS --results fine_tuning.json     # SETS as for transfer.py

`vitkit train` makes a model from the few-image draw or from all of train/. The example is taken from that model's card
and run as it stands, in a process that cannot import vitkit. Each result is saved as it comes, so the same command
resumes.
"""

import argparse
import csv
import itertools
import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from common import cached_answers, hardware, set_names

import vitkit
from vitkit.formats.opening import read_architecture

CASES = {  # the photos of the model, and those of the example
    "few": ("few", "few"),
    "more": ("few", "all"),
    "all": ("all", "all"),
}
TITLES = {"few": "The draw, twice", "more": "The draw, then all of train/", "all": "All of train/, twice"}
WITHOUT_VITKIT = "import sys; sys.modules['vitkit'] = None\n"


def copy_photos(sets, name, which, folder):
    if which == "all":
        return shutil.copytree(sets / name / "train", folder)
    for row in csv.DictReader((sets / f"{name}-few.csv").read_text().splitlines()):
        if row["split"] == "train":
            (folder / row["label"]).mkdir(parents=True, exist_ok=True)
            shutil.copy(sets / row["file"], folder / row["label"])
    return folder


def accuracy(model, photos):
    answers, split = cached_answers(model, photos)
    return float((answers.logits.argmax(1) == split.targets(read_architecture(model).labels, split.task)).mean())


def run(sets, name, case, backbone):
    first, second = CASES[case]
    with tempfile.TemporaryDirectory() as scratch:
        desk, test = Path(scratch), sets / name / "test"
        trained = vitkit.train(copy_photos(sets, name, first, desk / "first"), desk / "my-model", model=backbone)
        copy_photos(sets, name, second, desk / "photos")
        example = re.findall(r"```python\n(.*?)```", (trained.output / "README.md").read_text(), re.DOTALL)[-1]
        subprocess.run([sys.executable, "-c", WITHOUT_VITKIT + example], cwd=desk, check=True, stdout=sys.stderr)
        return {"before": accuracy(trained.output, test), "after": accuracy(desk / "fine-tuned", test)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sets", type=Path)
    parser.add_argument("--results", type=Path, required=True)
    parser.add_argument("--only", nargs="+", metavar="SET")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--model", help="another backbone than the default")
    args = parser.parse_args()

    names = args.only or set_names(args.sets)
    results = json.loads(args.results.read_text()) if args.results.exists() else {}
    print(hardware(), flush=True)
    for case, name in itertools.product(args.cases, names):
        if f"{case}/{name}" not in results:
            results[f"{case}/{name}"] = run(args.sets, name, case, args.model)
            args.results.write_text(json.dumps(results, indent=1))

    print("| Photos |", " | ".join(names), "|")
    print("|---|" + "---:|" * len(names))
    for case in args.cases:
        row = [results[f"{case}/{name}"] for name in names]
        print(f"| {TITLES[case]} |", " | ".join(f"{100 * r['before']:.1f} to {100 * r['after']:.1f}" for r in row), "|")


if __name__ == "__main__":
    main()
