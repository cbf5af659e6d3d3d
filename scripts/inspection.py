"""`--normal` on sets of good and defective parts, from 20 good photos, beside PatchCore on a ResNet-50.

    python scripts/inspection.py SET... [--draws 3] [--only vitkit|patchcore]

A set has train/ and perhaps test/, each with a folder whose name starts with "defect" and one of good photos. Any masks
are in masks/SPLIT/CLASS/. With no test/, half of the defects and the other good photos are the test.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import timm
import torch
import torch.nn.functional as F
from common import draw, hardware
from PIL import Image
from sklearn.metrics import roc_auc_score

import vitkit
from vitkit.data.preparation import prepare
from vitkit.data.sources import load_data
from vitkit.evaluation.explanation import smoothed
from vitkit.features.encoder import Encoder
from vitkit.formats.opening import open_model
from vitkit.vit import patch_grid

GOOD_PHOTOS = DEFECTS = 20
PEERS = "resnet50.a1_in1k", "resnet50.tv_in1k"
PEER_SIDES = 224, 352  # of a square of the same area: the paper's, and about vitkit's


def drawn(folder, seed):
    """Good training photos, defective ones, and the test photos, as (file, class) pairs."""
    train, rest = draw(folder / "train", GOOD_PHOTOS, seed)
    defects = [pair for pair in train if is_defect(pair)]
    good = [pair for pair in train if not is_defect(pair)]
    if (folder / "test").exists():
        return good, defects, draw(folder / "test", 10**6, 0)[0]
    return good, defects[: DEFECTS // 2], rest + defects[DEFECTS // 2 :]


def is_defect(pair):
    return pair[1].startswith("defect")


def table(pairs):
    return pd.DataFrame([(str(file), label) for file, label in pairs], columns=["file", "label"])


def is_on_mask(folder, file, scores):
    """Whether the highest patch touches the defect. None if there is no mask."""
    mask = next((folder / "masks" / file.parent.relative_to(folder.resolve())).glob(f"{file.stem}.*"), None)
    if mask is None:
        return None
    marked = torch.from_numpy(np.asarray(Image.open(mask).convert("L")) > 127).float()
    return bool(F.adaptive_max_pool2d(marked[None], scores.shape).flatten()[scores.argmax()])


@torch.no_grad()
def ours(folder, train, test):
    """The test photos go through the feature cache, so that each is encoded once for all the draws."""
    with tempfile.TemporaryDirectory() as output:
        vitkit.train(table(train), output, normal=train[0][1])
        model = open_model(output, as_transformers=True)
    config, images = model.config, prepare(load_data(table(test)), compared=()).splits["train"]
    normal, grid = config.label2id[config.normal_label], patch_grid(config.image_size, config.patch_size)
    leads, maps = [], []
    for batch in Encoder(model, torch.device("cpu")).batches(images, with_patches=True):
        for pooled, patches in zip(torch.from_numpy(batch.pooled), torch.from_numpy(batch.patches), strict=True):
            logits = model.answer(pooled[None], None, patches[None]).logits[0]
            leads.append(float(logits[1 - normal] - logits[normal]))
            maps.append(smoothed(model.patch_logits(patches[None].float())[0, :, 1 - normal].view(grid)))
    leads, truth = np.array(leads), np.array(list(map(is_defect, test)))
    peaks = [is_on_mask(folder, pair[0], scores) for pair, scores in zip(test, maps, strict=True) if is_defect(pair)]
    return {
        "auroc": roc_auc_score(truth, leads),
        "false alarms": (leads[~truth] > 0).mean(),
        "found": (leads[truth] > 0).mean(),
        "peak on mask": np.nan if None in peaks else np.mean(peaks),
    }


@torch.no_grad()
def patchcore(name, side, draws):
    """Roth et al., 2022: stages 2 and 3, averaged over 3 x 3 places, against a greedy tenth of the good patches."""
    network = timm.create_model(name, pretrained=True, features_only=True, out_indices=(2, 3)).eval()
    aspect = np.exp(np.mean([np.log(np.divide(*Image.open(file).size)) for file, _ in draws[0][0]]))
    size = [16 * round(side * aspect**power / 16) for power in (0.5, -0.5)]
    mean, std = (torch.tensor(network.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))

    def patches(file):
        pixels = torch.from_numpy(np.array(Image.open(file).convert("RGB").resize(size))).permute(2, 0, 1) / 255
        fine, coarse = (F.avg_pool2d(each, 3, 1, 1) for each in network(((pixels - mean) / std)[None]))
        return torch.cat([fine, F.interpolate(coarse, fine.shape[2:], mode="bilinear")], 1)[0].flatten(1).T

    banks = [coreset(torch.cat([patches(file) for file, _ in good])) for good, _, _ in draws]
    tests = [dict(test) for _, _, test in draws]
    scores = [{} for _ in draws]
    for file in sorted({file for test in tests for file in test}):
        own = patches(file)
        for bank, test, found in zip(banks, tests, scores, strict=True):
            if file in test:
                found[file] = float(torch.cdist(own, bank).amin(1).max())
    return [
        {"auroc": roc_auc_score([is_defect((file, test[file])) for file in found], list(found.values()))}
        for test, found in zip(tests, scores, strict=True)
    ]


def coreset(patches):
    projected = patches @ torch.randn(patches.shape[1], 128, generator=torch.Generator().manual_seed(0))
    lengths, gaps, chosen = projected.square().sum(1), torch.full((len(patches),), torch.inf), [0]
    while len(chosen) < len(patches) // 10:
        gaps = torch.minimum(gaps, lengths + lengths[chosen[-1]] - 2 * projected @ projected[chosen[-1]])
        chosen.append(int(gaps.argmax()))
    return patches[chosen]


def say(folder, method, results):
    means = pd.DataFrame(results).mean().dropna().round(3).to_dict()
    print(json.dumps({"set": folder.name, "method": method, **means}), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="+", type=Path)
    parser.add_argument("--draws", type=int, default=3)
    parser.add_argument("--only", choices=("vitkit", "patchcore"))
    args = parser.parse_args()
    print(hardware())
    for folder in args.sets:
        draws = [drawn(folder, seed) for seed in range(args.draws)]
        if args.only != "patchcore":
            say(folder, "no defects", [ours(folder, good, test) for good, _, test in draws])
            say(folder, "with defects", [ours(folder, good + defects, test) for good, defects, test in draws])
        for name in PEERS if args.only != "vitkit" else ():
            for side in PEER_SIDES:
                say(folder, f"PatchCore, {name} at {side}", patchcore(name, side, draws))


if __name__ == "__main__":
    main()
