"""What `train --unlabelled` wins on new photos, and what it loses when they are not what it hopes for.

    python scripts/adaptation.py STRANGERS SET [SET ...] [--draws 3] [--change tinted]

Each SET has train/ and test/; if NAME-few.csv lies beside it, the model learns from that draw. Half of the test photos
are given without labels, and the balanced accuracy is that of the other half. STRANGERS holds unrelated photos.
`--change` makes up a new scene, by spoiling all the test photos in one way.
"""

import argparse
import logging
import random
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from common import cached_answers, hardware
from shifts import CHANGES, changed, read_draw
from sklearn.metrics import balanced_accuracy_score

import vitkit
from vitkit.heads.abstainer import SURE, UNKNOWN
from vitkit.inference.training_set import require_abstainer

STRANGERS = 150


def photos_of(folder):
    """The (file, label) pairs to learn from, and those to test on."""
    draw = folder.with_name(f"{folder.name}-few.csv")
    if draw.exists():
        return [[each[:2] for each in read_draw(draw) if each.kind == kind] for kind in ("train", "test")]
    return [
        [(str(file), file.parent.name) for file in sorted(folder.glob(f"{kind}/*/*"))] for kind in ("train", "test")
    ]


def judged(train, unlabelled, test, strangers=()):
    with tempfile.TemporaryDirectory() as scratch:
        (new := Path(scratch, "new")).mkdir()
        for number, (file, _) in enumerate(unlabelled):
            (new / f"{number}{Path(file).suffix}").symlink_to(file)
        model = vitkit.train(train, Path(scratch, "model"), unlabelled=new if unlabelled else None)
        answers, _ = cached_answers(model.output, [*test, *strangers])
        statuses = np.array(require_abstainer(model.output).statuses(*answers))
    said, truth = np.array(model.classes)[answers.logits.argmax(1)[: len(test)]], np.array(test)[:, 1]
    is_sure = statuses[: len(test)] == SURE
    return {
        "balanced accuracy": 100 * balanced_accuracy_score(truth, said),
        "printed": 100 * model.accuracy,
        "sure": is_sure.sum(),
        "sure and right": (is_sure & (said == truth)).sum(),
        "unknown": 100 * np.mean(statuses[: len(test)] == UNKNOWN),
        "strangers unknown": 100 * np.mean(statuses[len(test) :] == UNKNOWN) if strangers else np.nan,
    }


def cases(train, test, strangers, rng):
    """For each, the labelled photos, the unlabelled ones, and those to score."""
    shuffled, classes = rng.sample(test, len(test)), sorted({label for _, label in train})
    given, scored = shuffled[::2], shuffled[1::2]
    yield "new photos", train, given, scored
    label = rng.choice(classes)
    one, others = ([each for each in given if (each[1] == label) == is_it] for is_it in (True, False))
    yield "one class", train, one, scored
    yield "nine tenths of one", train, one + others[: max(1, len(one) // 9)], scored
    yield "unrelated photos", train, strangers, scored
    few = [each for name in classes for each in [each for each in given if each[1] == name][:3]]
    yield "beside three labels a class", train + few, given, scored
    if len(classes) > 2:
        kept = rng.sample(classes, max(2, len(classes) * 3 // 5))
        train, scored = ([each for each in photos if each[1] in kept] for photos in (train, scored))
        yield "more classes", train, given, scored
        yield "only other classes", train, [each for each in given if each[1] not in kept], scored


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("strangers", type=Path)
    parser.add_argument("sets", nargs="+", type=Path)
    parser.add_argument("--draws", type=int, default=3)
    parser.add_argument("--change", choices=CHANGES)
    args = parser.parse_args()
    logging.getLogger("vitkit").setLevel(logging.ERROR)
    files = random.Random(0).sample(sorted(args.strangers.resolve().rglob("*.jpg")), STRANGERS)
    rows, scratch = [], tempfile.TemporaryDirectory()
    for folder in args.sets:
        train, test = photos_of(folder.resolve())
        if args.change:
            test = list(changed(test, args.change, Path(scratch.name, folder.name)))
        strangers = [(str(file), train[0][1]) for file in files]
        for draw in range(args.draws):
            before = {}
            for case, labelled, unlabelled, scored in cases(train, test, strangers, random.Random(draw)):
                if len(labelled) not in before:
                    before[len(labelled)] = judged(labelled, [], scored, strangers)
                old, new = before[len(labelled)], judged(labelled, unlabelled, scored, strangers)
                gain = new["balanced accuracy"] - old["balanced accuracy"]
                if case == "new photos":
                    rows.append({"set": folder.name, "case": "as it is", **old})
                rows.append({"set": folder.name, "case": case, "gain": gain, **new})
        table = pd.DataFrame(rows).groupby(["set", "case"], sort=False).mean().round(1)
        print(table.loc[[folder.name]].to_string(), flush=True)
    print(hardware())


if __name__ == "__main__":
    main()
