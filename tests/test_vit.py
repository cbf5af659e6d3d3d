import importlib.util

import pytest
import timm
import torch
from helpers import perturb
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import vitkit.vit
from vitkit import ViT, ViTConfig, ViTForImageClassification, patch_embedding_stats
from vitkit.support.costs import model_costs
from vitkit.support.presets import PRESETS


def count(module):
    return sum(parameter.numel() for parameter in module.parameters())


def test_default_is_vit_base():
    with torch.device("meta"):
        assert count(ViT()) == 86_567_656


def test_file_stands_alone():
    spec = importlib.util.spec_from_file_location("lone_vit", vitkit.vit.__file__)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    assert module.ViT(8, 4, 1, 5, 16, 2, 1)(torch.randn(2, 1, 8, 8)).shape == (2, 5)


def test_matches_timm_in_outputs_and_gradients():
    ours = perturb(ViT((8, 12), 4, 2, 5, 16, 2, 2, 2.0))
    theirs = timm.models.VisionTransformer((8, 12), 4, 2, 5, embed_dim=16, depth=2, num_heads=2, mlp_ratio=2)
    with torch.no_grad():
        for mine, its in zip(ours.parameters(), theirs.parameters(), strict=True):
            its.copy_(mine)
    x = torch.randn(3, 2, 8, 12)
    torch.testing.assert_close(ours(x), theirs(x))
    gradients = [torch.autograd.grad(m(x).square().sum(), list(m.parameters())) for m in (ours, theirs)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("x", "says"),
    [
        (torch.zeros(1, 1, 8, 8), "batch, 3"),
        (torch.zeros(3, 8, 8), "batch, 3"),
        (torch.zeros(1, 3, 9, 8), "multiple of the patch"),
        (torch.zeros(1, 3, 8, 8, dtype=torch.uint8), "image processor"),
    ],
)
def test_bad_pixels(x, says):
    with pytest.raises(ValueError, match=says):
        ViT(8, 4, 3, 2, 8, 2, 1)(x)


@pytest.mark.parametrize(("height", "width", "patch", "channels"), [(32, 32, 8, 3), (12, 20, 4, 1)])
def test_costs_are_those_of_real_modules(height, width, patch, channels):
    model, x = ViT((height, width), patch, channels, 7, 16, 2, 3, 2.0), torch.zeros(1, channels, height, width)
    embeddings = model.encoder.embeddings
    grid, length = embeddings.projection(x).shape[2:], embeddings(x).shape[1]
    expected = [*grid, length - 1, length, count(embeddings.projection)]
    assert patch_embedding_stats(height, width, patch, channels, 16, True) == expected
    assert patch_embedding_stats(height, width, patch, channels, 16, False)[3] == length - 1
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model.head(model.encoder(x).tokens[:, 0])
    costs = model_costs((height, width), patch, channels, 16, 3, 32, 7)
    assert (costs["total_params"], costs["flops"]) == (count(model), counter.get_total_flops())


@pytest.mark.parametrize("arguments", [(224, 225, 16, 3, 768), (224, 224, 0, 3, 768), (-16, 16, 16, 3, 8)])
def test_impossible_stats(arguments):
    with pytest.raises(ValueError, match=r"divide|positive"):
        patch_embedding_stats(*arguments, True)


COUNTS = {  # with 1,000 classes: plain, distilled
    "pico-28": (412_264, 509_456),
    "nano-28": (205_416, 270_544),
    "nano-32": (938_856, 1_068_112),
    "mini-32": (3_976_680, 4_234_192),
    "mini-48": (3_992_040, 4_249_552),
    "mini-64": (4_013_544, 4_271_056),
    "tiny": (5_717_416, 5_910_800),
    "small": (22_050_664, 22_436_432),
    "base": (86_567_656, 87_338_192),
    "large": (304_326_632, 305_353_680),
    "huge": (632_045_800, 633_329_360),
}


@pytest.mark.parametrize("name", PRESETS)
def test_preset_parameters(name):
    family, _, size = name.partition("-")
    with torch.device("meta"):
        model = ViTForImageClassification(ViTConfig(**PRESETS[name], num_labels=1000))
    assert count(model) == COUNTS[size][family == "deit"]
