"""A second head on the same photos needs neither torch nor transformers, and is the same head."""

import json
import shutil

import pytest
from helpers import assert_same_weights, python, tiny_model, weights

import vitkit
from vitkit.training import building, run


@pytest.fixture
def opened(monkeypatch, tmp_path):
    """The models that transformers has opened."""
    sources, pretrained = [], building._pretrained
    monkeypatch.setenv("VITKIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(building, "_pretrained", lambda *args: sources.append(args[0]) or pretrained(*args))
    return sources


def assert_same_folders(ours, theirs):
    assert_same_weights(weights(ours), weights(theirs))
    assert {file.name for file in ours.iterdir()} == {file.name for file in theirs.iterdir()}
    for name in "config.json", "preprocessor_config.json", "README.md":
        assert (ours / name).read_text() == (theirs / name).read_text()


def test_after_a_label_has_changed(opened, photos, base, tmp_path, monkeypatch):
    data, model = shutil.copytree(photos, tmp_path / "photos"), tmp_path / "model"
    vitkit.train(data, model, model=base)
    (data / "yellow").mkdir()
    min((data / "red").iterdir()).rename(data / "yellow/moved.png")
    arguments = ["train", str(data), "--model", str(base), "--output", str(model), "--overwrite", "--device", "cpu"]
    blocking = "import sys; sys.modules |= dict.fromkeys(['transformers', 'accelerate'])"
    python(
        "-c", f"{blocking}\nfrom vitkit.cli import main\nassert not main({arguments}) and 'torch' not in sys.modules"
    )
    assert "yellow" in json.loads((model / "config.json").read_text())["label2id"]
    monkeypatch.setenv("VITKIT_CACHE_GIB", "0")
    assert_same_folders(model, vitkit.train(data, tmp_path / "afresh/model", model=base).output)


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ({}, {"image_size": 24, "pad": True}),
        ({"use_distillation_token": True}, {"recall": {"red": 0.9}}),
        ({"pooling": "attention", "use_cls_token": False, "head_hidden_size": 8}, {"channels": 1}),
    ],
)
def test_it_saves_what_transformers_would(opened, photos, tmp_path, monkeypatch, architecture, options):
    tiny_model(0.02, **architecture).save_pretrained(base := tmp_path / "base")

    def train(name):
        return vitkit.train(photos, tmp_path / name / "model", model=base, **options).output

    first, second = train("first"), train("second")
    assert len(opened) == 1
    monkeypatch.setattr(run, "_uses_torch", lambda *_: True)
    by_transformers = train("by transformers")
    assert_same_folders(first, by_transformers)
    assert_same_folders(second, by_transformers)


@pytest.mark.parametrize("change", ["model deleted", "model cut", "model tuned", "base tuned", "other size"])
def test_the_backbone_is_opened_again_after(change, opened, photos, base, tmp_path):
    base, model = shutil.copytree(base, tmp_path / "base"), tmp_path / "model"
    vitkit.train(photos, model, model=base)
    if change == "model deleted":
        shutil.rmtree(model)
    elif change == "model cut":
        (model / "model.safetensors").write_bytes((model / "model.safetensors").read_bytes()[:-100])
    elif change.endswith("tuned"):
        tiny_model(0.02).save_pretrained(model if change == "model tuned" else base)
    again = vitkit.train(photos, tmp_path / "again", model=base, image_size=24 if change == "other size" else None)
    name = "vit.encoder.blocks.0.fc1.weight"
    assert len(opened) == 2 and weights(again.output)[name].equal(weights(base)[name])
