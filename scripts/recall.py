"""Whether `--recall` holds on test photos, over many draws from features that are encoded once.

    python scripts/recall.py SET... [--draws 20] [--normal]

The sets and the draws are those of inspection.py. Without --normal, the head is the default one.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from common import hardware
from inspection import drawn, is_defect, table
from sklearn.metrics import roc_auc_score

import vitkit
from vitkit.data.holdout import assign_folds
from vitkit.data.preparation import prepare
from vitkit.data.sources import load_data
from vitkit.features.encoder import Encoder
from vitkit.formats.opening import open_model
from vitkit.heads.linear import LinearHead
from vitkit.heads.operating_points import fit_shifts
from vitkit.heads.patch_scorer import FOLDS
from vitkit.heads.patches import PatchHead
from vitkit.heads.selection import cross_selected
from vitkit.heads.tasks import SINGLE_LABEL

ASKED = 0.8, 0.9, 0.95


def encoded(pairs, first_draw, reads_patches):
    """By the backbone, and at the size, that `train` chooses."""
    with tempfile.TemporaryDirectory() as output:
        vitkit.train(table(first_draw), output, normal=first_draw[0][1] if reads_patches else None)
        model = open_model(output, as_transformers=True)
    images = prepare(load_data(table(pairs)), compared=()).splits["train"]
    return Encoder(model, torch.device("cpu")).encode(images, with_patches=True)


def answers(features, ids, train, images, test, reads_patches):
    """Left-out logits for the training photos, as `train` makes them, and the head's own for the test photos."""
    if reads_patches:
        patches = features.patches
        head = PatchHead(2, 0).fit(
            lambda rows: patches[train[rows]], ids[train], assign_folds(images, images.groups, 5, 0)
        )
        return [head.left_out], head.decision_function(patches[row] for row in test)
    known, labels = features[train], SINGLE_LABEL.label_rows(ids[train], 2)
    patches = known.patches, assign_folds(images, images.groups, FOLDS, 0)
    head = LinearHead(SINGLE_LABEL).fit(known, labels, images.groups, patches=patches)
    return [head.out_of_fold.logits, cross_selected(head.candidates, images.groups)], head.decision_function(
        features[test]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="+", type=Path)
    parser.add_argument("--draws", type=int, default=20)
    parser.add_argument("--normal", action="store_true")
    args = parser.parse_args()
    results = []
    for folder in args.sets:
        draws = [(good + defects, test) for good, defects, test in (drawn(folder, seed) for seed in range(args.draws))]
        row_of = {pair: row for row, pair in enumerate(sorted({pair for each in draws for pair in each[0] + each[1]}))}
        features, ids = encoded(list(row_of), draws[0][0], args.normal), np.array(list(map(is_defect, row_of)), int)
        for each in draws:
            train, test = (np.array([row_of[pair] for pair in pairs]) for pairs in each)
            images = prepare(load_data(table(each[0]))).grouped("train")
            left_out, logits = answers(features, ids, train, images, test, args.normal)
            for asked in ASKED:
                rest = np.eye(2)[ids[train]], ["good", "bad"], {"bad": asked}
                shifts = np.max([fit_shifts(SINGLE_LABEL, own, *rest) for own in left_out], axis=0)
                said = (logits + shifts).argmax(1)
                shares = said[ids[test] == 1].mean(), said[ids[test] == 0].mean()
                results.append((folder.name, asked, *shares, roc_auc_score(ids[test], logits[:, 1] - logits[:, 0])))
    print(hardware())
    print(
        pd.DataFrame(results, columns=["set", "asked", "found", "false alarms", "auroc"])
        .groupby(["set", "asked"])
        .mean()
    )


if __name__ == "__main__":
    main()
