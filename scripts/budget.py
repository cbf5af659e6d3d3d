"""Which cheaper shapes of the default model `vitkit optimize` can choose, and what they lose on test photos.

    python scripts/budget.py DATA [DATA ...] [--encodings NAME ...]

Each DATA has a train and a test split. A shape gets a head of its own, and is judged on the train split alone, by the
rule of `optimize`. The encodings include some that `optimize` does not try, so that leaving them out can be checked.
Each is kept in the feature cache. To spare time, the test photos get one only if it is the default or fits a budget.
Of those that fit, `optimize` takes the first.

Then the test photos stand for the world: the rule chooses a depth by a sample of them, drawn with replacement, and the
budget holds if that depth loses no more on all of them.
"""

import argparse
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from vitkit.data.preparation import prepare
from vitkit.data.sources import load_data
from vitkit.features.backbones import default_backbone, small_backbone
from vitkit.features.encoder import Encoder
from vitkit.features.probing import HeadData, Probe
from vitkit.features.variant import Variant
from vitkit.formats.opening import open_model
from vitkit.heads.tasks import SINGLE_LABEL
from vitkit.optimization.budget import Reference
from vitkit.optimization.reshaping import at_each_depth, first_blocks
from vitkit.optimization.scenes import SHARE_SHOWN, accuracy_elsewhere, sample_for_scenes
from vitkit.support.machine import pick_device

BUDGETS, DRAWS = (1, 3), 300
MERGING, MERGING_LEAVES = [0, 2, 5, 8, 13, 17, 21, 24, 25, 23, 20, 15], 0.67  # of the arithmetic
ENCODINGS = {
    "default": (default_backbone(), {}),
    "small": (small_backbone(), {}),
    "160": (default_backbone(), {"image_size": 160}),
    "192": (default_backbone(), {"image_size": 192}),
    "merging": (default_backbone(), {"token_merging": MERGING}),
}


@cache
def shapes_of(encoding):
    """The name, multiply-adds and encoder of each, the deepest first."""
    source, options = ENCODINGS[encoding]
    model = open_model(source, as_transformers=True, head="optional", num_labels=2, summary_head=False, **options)
    if model.image_processor.do_center_crop:
        model.image_processor = model.image_processor.whole(pads=False)
    variant, whole = Variant.of(source, model), Encoder(model, pick_device())
    if options:
        return [(encoding, variant.cost * (MERGING_LEAVES if encoding == "merging" else 1), whole)]
    variants = sorted(at_each_depth(variant), key=lambda each: -each.depth)
    return [(f"{encoding}, {each.depth} blocks", each.cost, first_blocks(whole, each.depth)) for each in variants]


def compare(source, encodings):
    data = load_data(source)
    prepared = prepare(data, compared=["train"])
    train, test = prepared.grouped("train"), prepared.splits["test"]
    few = sample_for_scenes(train)

    def labels(images):
        return SINGLE_LABEL.labels(images, data.classes).toarray()

    def test_logits(head, encoder):
        return head.decision_function(encoder.encode(test, with_patches=head.scorer is not None))

    def fit(encoder):
        head = Probe.fit(encoder, HeadData(train, data.classes, SINGLE_LABEL, scores_all=True)).head
        return head, accuracy_elsewhere(encoder.encode(few).scaled().vectors, labels(few), SINGLE_LABEL)

    (_, exact_cost, encoder), *shapes = (shape for each in ("default", *encodings) for shape in shapes_of(each))
    head, exact_elsewhere = fit(encoder)
    on_train = Reference(SINGLE_LABEL, head.out_of_fold.logits, labels(train), train.groups)
    on_test = Reference(SINGLE_LABEL, test_logits(head, encoder), labels(test), np.arange(len(test)))
    print(f"\n{source.name}, {len(train)} training images\n")
    print("| Shape | Multiply-adds | Left out | Bound | Elsewhere | On `test/` | Fits |\n|---|" + "---:|" * 6)
    depths = []
    for name, cost, encoder in sorted(shapes, key=lambda shape: shape[1]):
        head, elsewhere = fit(encoder)
        loss, drop_elsewhere = on_train.loss(head.out_of_fold.logits), exact_elsewhere - elsewhere
        fits = [budget for budget in BUDGETS if max(loss.most_drop, drop_elsewhere / SHARE_SHOWN) <= budget]
        tested = ""
        if fits or name.startswith("default"):
            logits = test_logits(head, encoder)
            tested = f"{on_test.loss(logits).drop:.1f}"
            depths += [logits] * name.startswith("default")
        figures = " | ".join(f"{each:.1f}" for each in (loss.drop, loss.most_drop, drop_elsewhere))
        print(f"| {name} | {cost / exact_cost:.2f} | {figures} | {tested} | {fits or ''} |", flush=True)
    for budget in BUDGETS:
        print(f"A budget of {budget} holds in {share_held(on_test, depths, budget):.1%} of samples of the test photos")


def share_held(world, depths, budget):
    """`depths` are the logits of each, the cheapest first."""
    drops, count = [world.loss(logits).drop for logits in depths], len(world.logits)

    def drop_of_choice(rows):
        sample = replace(world[rows], groups=np.arange(count))
        fitting = (i for i, logits in enumerate(depths) if sample.loss(logits[rows]).most_drop <= budget)
        return next((drops[i] for i in fitting), 0)

    samples = np.random.default_rng(0).integers(count, size=(DRAWS, count))
    return np.mean([drop_of_choice(rows) <= budget for rows in samples])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, nargs="+")
    others = list(ENCODINGS)[1:]
    parser.add_argument("--encodings", nargs="*", choices=others, default=others, help="besides the default")
    args = parser.parse_args()
    for source in args.data:
        compare(source, args.encodings)


if __name__ == "__main__":
    main()
