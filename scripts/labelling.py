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
from functools import cache
from pathlib import Path

import numpy as np
import torch
from common import hardware, set_names

from vitkit.data.audit import audit, require_readable
from vitkit.data.sources import load_data
from vitkit.data.splits import LabelledData
from vitkit.features.backbones import default_backbone
from vitkit.features.probing import ProbeData, fit_heads
from vitkit.reviewing.findings import feature_reader
from vitkit.reviewing.labelling import rank_new

SEEDS, RANDOM_DRAWS, POOL_SHARE = 5, 2, 0.8
ROUNDS = {"70 in one round": [70], "70 in two rounds": [40, 30]}


def chosen_in(rounds, pool, reader, data):
    chosen = []
    for count in rounds:
        rest = sorted(set(range(len(pool))) - set(chosen))
        new = replace(pool.select(rest), labels=[None] * len(rest))
        order = rank_new(reader, pool.select(chosen), new, data.classes, data.task).order
        chosen += [rest[index] for index in order[:count]]
    return chosen


@torch.no_grad()
def simulate(folder, model, is_held_out):
    data = load_data(folder / "train" if is_held_out else folder)
    require_readable(data, audit(data), skip=False)
    train = data.splits["train"]

    @cache
    def reader_for(count):
        """A head knows only the classes that it has photos of. Here they are numbered."""
        return feature_reader(model, LabelledData(named_classes=list(map(str, range(count)))), None)

    def accuracy(labelled, scored, pooled, summaries):
        classes = list(labelled.counts())
        numbered = replace(labelled, labels=[(str(classes.index(name)),) for (name,) in labelled.labels])
        fitted = fit_heads(reader_for(len(classes)), ProbeData(numbered)).reader.model
        answers = fitted.answer(pooled, summaries).logits.argmax(1).tolist()
        return statistics.mean(
            (classes[answer],) == names for answer, names in zip(answers, scored.labels, strict=True)
        )

    reader, scores = reader_for(len(data.classes)), defaultdict(list)
    for seed in range(SEEDS):
        rng = np.random.default_rng(seed)
        pool, others = map(train.select, np.split(rng.permutation(len(train)), [round(POOL_SHARE * len(train))]))
        scored = others if is_held_out else data.splits["test"]
        rows = list(reader.features(scored))
        features = torch.stack([row.pooled for row in rows]), torch.stack([row.summaries for row in rows])
        for count in [70, 100] * RANDOM_DRAWS:
            drawn = pool.select(rng.permutation(len(pool))[:count])
            scores[f"{count} at random"].append(accuracy(drawn, scored, *features))
        for title, rounds in ROUNDS.items():
            scores[title].append(accuracy(pool.select(chosen_in(rounds, pool, reader, data)), scored, *features))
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
