"""Other libraries' checkpoints, in and out, with those libraries as the reference."""

import json
import shutil

import numpy as np
import pytest
import timm
import torch
import transformers as hf
from helpers import SHAPE, TINY, perturb, picture, tiny_model, weights
from safetensors.torch import save_file
from timm.models._hub import save_for_hf

from vitkit import ViTConfig, ViTForImageClassification, VitkitImageProcessor, ViTModel
from vitkit.formats import importing, transformers_format
from vitkit.formats.runtime import import_onnxruntime

X = torch.randn(2, 3, 16, 16)
SIGLIP = {"pooling": "attention", "use_cls_token": False, "hidden_act": "gelu_pytorch_tanh"}
PHOTO = picture((120, 90, 60), 0, (333, 500))


def close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("original_names", [True, False])
@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("ViTForImageClassification", {"qkv_bias": False, "hidden_act": "relu"}),
        ("DeiTForImageClassification", {}),
        ("DeiTForImageClassificationWithTeacher", {}),
        ("Dinov2ForImageClassification", {}),
        ("ViTModel", {}),
        ("DeiTModel", {}),
        ("Dinov2Model", {}),
    ],
)
def test_transformers_in(tmp_path, kind, changes, original_names):
    cls = getattr(hf, kind)
    theirs = perturb(cls(cls.config_class(**SHAPE if "Dino" in kind else TINY, **changes, id2label={0: "a", 1: "b"})))
    theirs.save_pretrained(tmp_path, save_original_format=original_names)
    ours = (ViTModel if kind.endswith("Model") else ViTForImageClassification).from_pretrained(tmp_path)
    resize = {} if "Dino" in kind else {"interpolate_pos_encoding": True}
    for x in X, torch.randn(1, 3, 24, 32):
        close(ours(x)[0], theirs(x, **resize)[0])
    assert ours.config.labels == ["a", "b"]


def test_transformers_checkpoint_with_a_tensor_too_few_or_too_many(tmp_path):
    hf.ViTModel(hf.ViTConfig(**TINY)).save_pretrained(tmp_path)
    state = {key: value.clone() for key, value in weights(tmp_path).items()}
    fewer = {key: value for key, value in state.items() if "1.attention.attention.key.bias" not in key}
    for changed, says in (fewer, "missing"), (state | {"adapter.weight": torch.ones(1)}, "unexpected .*adapter"):
        save_file(changed, tmp_path / "model.safetensors")
        with pytest.raises(ValueError, match=says):
            ViTModel.from_pretrained(tmp_path)


def save_timm(folder, name, **changes):
    args = {"img_size": 16, "patch_size": 4, "embed_dim": 32, "depth": 2, "num_heads": 2, "num_classes": 3} | changes
    model = perturb(timm.create_model(name, **args))
    save_for_hf(model, folder, {"label_names": ["x", "y", "z"]}, args, safe_serialization=True)
    return model


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("vit_tiny_patch16_224", {}),
        ("vit_tiny_patch16_224", {"global_pool": "avg", "act_layer": "gelu_tanh"}),
        ("vit_medium_patch16_gap_256", {}),
        ("vit_small_patch14_dinov2", {}),
        ("deit_tiny_distilled_patch16_224", {}),
        ("deit3_small_patch16_224", {}),
    ],
)
def test_timm_in(tmp_path, name, changes):
    theirs = save_timm(tmp_path, name, **changes)
    ours = ViTForImageClassification.from_pretrained(tmp_path)
    close(ours(X).logits, theirs(X))
    assert ours.config.labels == ["x", "y", "z"]
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(theirs) | {"input_size": (3, 16, 16)})
    close(ours.image_processor(PHOTO, return_tensors="pt").pixel_values[0], transform(PHOTO))
    if "distilled" not in name:
        theirs.set_input_size((12, 12))
        close(ours(X[..., :12, :12]).logits, theirs(X[..., :12, :12]))


def test_every_timm_name_is_read_rightly_or_refused():
    accepted = 0
    for name in timm.list_models(["vit_*", "deit*"]):
        stated = {"architecture": name, "num_classes": 5, "pretrained_cfg": timm.get_pretrained_cfg(name).to_dict()}
        try:
            config = ViTConfig.from_dict(importing.convert_config(stated, name))
        except ValueError:
            continue
        with torch.device("meta"):
            theirs, ours = timm.create_model(name, num_classes=5), ViTForImageClassification(config)
        converted = importing.convert_weights(theirs.state_dict(), stated, name)
        expected = {key.removeprefix("vit."): value.shape for key, value in ours.state_dict().items()}
        assert {key: value.shape for key, value in converted.items()} == expected, name
        assert config.num_attention_heads == theirs.blocks[0].attn.num_heads, name
        accepted += 1
    assert accepted > 45


def test_what_cannot_be_represented_is_named(tmp_path):
    save_timm(tmp_path / "qk_norm", "vit_tiny_patch16_224", qk_norm=True)
    save_timm(tmp_path / "register", "vit_small_patch14_reg4_dinov2")
    hf.Dinov2Config(use_swiglu_ffn=True).save_pretrained(tmp_path / "SwiGLU")
    hf.ResNetConfig().save_pretrained(tmp_path / "resnet")
    for folder in tmp_path.iterdir():
        with pytest.raises(ValueError, match=f"uses .*{folder.name}"):
            ViTModel.from_pretrained(folder)


@pytest.mark.pretrained
@pytest.mark.parametrize(
    "name", ["google/vit-base-patch16-224", "google/vit-base-patch16-224-in21k", "facebook/dinov2-small"]
)
@torch.no_grad()
def test_real_weights(name):
    x = hf.AutoImageProcessor.from_pretrained(name, backend="pil")(PHOTO, return_tensors="pt").pixel_values
    close(VitkitImageProcessor.from_pretrained(name)(PHOTO, return_tensors="pt").pixel_values, x)
    close(ViTModel.from_pretrained(name)(x).last_hidden_state, hf.AutoModel.from_pretrained(name)(x).last_hidden_state)
    if name.endswith("224"):
        ours, theirs = (
            ViTForImageClassification.from_pretrained(name),
            hf.ViTForImageClassification.from_pretrained(name),
        )
        close(ours(x).logits, theirs(x).logits)
        assert ours.config.id2label == theirs.config.id2label


@pytest.mark.parametrize(
    ("target", "changes"),
    [
        ("transformers", {"qkv_bias": False, "image_size": [16, 24]}),
        ("transformers", {"layerscale_value": 0.3, "use_distillation_token": True}),
        ("transformers", {"pooling": "cls_mean"}),
        ("transformers", SIGLIP),
        ("transformers", SIGLIP | {"pooling": "mean"}),
        ("transformers", SIGLIP | {"image_size": [16, 32], "layer_norm_eps": 1e-2}),
        ("timm", SIGLIP | {"image_size": [32, 16], "intermediate_size": 50}),
        ("timm", {"layer_norm_eps": 1e-2, "intermediate_size": 50}),
        ("timm", {"layerscale_value": 0.3, "use_distillation_token": True}),
        ("timm", {"pooling": "mean", "norm_after_pooling": True, "use_cls_token": False}),
    ],
)
def test_out_and_back(tmp_path, cli, target, changes):
    model = tiny_model(id2label={0: "a", 1: "b"}, **changes)
    model.image_processor = VitkitImageProcessor(20, 16, image_mean=[0.3] * 3).fitted(model.config.image_size)
    assert_goes_out_and_back(model, target, tmp_path, cli)


@pytest.mark.parametrize(("target", "changes"), [("transformers", {}), ("transformers", SIGLIP), ("timm", SIGLIP)])
def test_padding_goes_out_and_back(tmp_path, cli, target, changes):
    model = tiny_model(id2label={0: "a", 1: "b"}, image_size=[16, 32], **changes)
    model.image_processor = VitkitImageProcessor((16, 32), image_mean=[0.3, 0.4, 0.6]).whole(pads=True)
    assert_goes_out_and_back(model, target, tmp_path, cli)


def assert_goes_out_and_back(model, target, tmp_path, cli):
    out = tmp_path / "out"
    model.save_pretrained(tmp_path / "ours")
    cli("export", tmp_path / "ours", "--format", target, "--output", out)
    x = model.image_processor(PHOTO, return_tensors="pt").pixel_values
    if target == "timm":
        theirs = timm.create_model(f"local-dir:{out}", pretrained=True).eval()
        logits = theirs(timm.data.create_transform(**timm.data.resolve_model_data_config(theirs))(PHOTO)[None])
    else:
        theirs = hf.AutoModelForImageClassification.from_pretrained(out, trust_remote_code=False)
        assert type(theirs).__module__.startswith("transformers.") and not list(out.glob("*.py"))
        logits = theirs(**hf.AutoImageProcessor.from_pretrained(out, backend="pil")(PHOTO, return_tensors="pt")).logits
    close(logits, model(x).logits)
    back = ViTForImageClassification.from_pretrained(out)
    close(back(**back.image_processor(PHOTO, return_tensors="pt")).logits, logits)
    assert back.config.labels == ["a", "b"]
    assert "--overwrite" in cli("export", tmp_path / "ours", "--format", target, "--output", out, fails=True)


@pytest.mark.parametrize(
    ("target", "changes"),
    [
        ("transformers", {"token_merging": 2}),
        ("transformers", {"head_hidden_size": 4}),
        ("timm", {"head_hidden_size": 4}),
        ("timm", {"pooling": "cls_mean"}),
    ],
)
def test_what_the_target_cannot_express_is_refused(tmp_path, cli, target, changes):
    tiny_model(**changes).save_pretrained(tmp_path)
    assert next(iter(changes)) in cli("export", tmp_path, "--format", target, "--output", tmp_path / "out", fails=True)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("target", ["transformers", "timm"])
def test_a_bit_depth_is_refused_where_it_would_be_lost(tmp_path, cli, target):
    model = tiny_model()
    model.image_processor = model.image_processor.changed(bit_depth=12)
    model.save_pretrained(tmp_path)
    assert "12-bit" in cli("export", tmp_path, "--format", target, "--output", tmp_path / "out", fails=True)


def test_an_export_with_other_logits_is_not_kept(tmp_path, cli, base, monkeypatch):
    write = transformers_format.write
    monkeypatch.setattr(transformers_format, "write", lambda *args: perturb(write(*args), 0.01))
    assert "logits differ" in cli("export", base, "--format", "transformers", "--output", tmp_path / "out", fails=True)
    assert not (tmp_path / "out").exists()


def test_an_output_that_holds_the_model_is_refused(tmp_path, cli, base):
    model = shutil.copytree(base, tmp_path / "out/checkpoint-1")
    (tmp_path / "link").symlink_to(model.parent)
    for target in "timm", "standalone", "web":
        refusal = cli("export", model, "--format", target, "--output", tmp_path / "link", "--overwrite", fails=True)
        assert f"holds {model}" in refusal


def test_onnx_takes_any_batch(tmp_path, cli):
    (model := tiny_model(token_merging=3, use_distillation_token=True)).save_pretrained(tmp_path)
    cli("export", tmp_path, "--format", "onnx", "--output", tmp_path / "m.onnx")
    session = import_onnxruntime().InferenceSession(tmp_path / "m.onnx")
    for x in torch.randn(1, 3, 16, 16), torch.randn(7, 3, 16, 16):
        np.testing.assert_allclose(
            session.run(["logits"], {"pixel_values": x.numpy()})[0], model(x).logits.detach(), atol=1e-4
        )
    assert json.loads(session.get_modelmeta().custom_metadata_map["labels"]) == model.config.labels
    assert b"modeling.py" not in (tmp_path / "m.onnx").read_bytes()


def test_timms_imagenet_classes_have_the_names_of_their_synsets():
    synsets = timm.data.ImageNetInfo("imagenet-1k")
    stated = {"architecture": "vit_tiny_patch16_224", "num_classes": 1000}
    names = importing.convert_config(stated, "timm")["id2label"]
    assert names == {index: synsets.index_to_description(index) for index in range(1000)}
    assert names[0] == "tench, Tinca tinca"
