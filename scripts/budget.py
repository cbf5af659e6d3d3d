"""How often `vitkit optimize` keeps its budget, by resampling stored predictions.

    python scripts/budget.py MODEL DATA --store FILE.pt

Each variant answers all the images once. Those images then stand for the world: the search sees a sample of them, drawn
with replacement, and its choice is scored on all. The variants are int8 with ever more merging, or with `--blocks`
a default model's first blocks. The guard against a change of scene, which only turns variants down, is left out.
"""

import argparse
import math
import statistics
import time
from pathlib import Path

import torch
from common import hardware

from vitkit.architecture import Task
from vitkit.data.options import ReadOptions
from vitkit.optimization import search
from vitkit.optimization.candidates import Evaluator
from vitkit.optimization.comparison import Reference, fits
from vitkit.optimization.original import prepare
from vitkit.optimization.reshaping import depths_of
from vitkit.optimization.validation import ValidationOptions
from vitkit.training.time_limit.clock import Clock

DRAWS = 1000


@torch.no_grad()
def predictions(model, data, rungs, by_blocks):
    """The exact logits, the targets, whether the variants form a ladder, and their logits by the work they save."""
    clock = Clock(600, time.monotonic(), torch.device("cpu"))
    original = prepare(model, ValidationOptions(data, ReadOptions()), 1, clock)
    baseline, trunk = original.baseline, original.trunk
    if not by_blocks:
        evaluator, reference = Evaluator(original.shape, baseline), baseline.reference[baseline.order]
        ladder = search.ladder_for(evaluator, "int8")[:rungs]
        variants = {rung.saving: evaluator.answers(evaluator.engine(rung), math.inf)[0] for rung in ladder}
        return reference.logits, reference.targets, True, variants
    if trunk is None:
        raise SystemExit("--blocks needs a model from the default method, and all its training images")
    probes = {1 - depth / trunk.variant.depth: trunk.probe(depth) for depth in depths_of(trunk.variant)[1:]}
    variants = {saving: trunk.shape(each, each.reader, baseline.images, None).logits for saving, each in probes.items()}
    return baseline.reference.logits, baseline.reference.targets, False, variants


def by_bisection(sample, variants, max_drop):
    ladder, chosen = list(variants), None
    while ladder:
        middle = (len(ladder) - 1) // 2
        if fits(sample.judge(variants[ladder[middle]], is_rounding=not ladder[middle]), max_drop):
            chosen, ladder = ladder[middle], ladder[middle + 1 :]
        else:
            ladder = ladder[:middle]
    return chosen


def cheapest_shape(sample, variants, max_drop):
    return max((saving for saving, logits in variants.items() if fits(sample.judge(logits), max_drop)), default=None)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--store", type=Path, required=True)
    parser.add_argument("--rungs", type=int, help="store only the first so many")
    parser.add_argument("--blocks", action="store_true")
    args = parser.parse_args()
    if not args.store.exists():
        torch.save(predictions(args.model, args.data, args.rungs, args.blocks), args.store)
    exact, targets, is_ladder, variants = torch.load(args.store)
    world, choose = Reference(exact, targets, Task.SINGLE_LABEL), by_bisection if is_ladder else cheapest_shape
    drops = {saving: world.judge(logits)["drop"] for saving, logits in variants.items()}
    print(hardware())
    print("arithmetic saved, and points lost:", ", ".join(f"{saving:.0%} {drop:.1f}" for saving, drop in drops.items()))
    torch.manual_seed(0)
    for count in len(world) // 4, len(world):
        for max_drop in 1, 2:
            samples = torch.randint(len(world), (DRAWS, count))
            chosen = [
                choose(world[rows], {s: each[rows] for s, each in variants.items()}, max_drop) for rows in samples
            ]
            held = statistics.mean(saving is None or drops[saving] <= max_drop for saving in chosen)
            exact_share, saved = chosen.count(None) / DRAWS, statistics.mean(saving or 0 for saving in chosen)
            print(
                f"{count} images, budget {max_drop}: held {held:.1%}; none chosen {exact_share:.0%}; saved {saved:.0%}"
            )


if __name__ == "__main__":
    main()
