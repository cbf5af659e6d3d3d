"""How well `vitkit review` finds what was planted, and how well `--abstain` knows a stranger.

    python scripts/review.py labels SETS            # needs `pip install cleanlab`
    python scripts/review.py copies SETS
    python scripts/review.py abstain SETS PHOTOS    # PHOTOS are of other things
    python scripts/review.py grouping SETS

SETS is as for transfer.py.
"""

import argparse
import random
import statistics
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from common import cached_answers, hardware, set_names
from PIL import Image

import vitkit
from vitkit.architecture import Task
from vitkit.data.audit import audit, require_readable
from vitkit.data.duplicates.finding import members, near_duplicates
from vitkit.data.sources import load_data
from vitkit.features.backbones import default_backbone
from vitkit.features.probing import ProbeData, read_features
from vitkit.inference.training_set import SURE, UNKNOWN, TrainingSet
from vitkit.reviewing.findings import feature_reader
from vitkit.training import run
from vitkit.training.settings import Options, Settings

SEEDS, CHANGED_SHARE, COPIES = 3, 0.1, 40


def pairs_in(*folders):
    return [(str(file), file.parent.name) for folder in folders for file in sorted(folder.glob("*/*"))]


def checked(pairs, with_sketches=False):
    data = load_data(pairs)
    found = audit(data, with_sketches)
    require_readable(data, found, skip=False)
    return data, found


def cleanlab_ranking(pairs):
    """As its Datalab tutorial does: cross-validated logistic regression, here on the features that review uses."""
    from cleanlab.rank import get_label_quality_scores
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import StratifiedKFold, cross_val_predict

    data, _ = checked(pairs)
    split = data.splits["train"]
    _, features, _ = read_features(feature_reader(default_backbone(), data, None), ProbeData(split), len(split))
    values, vectors = torch.linalg.eigh((features @ features.T).double())  # The same inner products in fewer columns.
    features, labels = (vectors * values.clamp(min=0).sqrt()).numpy(), split.targets(data.classes, data.task)
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    trials = [
        cross_val_predict(LogisticRegression(C=c, max_iter=500), features, labels, cv=folds, method="predict_proba")
        for c in (1, 10, 100)
    ]
    best = max(trials, key=lambda chances: np.log(chances[np.arange(len(labels)), labels]).mean())
    return [pairs[i][0] for i in np.argsort(get_label_quality_scores(labels, best))]


def labels(folder, _):
    for title, parts in ("train", ["train"]), ("train and test", ["train", "test"]):
        clean, ours, theirs = pairs_in(*(folder / part for part in parts)), [], []
        classes = sorted({label for _, label in clean})
        for seed in range(SEEDS):
            rng = random.Random(seed)
            changed = {
                file: rng.choice([other for other in classes if other != label])
                for file, label in rng.sample(clean, round(CHANGED_SHARE * len(clean)))
            }
            noisy = [(file, changed.get(file, label)) for file, label in clean]
            suspects = [issue["path"] for issue in vitkit.review(noisy).label_issues]
            for scores, ranking in (ours, suspects), (theirs, cleanlab_ranking(noisy)):
                scores.append(len(changed.keys() & ranking[: len(changed)]) / len(changed))
        yield f"{title}: vitkit {statistics.mean(ours):.1%}, cleanlab {statistics.mean(theirs):.1%}"


def copies(folder, _):
    pairs, rng, planted = pairs_in(folder / "train"), random.Random(0), []
    with tempfile.TemporaryDirectory() as scratch:
        for index in rng.sample(range(len(pairs)), COPIES):
            image, copy = Image.open(pairs[index][0]).convert("RGB"), f"{scratch}/{index}.jpg"
            left, top, right, bottom = (rng.uniform(0, 0.04) * side for side in image.size * 2)
            image, scale = image.crop((left, top, image.width - right, image.height - bottom)), rng.uniform(0.5, 0.9)
            image.resize([round(scale * side) for side in image.size]).save(copy, quality=rng.randint(60, 90))
            planted.append([index, len(pairs)])
            pairs.append((copy, pairs[index][1]))
        data, found = checked(pairs, with_sketches=True)
        groups = members(near_duplicates(data.splits["train"], found.sketches))
    alone = sum(pair in groups for pair in planted)
    yield f"{alone} of {COPIES} copies in a group that holds nothing else; {len(groups) - alone} other groups"


def statuses(model, source):
    known = TrainingSet.of_model(model)
    answers, split = cached_answers(model, source)
    said = [known.status(*each, Task.SINGLE_LABEL) for each in zip(answers.logits, answers.pooled, strict=True)]
    return np.array(said), answers.logits.argmax(1).numpy(), np.array([names[0] for names in split.labels])


def abstain(folder, photos):
    strangers = [photos, *(folder.with_name(name) / "test" for name in set_names(folder.parent) if name != folder.name)]
    with tempfile.TemporaryDirectory() as scratch:
        for title, data in ("all", folder), ("few", folder.with_name(f"{folder.name}-few.csv")):
            result = vitkit.train(data, Path(scratch, title))
            own, guesses, truth = statuses(result.output, folder / "test")
            right = np.array(result.metrics["classes"])[guesses] == truth
            least = min(np.mean(statuses(result.output, each)[0] == UNKNOWN) for each in strangers)
            yield (
                f"{title}: accuracy {right.mean():.1%}; unknown: {np.mean(own == UNKNOWN):.1%} of its own, at least "
                f"{least:.1%} of each other set; {np.mean(own == SURE):.1%} sure, {right[own == SURE].mean():.1%} right"
            )
        classes = result.metrics["classes"]
        if len(classes) > 2:
            left_out = []
            for name in classes[:: -(-len(classes) // 3)]:
                pairs = [pair for pair in pairs_in(folder / "train") if pair[1] != name]
                own, _, truth = statuses(vitkit.train(pairs, Path(scratch, name)).output, folder / "test")
                left_out.extend(own[truth == name])
            left_out = np.array(left_out)
            yield f"a class left out: {np.mean(left_out == UNKNOWN):.1%} unknown, {np.mean(left_out == SURE):.1%} sure"


def grouping(folder, _):
    settings = Settings(str(folder.with_name(f"{folder.name}-few.csv")))
    for groups in False, True:
        with tempfile.TemporaryDirectory() as output:
            chosen = replace(settings, groups_near_duplicates=groups)
            results = run.train(settings.data, chosen, Path(output), Options(), {})
        yield f"grouping {groups}: prints {results['accuracy']:.1%}; {results['near_duplicates']} near-duplicates"


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (labels, copies, abstain, grouping)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("sets", type=Path)
    parser.add_argument("photos", type=Path, nargs="?")
    args = parser.parse_args()
    print(hardware(), flush=True)
    for name in set_names(args.sets):
        for line in jobs[args.job](args.sets / name, args.photos):
            print(f"{name}, {line}", flush=True)
