"""Training as a user does it: on the real default backbone, which OpenVINO runs."""

import numpy as np
import pytest
import torch
from helpers import COLOURS, picture
from transformers import AutoModelForImageClassification

import vitkit
from vitkit.features.backbones import default_backbone
from vitkit.inference.engines import openvino


@pytest.mark.pretrained
def test_it_learns_and_transformers_gives_the_same_answers(tmp_path, monkeypatch):
    compiled, compile_model = [], openvino.OpenVinoEngine._compiled
    monkeypatch.setattr(
        openvino.OpenVinoEngine, "_compiled", lambda *given: compiled.append(1) or compile_model(*given)
    )
    rows = [
        (picture(colour, 10 * i + c, (64, 64)), name)
        for i in range(7)
        for c, (name, colour) in enumerate(COLOURS.items())
    ]
    train, test = rows[:18], rows[18:]
    result = vitkit.train(train, tmp_path / "model")
    model = AutoModelForImageClassification.from_pretrained(result.output)
    assert bool(compiled) == openvino.suits(model, "cpu", "fp32")
    assert (result.model, result.accuracy) == (default_backbone(), 1)

    images, names = zip(*test, strict=True)
    answers = vitkit.predict(result.output, images, top_k=1)
    assert tuple(answers.labels) == names
    with torch.no_grad():
        scores = model(**model.image_processor(images, return_tensors="pt")).logits.softmax(1).amax(1)
    np.testing.assert_allclose([each["predictions"][0]["score"] for each in answers], scores, atol=1e-3)
