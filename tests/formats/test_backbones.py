"""DINOv2 with registers, SigLIP, CLIP and DINOv3, with transformers as the reference."""

import json

import pytest
import torch
import transformers as hf
from helpers import SHAPE, TINY, perturb, picture, save_towers

from vitkit import Classifier, ViTForImageClassification, VitkitImageProcessor, ViTModel

TEXT = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
MODELS = {
    "registers": lambda: hf.Dinov2WithRegistersModel(hf.Dinov2WithRegistersConfig(**SHAPE)),
    "siglip": lambda: hf.SiglipModel(hf.SiglipConfig(text_config=TEXT, vision_config=TINY)),
    "siglip tower": lambda: hf.SiglipVisionModel(hf.SiglipVisionConfig(**TINY)),
    "clip": lambda: hf.CLIPModel(hf.CLIPConfig(text_config=TEXT, vision_config=TINY)),
    "clip tower": lambda: hf.CLIPVisionModel(hf.CLIPVisionConfig(**TINY)),
    "dinov3": lambda: hf.DINOv3ViTModel(hf.DINOv3ViTConfig(**TINY, num_register_tokens=4)),
    "dinov3 gated": lambda: hf.DINOv3ViTModel(
        hf.DINOv3ViTConfig(**TINY, use_gated_mlp=True, hidden_act="silu", query_bias=False, mlp_bias=False)
    ),
}


def assert_same_outputs(ours, theirs, x, tolerance=1e-4):
    theirs = getattr(theirs, "vision_model", theirs)
    resize = {} if "dino" in theirs.config.model_type else {"interpolate_pos_encoding": True}
    mine, its = ours(x), theirs(x, **resize)
    for name in "last_hidden_state", "pooler_output":
        torch.testing.assert_close(mine[name], its[name], atol=tolerance, rtol=1e-4)


@pytest.mark.parametrize("name", MODELS)
def test_random_weights(tmp_path, name):
    torch.manual_seed(0)
    (theirs := perturb(MODELS[name]())).save_pretrained(tmp_path / "theirs")
    ViTModel.from_pretrained(tmp_path / "theirs").save_pretrained(tmp_path / "ours")
    ours = ViTModel.from_pretrained(tmp_path / "ours")
    for x in torch.randn(2, 3, 16, 16), torch.randn(1, 3, 24, 32):
        assert_same_outputs(ours, theirs, x)
    assert json.loads((tmp_path / "ours/config.json").read_text())["format_version"] == 2


def test_a_classifier_with_registers(tmp_path):
    theirs = perturb(hf.Dinov2WithRegistersForImageClassification(hf.Dinov2WithRegistersConfig(**SHAPE)))
    theirs.save_pretrained(tmp_path)
    x = torch.randn(2, 3, 16, 16)
    torch.testing.assert_close(ViTForImageClassification.from_pretrained(tmp_path)(x).logits, theirs(x).logits)


@pytest.mark.parametrize("name", ["registers", "siglip", "clip", "dinov3 gated"])
def test_each_family_trains_explains_and_exports(cli, photos, tmp_path, name):
    torch.manual_seed(0)
    MODELS[name]().save_pretrained(tmp_path / "base")
    hf.ViTImageProcessor(size=16).save_pretrained(tmp_path / "base")
    assert cli("train", photos, "--model", tmp_path / "base", "--output", tmp_path / "m")["accuracy"] == 1
    assert cli("explain", tmp_path / "m", photos / "red/0.png", "--output", tmp_path / "heat.png")["label"] == "red"
    export = "export", tmp_path / "m", "--output", tmp_path / "out", "--format"
    if name != "siglip":
        assert "use --format onnx" in cli(*export, "transformers", fails=True)
    assert cli(*export, "onnx")["max_logit_difference"] < 1e-2


def test_siglip_answers_in_transformers_pipeline_as_it_does_here(cli, photos, tmp_path):
    base, model, stock = save_towers(tmp_path / "base", "siglip"), tmp_path / "m", tmp_path / "stock"
    cli("train", photos, "--model", base, "--method", "full", "--epochs", 1, "--image-size", 24, "--output", model)
    cli("export", model, "--format", "transformers", "--output", stock)
    assert "pip install timm" in cli.err and "pip install timm" in (stock / "README.md").read_text()
    picture((120, 90, 60), 0, (33, 50)).save(photo := tmp_path / "photo.png")
    pipeline = hf.pipeline("image-classification", str(stock), trust_remote_code=False)
    assert type(pipeline.model).__module__.startswith("transformers.")
    theirs, ours = (
        {each["label"]: each["score"] for each in answer}
        for answer in (pipeline(str(photo)), Classifier(model).predict(photo)[0])
    )
    assert theirs == pytest.approx(ours, abs=1e-4)


@pytest.mark.pretrained
@pytest.mark.parametrize("name", ["facebook/dinov2-with-registers-small", "google/siglip2-base-patch16-224"])
@torch.no_grad()
def test_real_weights(name):
    photo = picture((120, 90, 60), 0, (333, 500))
    x = hf.AutoImageProcessor.from_pretrained(name, backend="pil")(photo, return_tensors="pt").pixel_values
    ours = VitkitImageProcessor.from_pretrained(name)(photo, return_tensors="pt").pixel_values
    torch.testing.assert_close(ours, x, atol=1e-4, rtol=0)
    assert_same_outputs(ViTModel.from_pretrained(name), hf.AutoModel.from_pretrained(name), x, tolerance=1e-3)
