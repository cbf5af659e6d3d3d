import io
import os
import warnings

import numpy as np
import pytest
import torch
from helpers import picture, tiny_model
from matplotlib import cbook
from PIL import Image
from sklearn.datasets import load_sample_image

from vitkit.evaluation import charts
from vitkit.evaluation.explanation import heat_map, overlay
from vitkit.evaluation.metrics import Scorecard
from vitkit.formats.opening import open_model
from vitkit.heads.tasks import SINGLE_LABEL

SIGLIP = {"pooling": "attention", "use_cls_token": False}


def test_rollout_is_the_product_of_attention_with_the_residual():
    model, x = tiny_model(use_distillation_token=True), torch.randn(3, 16, 24)
    first, second = ((a[0].mean(0) + torch.eye(26)) / 2 for a in model(x[None], output_attentions=True).attentions)
    torch.testing.assert_close(heat_map(model, x, "rollout")[0], 4 * (second @ first)[:2, 2:].sum(0).view(4, 6))


@pytest.mark.parametrize("method", ["rollout", "gradient"])
def test_attention_pooling_is_the_last_layer_of_a_heat_map(method):
    model, x = tiny_model(num_hidden_layers=1, **SIGLIP), torch.randn(3, 16, 24)
    pooler, encoded = model.vit.pooler, model.vit(x[None], output_attentions=True)
    keys, values = pooler.kv(encoded.last_hidden_state[0]).view(24, 2, 2, 16).permute(1, 2, 0, 3)
    layers = encoded.attentions[0], (pooler.query.view(1, 2, 1, 16) @ keys.mT / 4).softmax(-1)
    if method == "gradient":
        y = pooler.proj((layers[1] @ values).flatten())
        logit = model.classifier(y + pooler.fc2(pooler.activation(pooler.fc1(pooler.norm(y)))))[1]
        layers = [(a * slope).clamp(min=0) for a, slope in zip(layers, torch.autograd.grad(logit, layers), strict=True)]
    block, pooling = (each[0].mean(0) for each in layers)
    torch.testing.assert_close(heat_map(model, x, method, 1)[0], (pooling @ (block + torch.eye(24))).view(4, 6))


@pytest.mark.parametrize("changes", [{}, SIGLIP])
def test_merged_tokens_give_their_heat_back_to_their_own_patches(changes):
    model, x = tiny_model(**changes), torch.full((3, 16, 24), 0.5)
    model.vit.encoder.embeddings.positions.data.zero_()
    x[:, 4:8, 16:20] = -2  # All other patches are alike, so merging them loses nothing.
    exact = heat_map(model, x, "rollout")[0]
    model.config.token_merging = 5
    torch.testing.assert_close(heat_map(model, x, "rollout")[0], exact)


def test_overlay_puts_the_heat_where_the_model_looked():
    heat = torch.zeros(4, 4)
    heat[0, 3] = 1
    drawn = np.asarray(overlay(Image.new("RGB", (800, 400)), heat, (0.25, 0, 0.75, 1), (0, 1))).sum(2)
    row, column = np.unravel_index(drawn[:, 200:600].argmax(), (400, 400))
    assert drawn.shape == (400, 800) and row < 100 and column >= 300


def test_explain_writes_a_picture_of_the_images_shape(cli, trained, tmp_path):
    picture((200, 40, 40), 0, (30, 60)).save(tmp_path / "wide.png")
    command = "explain", trained, tmp_path / "wide.png", "--output", tmp_path / "heat.png", "--overwrite"
    red, blue = cli(*command), cli(*command, "--label", "blue")
    assert (
        red["label"] == "red" and red["heat"] != blue["heat"] and Image.open(tmp_path / "heat.png").size == (448, 224)
    )
    assert "blue, green, red" in cli(*command, "--label", "pink", fails=True)


@pytest.mark.pretrained
@pytest.mark.parametrize("merges", [0, 8])
def test_hiding_the_hottest_patches_hurts_more_than_hiding_random_ones(merges):
    model, drops = open_model("google/vit-base-patch16-224", as_transformers=True), {"hot": 0.0, "random": 0.0}
    model.config.token_merging = merges
    torch.manual_seed(0)
    for image in load_sample_image("flower.jpg"), cbook.get_sample_data("grace_hopper.jpg", asfileobj=False):
        x = model.image_processor(image, return_tensors="pt").pixel_values
        heat, logits = heat_map(model, x[0])
        for kind, order in ("hot", heat.flatten().argsort(descending=True)), ("random", torch.randperm(196)):
            mask = torch.ones(196).index_fill(0, order[:50], 0).view(14, 14).kron(torch.ones(16, 16))
            drops[kind] += float((logits.softmax(0) - model(x * mask).logits[0].softmax(0))[logits.argmax()])
    assert drops["hot"] > drops["random"] + 0.2


def test_confusion_matrix_of_1000_classes_shows_the_worst():
    truth, scorecard = np.tile(np.arange(1000), 3), Scorecard([f"class {i}" for i in range(1000)], SINGLE_LABEL)
    scorecard.add(np.eye(1000)[np.where(truth == 777, 12, truth)], np.eye(1000)[truth])
    labels = [label.get_text() for label in charts.confusion(scorecard).axes[0].get_yticklabels()]
    assert len(labels) == charts.MOST_CLASSES and labels[:2] == ["class 777", "class 12"]


@pytest.mark.parametrize("name", ["猫", "बिल्ली", "แมว"])
def test_a_chart_draws_a_name_in_any_installed_script(name):
    if charts._fonts_for([name])[1] and not os.environ.get("CI"):
        pytest.skip("needs the Noto fonts")
    scorecard = Scorecard([name, "dog", "bird"], SINGLE_LABEL)
    scorecard.add(np.eye(3), np.eye(3))
    figure = charts.confusion(scorecard)
    with warnings.catch_warnings(action="error"):  # matplotlib warns of each glyph that it lacks.
        figure.savefig(io.BytesIO())
    assert figure.axes[0].get_yticklabels()[0].get_text() == name
