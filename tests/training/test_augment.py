import numpy as np
import pytest
import torch
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as tv

from vitkit.training.loop import augment as aug
from vitkit.training.loop import pixel_ops as ops
from vitkit.training.recipe import RECIPES, Recipe, get_recipe

IMAGES = torch.randint(20, 230, (3, 3, 24, 32), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
FACTORS, BILINEAR = [0.2, 1.0, 1.8], InterpolationMode.BILINEAR


def draws(count, seed=0):
    return np.random.default_rng(seed).random((count, aug.DRAWS))


@pytest.mark.parametrize(
    ("ours", "theirs", "amounts"),
    [
        (ops.brightness, tv.adjust_brightness, FACTORS),
        (ops.contrast, tv.adjust_contrast, FACTORS),
        (ops.saturation, tv.adjust_saturation, FACTORS),
        (ops.sharpness, tv.adjust_sharpness, FACTORS),
        (ops.posterize, tv.posterize, [1, 3, 4]),
        (ops.solarize, tv.solarize, [30, 128, 250]),
        (ops.blur, lambda x, sigma: tv.gaussian_blur(x, 9, sigma), FACTORS),
        (lambda x, _: ops.autocontrast(x), lambda x, _: tv.autocontrast(x), FACTORS),
        (lambda x, _: ops.equalize(x), lambda x, _: tv.equalize(x), FACTORS),
        (lambda x, _: ops.greyscale(x), lambda x, _: tv.rgb_to_grayscale(x, 3), FACTORS),
    ],
)
def test_colour_operations_match_torchvision_image_by_image(ours, theirs, amounts):
    expected = torch.stack([theirs(image, amount) for image, amount in zip(IMAGES, amounts, strict=True)])
    torch.testing.assert_close(ours(IMAGES.float(), torch.tensor(amounts).float()), expected.float(), atol=1.8, rtol=0)


def test_geometry_matches_torchvision():
    shear = np.degrees(np.arctan(0.15))
    cases = [
        (-15, [0, 0], [0, 0]),
        (0, [0, 0], [shear, 0]),
        (0, [0, 0], [0, shear]),
        (0, [-7.2, 0], [0, 0]),
        (0, [0, -5.4], [0, 0]),
    ]
    x = IMAGES[:1].float().expand(5, -1, -1, -1)
    theta = torch.tensor(aug.geometric_maps(np.arange(5), np.full(5, 0.5), 32 / 24)).float()
    for ours, (angle, move, slant) in zip(ops.warp(x, theta, (24, 32), fill=128), cases, strict=True):
        torch.testing.assert_close(
            ours, tv.affine(x[0] - 128, angle, move, 1, slant, BILINEAR) + 128, atol=0.01, rtol=0
        )


def test_crop_and_flip_match_torchvision():
    x, chosen = IMAGES[:1, :, :, :24], draws(1)
    chosen[0, :7] = 0, 0.5, 0.25, 1, 0, 0, 0  # a quarter of the area, square, at column 3 and row 12, flipped
    ours = aug.augment(x, np.ones(1), chosen, (24, 24), Recipe(crop=0.25, flip=True))
    theirs = tv.horizontal_flip(tv.resized_crop(x.float(), 12, 3, 12, 12, [24, 24], BILINEAR))
    torch.testing.assert_close(ours[..., 1:-1, 1:-1], theirs[..., 1:-1, 1:-1], atol=0.01, rtol=0)
    assert torch.equal(aug.augment(IMAGES, np.ones(3), draws(3), (24, 32), Recipe()), IMAGES.float())


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("name", ["deit", "three-augment"])
def test_each_image_has_its_own_parameters_whatever_its_batch(name, channels):
    same, chosen, recipe = IMAGES[:1, :channels].expand(64, -1, -1, -1), draws(64), RECIPES[name]
    together = aug.augment(same, np.ones(64), chosen, (16, 16), recipe)
    alone = torch.cat([aug.augment(same[:1], np.ones(1), row[None], (16, 16), recipe) for row in chosen])
    torch.testing.assert_close(together, alone, atol=0.01, rtol=0)
    assert len(together.unique(dim=0)) == 64 and 0 <= together.min() <= together.max() <= 255


def test_erasing_covers_its_share():
    covered = (aug.erase(torch.zeros(400, 1, 32, 32), draws(400), 0.25, seed=0) != 0).float().mean((1, 2, 3))
    assert 0.2 < (covered > 0).float().mean() < 0.3 and 0.01 < covered[covered > 0].min() < covered.max() < 0.37


def test_mixed_labels_are_the_shares_of_the_pixels():
    rows, rng = torch.eye(4), np.random.default_rng(0)
    mixes = [aug.Mix.draw(rng, (9, 14), RECIPES["deit"]) for _ in range(60)]
    assert 20 < sum(mix.box is None for mix in mixes) < 40
    for mix in mixes:
        torch.testing.assert_close(mix.pixels(rows[..., None, None].repeat(1, 1, 9, 14)).mean((2, 3)), mix.labels(rows))


@pytest.mark.parametrize(
    "changes", [{"mixupp": 1}, {"crop": 0}, {"ema": 1}, {"epochs": 1.5}, {"augment": "auto"}, {"flip": "no"}]
)
def test_bad_recipe_names_the_setting(changes):
    with pytest.raises(ValueError, match=next(iter(changes))):
        get_recipe({"base": "deit", **changes})
