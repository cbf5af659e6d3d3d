"""How well `vitkit review` finds labels that were changed at random.

    python scripts/review.py SETS

SETS is as for transfer.py. The peer needs `pip install cleanlab`.
"""

import argparse
import random
import statistics
from pathlib import Path

import numpy as np
from common import hardware, set_names

import vitkit
from vitkit.data.audit import audit, require_readable
from vitkit.data.sources import load_data
from vitkit.features.backbones import default_backbone
from vitkit.reviewing.findings import encoder_for

SEEDS, CHANGED_SHARE = 3, 0.1


def pairs_in(*folders):
    return [(str(file), file.parent.name) for folder in folders for file in sorted(folder.glob("*/*"))]


def cleanlab_ranking(pairs):
    """As its Datalab tutorial does: cross-validated logistic regression, here on the features that review uses."""
    from cleanlab.rank import get_label_quality_scores
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import StratifiedKFold, cross_val_predict

    data = load_data(pairs)
    require_readable(data, audit(data), skip=False)
    split = data.splits["train"]
    features = encoder_for(default_backbone(), data, None).encode(split).scaled().vectors
    values, vectors = np.linalg.eigh((features @ features.T).astype(float))  # The same inner products in fewer columns.
    features, labels = vectors * np.sqrt(values.clip(0)), split.targets(data.classes, data.task)
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    trials = [
        cross_val_predict(LogisticRegression(C=c, max_iter=500), features, labels, cv=folds, method="predict_proba")
        for c in (1, 10, 100)
    ]
    best = max(trials, key=lambda chances: np.log(chances[np.arange(len(labels)), labels]).mean())
    return [pairs[i][0] for i in np.argsort(get_label_quality_scores(labels, best))]


def labels(folder):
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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sets", type=Path)
    args = parser.parse_args()
    print(hardware(), flush=True)
    for name in set_names(args.sets):
        for line in labels(args.sets / name):
            print(f"{name}, {line}", flush=True)
