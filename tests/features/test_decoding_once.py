"""A photo is decoded once, and by a second run not at all."""

import pytest
from helpers import assert_same_weights, scene, tiny_model, weights
from PIL import Image, ImageCms

import vitkit
from vitkit import image_reading
from vitkit.data import examining


@pytest.fixture
def decoded(monkeypatch, tmp_path):
    names, decode = [], image_reading._decode
    monkeypatch.setenv("VITKIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(image_reading, "_decode", lambda *args: names.append(args[2]) or decode(*args))
    return names


@pytest.mark.parametrize("pad", [None, True])
def test_train_decodes_each_photo_once_and_sees_what_predict_does(decoded, tmp_path, monkeypatch, pad):
    tiny_model(0, image_size=224, patch_size=56).save_pretrained(base := tmp_path / "base")
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    (turned := Image.Exif())[0x0112] = 6
    forms = [("jpg", {"exif": turned}), ("jpg", {"icc_profile": profile}), ("png", {}), ("webp", {})]
    for i in range(12):
        (folder := tmp_path / "photos" / "ab"[i % 2]).mkdir(parents=True, exist_ok=True)
        (suffix, options), side = forms[i // 2 % 4], 1500 if i < 4 else 300
        scene(i).resize((side * 4 // 3, side)).save(folder / f"{i}.{suffix}", **options)

    def train(name):
        decoded.clear()
        return vitkit.train(tmp_path / "photos", tmp_path / name, model=base, pad=pad).output

    first = train("first")
    assert len(decoded) == len(set(decoded)) == 12
    second = train("second")
    assert not decoded
    monkeypatch.setenv("VITKIT_CACHE_GIB", "0")
    monkeypatch.setattr(examining, "_MOST_KEPT_BYTES", 0)
    twice = train("twice")
    assert len(decoded) == 24
    for other in second, twice:
        assert_same_weights(weights(other), weights(first))


def test_lookalikes_are_not_decoded_again_by_a_second_run(decoded, base, tmp_path):
    for i in range(12):
        (folder := tmp_path / "photos" / "ab"[i % 2]).mkdir(parents=True, exist_ok=True)
        Image.blend(scene(i % 8, 320), scene(i, 320), 0.3).save(folder / f"{i}.png")
    first = vitkit.train(tmp_path / "photos", tmp_path / "first", model=base)
    assert len(decoded) > 24  # Some were compared up close.
    decoded.clear()
    second = vitkit.train(tmp_path / "photos", tmp_path / "second", model=base)
    assert not decoded and second.metrics["near_duplicates"] == first.metrics["near_duplicates"]
