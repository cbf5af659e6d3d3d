"""What each step of `--time-limit` adds: the accuracy on test/, and in brackets that which `train` prints.

    python scripts/search_steps.py SETS --results steps.json [--draws few full] [--steps close mirrored ...]

SETS is as for transfer.py. Each step is taken alone, from the default; the later views follow the close one.
"""

import argparse
import json
import tempfile
from pathlib import Path

from common import cached_answers, hardware, set_names

import vitkit
from vitkit.features.backbones import small_backbone
from vitkit.heads.tasks import SINGLE_LABEL

STEPS = {  # changes to the settings of the default's run.json
    "default": {},
    "close": {"effort": {"views": ["whole", "close"]}},
    "mirrored": {"effort": {"views": ["whole", "close", "mirrored"]}},
    "zoomed": {"effort": {"views": ["whole", "close", "zoomed"]}},
    "names": {"effort": {"names": True}},
    "small": {"model": small_backbone()},
    "large": {"model": "google/siglip2-large-patch16-256"},
    "pixels": {"image_size": [320, 320]},
    "blocks": {"method": "blocks", "recipe": None},
}


def measure(data, default, changes, scratch):
    record = json.loads((default / "run.json").read_text())
    settings = record["settings"] | changes
    method = {"method": settings["method"]} if settings["recipe"] is None else {}
    record["settings"] = record["settings"] if method else settings
    (scratch / "run.json").write_text(json.dumps(record))
    trained = vitkit.train(data, scratch / "model", settings=scratch / "run.json", overwrite=True, **method)
    (logits, _), test = cached_answers(trained.output, data)
    return {
        "printed": trained.accuracy,
        "test": SINGLE_LABEL.accuracy(logits, SINGLE_LABEL.labels(test, trained.classes)),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sets", type=Path)
    parser.add_argument("--results", type=Path, required=True, help="saved run by run, so the same command resumes")
    parser.add_argument("--draws", nargs="+", choices=("few", "full"), default=["few", "full"])
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=list(STEPS))
    parser.add_argument("--only", nargs="+")
    args = parser.parse_args()
    results, names = (
        json.loads(args.results.read_text()) if args.results.exists() else {},
        args.only or set_names(args.sets),
    )
    print(hardware(), names, sep="\n", flush=True)
    for draw in args.draws:
        for name in names:
            data = args.sets / (f"{name}-few.csv" if draw == "few" else name)
            with tempfile.TemporaryDirectory() as scratch:
                default = vitkit.train(data, Path(scratch, "default")).output
                for step in args.steps:
                    if (key := f"{draw}/{name}/{step}") not in results:
                        results[key] = measure(data, default, STEPS[step], Path(scratch))
                        args.results.write_text(json.dumps(results, indent=1))
        for step in args.steps:
            rows = [results[f"{draw}/{name}/{step}"] for name in names]
            print(
                f"| {draw}, {step} |",
                " | ".join(f"{100 * each['test']:.1f} ({100 * each['printed']:.1f})" for each in rows),
                "|",
            )


if __name__ == "__main__":
    main()
