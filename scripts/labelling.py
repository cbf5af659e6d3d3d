"""What the order of `vitkit review --unlabelled` gains over labelling photos at random.

    python scripts/labelling.py SETS [--model M] [--sets NAME ...] [--held-out]

SETS is as for transfer.py. Each seed takes four fifths of train/ as the photos with no labels, and the set's own
labels stand in for the user's answers. The head is the one that `train` fits. It is scored on test/, or with
--held-out on the other fifth of train/.
"""

import argparse
import statistics
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
from common import hardware, set_names

from vitkit.data.audit import audit, require_readable
from vitkit.data.sources import load_data
from vitkit.features.backbones import default_backbone
from vitkit.heads.linear import LinearHead
from vitkit.heads.tasks import SINGLE_LABEL
from vitkit.reviewing.findings import encoder_for
from vitkit.reviewing.labelling import rank_new

SEEDS, RANDOM_DRAWS, POOL_SHARE = 5, 2, 0.8
ROUNDS = {"70 in one round": [70], "70 in two rounds": [40, 30]}


def chosen_in(rounds, pool, encoder, data):
    chosen = []
    for count in rounds:
        rest = sorted(set(range(len(pool))) - set(chosen))
        new = replace(pool.select(rest), labels=[None] * len(rest))
        order = rank_new(encoder, pool.select(chosen), new, data.classes, SINGLE_LABEL).order
        chosen += [rest[index] for index in order[:count]]
    return chosen


def accuracy(features, labelled, new_features, new):
    """A head knows only the classes that it has photos of."""
    classes = list(labelled.counts())
    head = LinearHead(SINGLE_LABEL).fit(features, SINGLE_LABEL.labels(labelled, classes), labelled.groups)
    answers = SINGLE_LABEL.answers(head.decision_function(new_features), classes)
    return statistics.mean(answer == names for answer, names in zip(answers, new.labels, strict=True))


def simulate(folder, model, is_held_out):
    data = load_data(folder / "train" if is_held_out else folder)
    require_readable(data, audit(data), skip=False)
    train, encoder, scores = data.splits["train"], encoder_for(model, data, None), defaultdict(list)
    for seed in range(SEEDS):
        rng = np.random.default_rng(seed)
        pool, others = map(train.select, np.split(rng.permutation(len(train)), [round(POOL_SHARE * len(train))]))
        scored = others if is_held_out else data.splits["test"]
        draws = [(f"{count} at random", rng.permutation(len(pool))[:count]) for count in [70, 100] * RANDOM_DRAWS]
        draws += [(title, chosen_in(rounds, pool, encoder, data)) for title, rounds in ROUNDS.items()]
        for title, rows in draws:
            labelled = pool.select(rows)
            scores[title].append(accuracy(encoder.encode(labelled), labelled, encoder.encode(scored), scored))
    return scores


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, metavar="SETS")
    parser.add_argument("--model", default=default_backbone())
    parser.add_argument("--sets", nargs="+")
    parser.add_argument("--held-out", action="store_true")
    args = parser.parse_args()
    print(hardware(), flush=True)
    for name in args.sets or set_names(args.folder):
        for title, scores in simulate(args.folder / name, args.model, args.held_out).items():
            error = statistics.stdev(scores) / len(scores) ** 0.5
            print(f"{name}, {title}: {statistics.mean(scores):.1%} (standard error {error:.1%})", flush=True)
