"""Which images are taken for copies of each other, and which are kept together for a score."""

import io
import itertools

import numpy as np
import pytest
import torch
from helpers import scene
from PIL import Image, ImageDraw, ImageEnhance

from vitkit.data.duplicates import proposals
from vitkit.data.duplicates.links import members
from vitkit.data.duplicates.sketches import TURNS, Sketch
from vitkit.data.preparation import prepare
from vitkit.data.sources import load_data

MIRROR = Image.Transpose.FLIP_LEFT_RIGHT


def found_among(images, labels=None):
    """The near-duplicates that are reported, and the groups that a score keeps together."""
    prepared = prepare(load_data(list(zip(images, labels or ["any"] * len(images), strict=True))))
    return members(prepared.copies["train"]), members(prepared.grouped("train").groups)


def saved_again(image, scale=0.8, quality=75):
    content = io.BytesIO()
    image.resize([round(scale * side) for side in image.size]).save(content, "JPEG", quality=quality)
    return Image.open(content).convert("RGB")


def cell(seed, grain=0.3, side=128):
    """All have the same frame and bars, as solar cells do."""
    image = Image.blend(Image.new("L", (side, side), 150), scene(seed, side).convert("L"), grain)
    for top, bottom in (0, side - 1), (side // 3, side // 3 + 4), (2 * side // 3, 2 * side // 3 + 4):
        ImageDraw.Draw(image).rectangle((0, top, side - 1, bottom), outline=0, width=4)
    return image


def part(camera, seed, colour, size=14):
    """A small thing somewhere on a fixed camera's background, with the sensor's noise."""
    rng, image = np.random.default_rng(seed), scene(1000 + camera, 192)
    left, top = rng.integers(30, 150, 2).tolist()
    ImageDraw.Draw(image).ellipse((left, top, left + size, top + size), fill=colour)
    return Image.fromarray((image + rng.normal(0, 2, (192, 192, 3))).clip(0, 255).astype(np.uint8))


def test_copies_are_found_and_look_alikes_are_not():
    images = [*map(scene, range(10)), *map(cell, range(10, 30))]
    copies = [images[i].crop((4, 2, 125, 123)).resize((90, 90)) for i in (3, 15)]
    assert found_among(images + copies) == ([[3, 30], [15, 31]],) * 2


@pytest.mark.parametrize("copies_first", [False, True])
def test_every_mirrored_and_turned_copy_is_found(copies_first):
    images = [scene(seed).resize((160, 120)) for seed in range(7)]
    copies = [saved_again(image.transpose(turn)) for image, turn in zip(images, Image.Transpose, strict=True)]
    both = copies + images if copies_first else images + copies
    assert found_among(both) == ([[i, i + 7] for i in range(7)],) * 2


def test_all_eight_views_of_flat_drawings_make_one_group_each():
    images = []
    for rng in map(np.random.default_rng, range(6)):
        image = Image.new("RGB", (128, 128), tuple(rng.integers(256, size=3)))
        for _ in range(6):
            ImageDraw.Draw(image).polygon(rng.integers(128, size=6).tolist(), fill=tuple(rng.integers(256, size=3)))
        images += [saved_again(view, 1) for view in (image, *map(image.transpose, Image.Transpose))]
    assert found_among(images, ["a"] * 24 + ["b"] * 24)[1] == [[*range(i, i + 8)] for i in range(0, 48, 8)]


def test_rotated_cropped_and_brightened_copies_are_found():
    images = [*map(scene, range(12))]
    copies = [
        images[0].rotate(12, Image.Resampling.BILINEAR),
        images[1].crop((16, 4, 124, 112)),
        ImageEnhance.Brightness(images[2]).enhance(1.3),
        ImageEnhance.Brightness(images[3].transpose(MIRROR).rotate(-8, Image.Resampling.BILINEAR)).enhance(0.7),
    ]
    assert found_among([*images, *map(saved_again, copies)])[0] == [[i, i + 12] for i in range(4)]


def test_shrunken_copies_of_faint_textures_are_found():
    images = [cell(seed, grain=0.08, side=256) for seed in range(12)]
    copies = [saved_again(image.crop((5, 2, 253, 249)), 0.6, quality=60) for image in images]
    assert found_among(images + copies)[0] == [[i, i + 12] for i in range(12)]


def test_roboflow_names_join_versions_within_a_folder(tmp_path):
    """The pixels have nothing in common here."""
    stems = ["cat/1", "cat/1", "cat/1", "cat/2", "cat/3", "dog/1", "dog/4", "more/cat/1", *["cow/image"] * 51]
    files = [tmp_path / f"{stem}_jpg.rf.{number:032x}.jpg" for number, stem in enumerate(stems)]
    for seed, file in enumerate(files):
        file.parent.mkdir(parents=True, exist_ok=True)
        scene(seed, 16).save(file)
    assert found_among(files, [file.parent.name for file in files]) == ([[0, 1, 2]],) * 2


def test_classes_that_mirror_each_other_stay_together_but_are_no_duplicates():
    rights = [*map(scene, range(8))]
    images = [*rights, *(image.transpose(MIRROR) for image in rights), saved_again(rights[0])]
    reported, together = found_among(images, ["right"] * 8 + ["left"] * 8 + ["right"])
    assert reported == [[0, 16]]
    assert together == [[0, 8, 16], *([i, i + 8] for i in range(1, 8))]


def test_one_mirrored_copy_under_another_label_is_reported():
    images = [*map(scene, range(9)), scene(0).transpose(MIRROR)]
    assert found_among(images, ["a", "b"] * 5)[0] == [[0, 9]]


@pytest.mark.parametrize(
    ("cameras", "colours", "size"),
    [
        (2, ("white", "black"), 14),
        (1, ("white", "black"), 14),
        (2, ((255, 70, 90), (0, 190, 140)), 14),  # as light as the background
        (2, ((150, 150, 150), (110, 110, 110)), 2),  # too faint to tell from a copy
    ],
)
def test_parts_under_fixed_cameras_are_no_copies(cameras, colours, size):
    images = [part(seed // 2 % cameras, seed, colours[seed % 2], size) for seed in range(24)]
    assert found_among(images, ["good", "bad"] * 12) == ([], [])


def test_copies_are_found_under_fixed_cameras_too():
    images = [part(seed // 2 % 2, seed, ("white", "black")[seed % 2]) for seed in range(20)]
    copies = [saved_again(images[0]), saved_again(images[1].transpose(MIRROR))]
    assert found_among(images + copies, ["good", "bad"] * 11) == ([[0, 20], [1, 21]],) * 2


def test_a_burst_of_something_that_moves_stays_together():
    images = [part(seed // 3, seed, "white") for seed in range(24)]
    assert found_among(images, ["fox"] * 12 + ["deer"] * 12) == ([[i, i + 1, i + 2] for i in range(0, 24, 3)],) * 2


def test_a_class_that_is_one_long_video_is_not_swallowed(caplog):
    frames = [scene(99, 256).crop((step, step, 200 + step, 200 + step)) for step in range(12)]
    reported, together = found_among([*frames, *map(scene, range(4))], ["video"] * 12 + ["photos"] * 4)
    assert max(map(len, reported + together), default=1) <= 8
    assert caplog.text.count("most images of video show one and the same scene") == 1


def test_halving_a_large_set_keeps_turned_copies_together(monkeypatch):
    monkeypatch.setattr(proposals, "_MOST_NEIGHBOURS", 16)
    images = [scene(seed, 64) for seed in range(32)]
    images += [image.transpose(turn) for image, turn in zip(images, itertools.cycle(Image.Transpose))]
    keys, everyone = proposals.Keys([*map(Sketch.of, images)]), torch.arange(64)
    pairs = {pair for own in keys.proposals(everyone, everyone, count=1, least=0.9, seed=0) for pair in own}
    assert sorted((pair.first, pair.second) for pair in pairs) == [(i, i + 32) for i in range(32)]
    assert {pair.turn for pair in pairs} == set(range(1, TURNS))
