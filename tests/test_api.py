import json

import datasets
import numpy as np
import pandas as pd
import pytest
from helpers import assert_same_weights, python, weights
from PIL import Image

import vitkit


def test_train_gives_the_commands_model(trained, photos, base, tmp_path):
    result = vitkit.train(photos, tmp_path / "<b>", model=base, epochs=3, learning_rate=1e-3)
    assert_same_weights(weights(result.output), weights(trained))
    assert result.accuracy == json.loads((trained / "run.json").read_text())["results"]["accuracy"]
    assert "100.0%" in repr(result) and "&lt;b&gt;</td>" in result._repr_html_()
    assert vitkit.evaluate(result.output, photos).metrics["count"] == 42


@pytest.mark.parametrize("form", ["frame", "frame of images", "dataset", "dict", "paths", "images", "arrays"])
def test_data_in_memory_gives_the_model_of_the_same_files(photos, base, tmp_path, form):
    files = [photos / name / f"{i}.png" for name in ("blue", "green", "red") for i in range(14)]
    labels, images = [file.parent.name for file in files], [Image.open(file).copy() for file in files]
    dataset = datasets.Dataset.from_dict({"image": images, "label": labels}).class_encode_column("label")
    data = {
        "frame": pd.DataFrame({"path": files, "kind": pd.Categorical(labels)}, index=range(42, 0, -1)),
        "frame of images": pd.DataFrame({"photo": images, "label": labels}),
        "dataset": dataset,
        "dict": datasets.DatasetDict(train=dataset),
        "paths": list(zip(files, labels, strict=True)),
        "images": list(zip(images, labels, strict=True)),
        "arrays": [(np.asarray(image), label) for image, label in zip(images, labels, strict=True)],
    }[form]
    ours, expected = (vitkit.train(each, tmp_path / name, model=base) for name, each in (("a", data), ("b", photos)))
    assert_same_weights(weights(ours.output), weights(expected.output))
    assert vitkit.evaluate(ours.output, data).metrics["per_class"]["red"]["count"] == 14
    with pytest.raises(ValueError, match="give the data again"):
        vitkit.train(settings=ours.output / "run.json", output=tmp_path / "again")


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"data": pd.DataFrame({"file": ["a.png"], "label": ["x"]})}, "row 1 of .*DataFrame: there is no file a.png"),
        ({"data": [(np.zeros((9, 9), np.uint8), None)]}, "row 1 of .* has no label"),
        ({"data": []}, "found no images"),
        ({"data": 7}, "is not data"),
        ({"epochs": 0}, "epochs is 0"),
        ({"seed": -1}, "seed"),
        ({"method": "best"}, "head, blocks, lora"),
        ({"unlabelled": ".", "method": "full"}, "--teacher is the keyword teacher="),
    ],
)
def test_mistakes(photos, base, tmp_path, monkeypatch, options, says):
    monkeypatch.chdir(photos)
    with pytest.raises((ValueError, TypeError, OSError), match=says):
        vitkit.train(**{"data": photos, "model": base, "output": tmp_path / "out"} | options)
    assert not (tmp_path / "out").exists()


def test_nothing_global_is_left_changed(photos, base, tmp_path):
    code = """
import logging, os, pickle, random, sys
import numpy, torch, transformers, vitkit
from accelerate.state import AcceleratorState, PartialState

def state():
    generators = random.getstate(), numpy.random.get_state(), torch.get_rng_state().tolist()
    loggers = [logging.getLogger(name) for name in (None, "vitkit", "transformers")]
    settings = torch.get_num_threads(), torch.is_grad_enabled(), len(AcceleratorState._shared_state)
    return dict(os.environ), pickle.dumps(generators), [(each.level, list(each.handlers)) for each in loggers], settings

before = state()
for method in "head", "full":
    vitkit.train(sys.argv[1], method, model=sys.argv[2], method=method, epochs=1)
    vitkit.evaluate(method, sys.argv[1])
    vitkit.inspect(sys.argv[1])
    vitkit.predict(method, sys.argv[1])
    vitkit.embed(method, sys.argv[1], output=f"{method}.parquet")
    vitkit.export(method, format="transformers", output=f"{method}-export", plain_head=True)
    for was, now in zip(before, state()):
        assert was == now, (was, now)
"""
    python("-c", code, photos, base, cwd=tmp_path)
