"""Classes that differ only in their proportions."""

import numpy as np
import pytest
from helpers import assert_same_weights, weights
from PIL import Image

import vitkit
from vitkit.data.splits import Split
from vitkit.training.proportions import needs_padding


def seeds(count, seed):
    """Each fills its picture, so stretching makes them all alike."""
    rng, rows = np.random.default_rng(seed), []
    for i in range(count):
        side, name = int(rng.integers(30, 60)), ("round", "long")[i % 2]
        image = Image.fromarray(rng.normal(160, 20, (32, 32, 3)).clip(0, 255).astype(np.uint8))
        rows.append((image.resize((side if name == "round" else 2 * side, side)), name))
    return rows


@pytest.mark.parametrize("options", [{}, {"method": "full", "epochs": 2}], ids=["head", "full"])
def test_they_are_told_apart(base, tmp_path, options):
    padded = vitkit.train(seeds(40, 0), tmp_path / "padded", model=base, **options)
    stretched = vitkit.train(seeds(40, 0), tmp_path / "stretched", model=base, pad=False, **options)
    assert vitkit.evaluate(stretched.output, seeds(60, 1)).accuracy < 0.75
    assert vitkit.evaluate(padded.output, seeds(60, 1)).accuracy == 1
    again = vitkit.train(seeds(40, 0), tmp_path / "again", settings=stretched.output / "run.json")
    assert_same_weights(weights(again.output), weights(stretched.output), 1e-3)


@pytest.mark.parametrize(
    ("first", "second", "pads"),
    [
        ([2.0], [2.0], False),
        ([4 / 3], [3 / 4], False),  # one camera, held either way
        ([1, 4 / 3, 2 / 3, 3 / 2], [1, 4 / 3, 2 / 3, 3 / 2], False),
        ([1, 1.05], [1.3, 1.4], True),
        ([2, 2.2], [0.5, 0.45], True),
        ([1, 1.05], [1.5, 1 / 1.5], True),
        ([0.5, 1, 2], [0.5, 1, 2], True),
    ],
)
def test_images_are_padded_only_where_proportions_may_matter(first, second, pads):
    aspects = np.concatenate([np.resize(first, 24), np.resize(second, 24)])
    assert needs_padding(Split.of([None] * 48, [("a",)] * 24 + [("b",)] * 24), aspects) == pads


def test_padding_and_cropping_exclude_each_other(cli, photos, base, tmp_path):
    assert "--no-pad" in cli("train", photos, "--model", base, "--pad", "--crop", "--output", tmp_path, fails=True)
