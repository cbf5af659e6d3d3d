"""Whether `sure` holds under a change of scene, on spoilt photos and for a class left out; and whether drift is seen.

    python scripts/shifts.py SETS --results shifts.json [--timm scenes]

SETS is as for transfer.py, and the models learn from its few-image draws. Five more each lack every fifth class.
The peers are vitkit's own calibrated softmax, the distance to the nearest training image in its features, and the
softmax of timm's ResNet-18 after a minute's training. Each gets the threshold at which it calls as many of the test
photos sure as vitkit does.
"""

import argparse
import csv
import io
import json
import random
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from common import cached_answers, hardware, measure, set_names
from PIL import Image, ImageEnhance, ImageFilter

import vitkit
from vitkit.heads.abstainer import SURE
from vitkit.heads.features import unit_length
from vitkit.heads.out_of_distribution import FEWEST_FOR_DRIFT, Drift
from vitkit.inference.training_set import require_abstainer

SPOILT_PHOTOS, BATCHES, FOLDS = 60, 200, 5


def compressed(image):
    image.save(file := io.BytesIO(), "JPEG", quality=8)
    return Image.open(file)


CHANGES = {
    "darkened": lambda image: ImageEnhance.Brightness(image).enhance(0.35),
    "blurred": lambda image: image.filter(ImageFilter.GaussianBlur(max(image.size) / 120)),
    "tinted": lambda image: Image.fromarray((np.asarray(image) * [1.15, 1, 0.65]).clip(0, 255).astype(np.uint8)),
    "compressed": compressed,
}


class Photo(NamedTuple):
    file: str
    label: str
    kind: str  # "train", "test" or one of the changes


def read_draw(manifest):
    with manifest.open() as file:
        return [Photo(str(manifest.parent / row["file"]), row["label"], row["split"]) for row in csv.DictReader(file)]


def changed(photos, change, folder):
    folder.mkdir()
    for number, (file, label) in enumerate(photos):
        CHANGES[change](Image.open(file).convert("RGB")).save(copy := folder / f"{number}.png", compress_level=1)
        yield str(copy), label


def spoilt(photos, scratch):
    sample = [each[:2] for each in random.Random(0).sample(photos, SPOILT_PHOTOS)]
    return [Photo(*copy, change) for change in CHANGES for copy in changed(sample, change, scratch / change)]


def timm_answers(train, photos, scratch):
    rows = [(each.file, each.label, "train" if each.kind == "train" else "test") for each in train + photos]
    with (scratch / "timm.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("file", "label", "split"), *rows])
    result = measure(Path(__file__).with_name("peers.py"), "timm", scratch / "timm.csv", 1)
    return np.array(result["answers"]), np.array(result["scores"])


def judge(train, photos, scratch, with_timm):
    """For each contender, which answers are sure and which right; and a test of any batch for drift."""
    model = vitkit.train([(each.file, each.label) for each in train], scratch / "model", overwrite=True)
    (logits, pooled), _ = cached_answers(model.output, [each[:2] for each in photos])
    learnt = unit_length(cached_answers(model.output, [each[:2] for each in train])[0].pooled)
    abstainer = require_abstainer(model.output)
    truth, answers = np.array([each.label for each in photos]), np.array(model.classes)[logits.argmax(1)]
    is_sure = np.array(abstainer.statuses(logits, pooled)) == SURE
    peers = {
        "our softmax": (answers, abstainer.task.confidence(logits.astype(float))),
        "nearest neighbour": (answers, (unit_length(pooled) @ learnt.T).max(1)),
    }
    if with_timm:
        peers["timm's softmax"] = timm_answers(train, photos, scratch)
    is_usual = np.array([each.kind == "test" and each.label in model.classes for each in photos])
    verdicts = {"vitkit": (is_sure, answers == truth)}
    for name, (answers, scores) in peers.items():
        verdicts[name] = scores > np.quantile(scores[is_usual], 1 - is_sure[is_usual].mean()), answers == truth

    def drifts(batch):
        abstainer.statuses(logits[batch], pooled[batch], drift := Drift())
        return drift.is_found

    return verdicts, drifts


def share_of_alarms(drifts, pools):
    """Among batches of the fewest photos that can show drift, each from one of the pools."""
    rng, pools = random.Random(0), [list(pool) for pool in pools if len(pool) >= FEWEST_FOR_DRIFT]
    alarms = [drifts(rng.sample(rng.choice(pools), FEWEST_FOR_DRIFT)) for _ in range(BATCHES if pools else 0)]
    return float(np.mean(alarms)) if alarms else None


def measure_set(manifest, timm, scratch):
    train, test = ([each for each in read_draw(manifest) if each.kind == kind] for kind in ("train", "test"))
    photos = [*test, *spoilt(test, scratch)]
    kinds, labels = np.array([each.kind for each in photos]), np.array([each.label for each in test])
    verdicts, drifts = judge(train, photos, scratch, with_timm=timm != "none")
    rows = {}
    for name, (is_sure, is_right) in verdicts.items():
        sure = is_sure & (kinds == "test")
        rows[f"{name}: sure"] = sure.sum() / len(test)
        rows[f"{name}: right, of those"] = is_right[sure].mean() if sure.any() else None
        wrong = [(is_sure & ~is_right)[kinds == change].mean() for change in CHANGES]
        rows[f"{name}: sure and wrong, under the worst change"] = max(wrong)

    classes, strangers = sorted(set(labels)), {name: [] for name in verdicts}
    for fold in range(FOLDS if len(classes) > 2 else 0):
        left_out = classes[fold::FOLDS]
        others = [each for each in train if each.label not in left_out]
        for name, (is_sure, _) in judge(others, test, scratch, with_timm=timm == "all")[0].items():
            strangers[name] += list(is_sure[np.isin(labels, left_out)])
    rows |= {f"{name}: sure, of a class left out": np.mean(sure) if sure else None for name, sure in strangers.items()}

    rows["drift: batches of test photos"] = share_of_alarms(drifts, [range(len(test))])
    rows["drift: batches of one class"] = share_of_alarms(drifts, [np.flatnonzero(labels == name) for name in classes])
    rows["drift: batches of spoilt photos"] = share_of_alarms(
        drifts, [np.flatnonzero(kinds == each) for each in CHANGES]
    )
    rows["drift: all the test photos"] = float(drifts(range(len(test))))
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sets", type=Path)
    parser.add_argument("--results", type=Path, required=True, help="saved set by set, so the same command resumes")
    parser.add_argument("--timm", choices=("all", "scenes", "none"), default="all", help="scenes saves 20 minutes")
    args = parser.parse_args()
    results = json.loads(args.results.read_text()) if args.results.exists() else {}
    print(hardware(), flush=True)
    for name in set_names(args.sets):
        if name not in results:
            with tempfile.TemporaryDirectory() as scratch:
                manifest = args.sets.resolve() / f"{name}-few.csv"
                results[name] = measure_set(manifest, args.timm, Path(scratch))
            args.results.write_text(json.dumps(results, indent=1))
    print("| % |", " | ".join(results), "| Mean |\n|---|" + "---:|" * (len(results) + 1))
    for title in sorted(next(iter(results.values())), key=lambda title: title.split(": ")[::-1]):
        shares = [rows[title] for rows in results.values()]
        known = [share for share in shares if share is not None]
        shares.append(np.mean(known) if known else None)
        print(f"| {title} |", " | ".join("" if share is None else f"{100 * share:.1f}" for share in shares), "|")


if __name__ == "__main__":
    main()
