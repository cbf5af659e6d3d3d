"""Where users' code relies on how transformers' own ViT behaves."""

import copy
import sys

import numpy as np
import peft
import pytest
import torch
import transformers as hf
from datasets import load_dataset
from helpers import SHAPE, TINY, assert_same_weights, perturb, picture, tiny_model
from safetensors.torch import load_file, save_file
from torchvision import transforms
from transformers.image_utils import ChannelDimension

from vitkit import Classifier, ViTBackbone, ViTConfig, ViTForImageClassification, VitkitImageProcessor, ViTModel

X = torch.randn(3, 3, 16, 16, generator=torch.Generator().manual_seed(0))
PHOTO = picture((200, 90, 30), 0, (30, 40))
CLASSES = ViTModel, ViTForImageClassification, ViTBackbone


def first_tensor(output):
    return output[0][0] if isinstance(output[0], tuple) else output[0]


@pytest.mark.parametrize(
    ("changes", "processor"),
    [
        ({"patch_size": 14, "image_size": 224}, VitkitImageProcessor({"shortest_edge": 256}, 224)),
        ({"num_channels": 1}, VitkitImageProcessor(16, image_mean=[0.5], image_std=[0.5])),
    ],
    ids=["cropping", "grey"],
)
def test_the_steps_of_transformers_example_script(tmp_path, photos, changes, processor):
    """examples/pytorch/image-classification/run_image_classification.py"""
    saved = tiny_model(0, **changes)
    saved.image_processor = processor
    saved.save_pretrained(source := tmp_path / "source")
    data = load_dataset("imagefolder", data_files={"train": f"{photos}/**"}, split="train", cache_dir=tmp_path)
    names = data.features["label"].names
    maps = {"id2label": {str(i): n for i, n in enumerate(names)}, "label2id": {n: str(i) for i, n in enumerate(names)}}
    where = {"cache_dir": None, "revision": "main", "token": None, "trust_remote_code": True}
    config = hf.AutoConfig.from_pretrained(
        source, num_labels=3, finetuning_task="image-classification", **maps, **where
    )
    model = hf.AutoModelForImageClassification.from_pretrained(
        source, from_tf=False, config=config, ignore_mismatched_sizes=False, **where
    )
    loaded = hf.AutoImageProcessor.from_pretrained(source, **where)
    size = loaded.size.get("shortest_edge") or (loaded.size["height"], loaded.size["width"])
    normalize = transforms.Normalize(loaded.image_mean, loaded.image_std)
    steps = transforms.Compose([transforms.RandomResizedCrop(size), transforms.ToTensor(), normalize])
    data.set_transform(lambda rows: rows | {"pixel_values": [steps(each.convert("RGB")) for each in rows["image"]]})

    def collate(rows):
        labels = torch.tensor([row["label"] for row in rows])
        return {"pixel_values": torch.stack([row["pixel_values"] for row in rows]), "labels": labels}

    args = hf.TrainingArguments(tmp_path / "out", num_train_epochs=8, learning_rate=3e-3, remove_unused_columns=False)
    trainer = hf.Trainer(model, args, collate, data, data, processing_class=loaded)
    trainer.train()
    trainer.save_model()
    assert Classifier(tmp_path / "out").predict(photos / "green/0.png")[0][0]["label"] == "green"


def test_a_strip_that_no_patch_covers_is_left_out_only_when_meant(tmp_path):
    theirs = perturb(hf.Dinov2Model(hf.Dinov2Config(**SHAPE)))
    theirs.save_pretrained(tmp_path)
    ours, x = ViTModel.from_pretrained(tmp_path), torch.randn(1, 3, 22, 19)
    torch.testing.assert_close(ours(x, interpolate_pos_encoding=True)[0], theirs(x)[0], atol=1e-4, rtol=0)
    with pytest.raises(ValueError, match="multiple of the patch"):
        ours(x)


def test_a_grey_model_reads_rgb_as_its_processor_would():
    model = tiny_model(num_channels=1)
    rgb, grey = (each(PHOTO, return_tensors="pt") for each in (VitkitImageProcessor(16), model.image_processor))
    torch.testing.assert_close(model(**rgb).logits, model(**grey).logits, atol=5e-3, rtol=0)


@pytest.mark.parametrize("how", ["load", "call", "attribute", "saved"])
@pytest.mark.parametrize(
    "switches",
    [
        {"do_resize": False},
        {"do_rescale": False},
        {"do_normalize": False},
        {"do_center_crop": False},
        {"rescale_factor": 1 / 100},
        dict.fromkeys(("do_resize", "do_rescale", "do_normalize", "do_center_crop"), False),
    ],
    ids=" ".join,
)
def test_processor_switches(tmp_path, switches, how):
    settings = {"size": {"shortest_edge": 18}, "crop_size": {"height": 16, "width": 16}, "resample": 3}
    settings |= {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4]}
    expected = hf.BitImageProcessorPil(**settings, **switches)(PHOTO, return_tensors="pt").pixel_values
    VitkitImageProcessor(**settings, **switches if how == "saved" else {}).save_pretrained(tmp_path)
    ours = hf.AutoImageProcessor.from_pretrained(tmp_path, **switches if how == "load" else {})
    for name, value in switches.items() if how == "attribute" else ():
        setattr(ours, name, value)
    values = ours(PHOTO, return_tensors="pt", **switches if how == "call" else {}).pixel_values
    torch.testing.assert_close(values, expected.float(), atol=1e-3, rtol=1e-5)


@pytest.mark.parametrize("how", ["call", "load"])
def test_how_the_pixels_are_handed_over(tmp_path, how):
    def pixels(**options):
        processor = hf.AutoImageProcessor.from_pretrained(tmp_path, **options if how == "load" else {})
        return processor(PHOTO, return_tensors="pt", **options if how == "call" else {}).pixel_values

    VitkitImageProcessor(16).save_pretrained(tmp_path)
    for converts in True, False:
        assert torch.equal(pixels(do_convert_rgb=converts, data_format=ChannelDimension.FIRST, device="cpu"), pixels())
    assert torch.equal(pixels(data_format="channels_last"), pixels().permute(0, 2, 3, 1))
    assert pixels(device="meta").is_meta
    with pytest.raises(ValueError, match="data_format='nhwc' is unknown"):
        pixels(data_format="nhwc")


def test_floats_that_are_not_rescaled_keep_their_scale():
    processor, unit = VitkitImageProcessor(16), np.asarray(PHOTO) / 255
    torch.testing.assert_close(
        processor(unit, "pt", do_rescale=False).pixel_values, processor(PHOTO, "pt").pixel_values, atol=1e-5, rtol=0
    )
    untouched = processor(X, "pt", do_resize=False, do_rescale=False, do_normalize=False).pixel_values
    torch.testing.assert_close(untouched, X)


def test_predict_follows_saved_switches_or_names_the_one_that_it_cannot(tmp_path):
    model = tiny_model()
    model.image_processor = VitkitImageProcessor(16, do_normalize=False)
    model.save_pretrained(tmp_path)
    expected = model(**model.image_processor(PHOTO, return_tensors="pt")).logits.softmax(1).max().item()
    assert Classifier(tmp_path).predict(PHOTO)[0][0]["score"] == pytest.approx(expected, abs=1e-5)
    VitkitImageProcessor(16, do_resize=False).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="do_resize"):
        Classifier(tmp_path).predict(PHOTO)


@pytest.mark.parametrize("name", ["vit", "vit.encoder.blocks.0", "vit.encoder.blocks.1", "vit.encoder.blocks.1.norm2"])
def test_a_hook_sees_every_token_and_its_gradient(name):
    model, seen = tiny_model(), []
    expected = model(X).logits
    model.get_submodule(name).register_forward_hook(lambda _, args, output: seen.append(output))
    logits = model(X).logits
    tokens = seen[0].last_hidden_state if name == "vit" else seen[0]
    assert tokens.shape == (3, 17, 32) and torch.autograd.grad(logits.sum(), tokens)[0].abs().sum() > 0
    torch.testing.assert_close(logits, expected)


def test_other_models_inputs_may_be_none():
    model = tiny_model()
    wrapped = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(task_type="SEQ_CLS", target_modules=["qkv"]))
    torch.testing.assert_close(wrapped(pixel_values=X).logits, model(X).logits)
    torch.testing.assert_close(model.vit(X, bool_masked_pos=None)[0], model.vit(X)[0])
    with pytest.raises(TypeError, match="bool_masked_pos"):
        model.vit(X, bool_masked_pos=torch.ones(3, 16, dtype=torch.bool))


@pytest.fixture
def adapted(tmp_path):
    """An adapter with a head for five labels, on a base model that has three."""
    tiny_model().save_pretrained(tmp_path / "base")
    base = ViTForImageClassification.from_pretrained(tmp_path / "base", num_labels=5)
    lora = peft.LoraConfig(target_modules=["qkv"], modules_to_save=["classifier"], init_lora_weights=False)
    model = peft.get_peft_model(base, lora).eval()
    model.save_pretrained(tmp_path / "adapter")
    return model, tmp_path / "adapter"


def test_an_adapter_with_its_own_labels(adapted):
    model, folder = adapted
    with pytest.raises(ValueError, match=r"wrongly shaped .* pass the id2label"):
        ViTForImageClassification.from_pretrained(folder)
    loaded, info = ViTForImageClassification.from_pretrained(folder, num_labels=5, output_loading_info=True)
    torch.testing.assert_close(loaded(X).logits, model(X).logits)
    assert not info["missing_keys"] and loaded.active_adapters() == ["default"]
    model.config.save_pretrained(folder)
    torch.testing.assert_close(hf.AutoModelForImageClassification.from_pretrained(folder)(X).logits, model(X).logits)
    torch.testing.assert_close(ViTModel.from_pretrained(folder)(X)[0], model.vit(X)[0])


def test_commands_take_an_adapter(adapted, cli, photos, tmp_path):
    model, folder = adapted
    model.config.save_pretrained(folder)
    cli("export", folder, "--format", "transformers", "--output", tmp_path / "stock")
    exported = hf.AutoModelForImageClassification.from_pretrained(tmp_path / "stock")
    torch.testing.assert_close(exported(X).logits, model(X).logits, atol=1e-4, rtol=0)
    cli("train", photos, "--model", folder, "--output", tmp_path / "trained")
    trained = ViTModel.from_pretrained(tmp_path / "trained")
    torch.testing.assert_close(trained(X)[0], model.vit(X)[0], atol=1e-4, rtol=0)


def test_a_merged_adapter_is_not_applied_twice(adapted):
    model, folder = adapted
    with pytest.raises(FileExistsError, match=r"adapter_config\.json"):
        model.merge_and_unload().save_pretrained(folder)
    assert not (folder / "model.safetensors").exists()


def test_an_adapter_is_never_passed_over(adapted, monkeypatch):
    _, folder = adapted
    state = load_file(folder / "adapter_model.safetensors")
    save_file({k: v.clone() for k, v in state.items() if "1.attention" not in k}, folder / "adapter_model.safetensors")
    with pytest.raises(ValueError, match="2 missing"):
        ViTModel.from_pretrained(folder)
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(ImportError, match="pip install peft"):
        ViTModel.from_pretrained(folder)


@pytest.mark.parametrize("kind", CLASSES)
def test_built_on_the_meta_device_and_then_initialised(kind):
    with torch.device("meta"):
        model = kind(ViTConfig(**TINY, layerscale_value=0.5, use_distillation_token=True))
    assert all(tensor.is_meta for tensor in model.state_dict().values())
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.data.fill_(torch.nan)
    model.apply(model._init_weights)
    assert first_tensor(model(X)).isfinite().all()


@pytest.mark.parametrize("place", ["cpu", "disk"])
def test_offloading(tmp_path, place):
    (model := tiny_model(layerscale_value=0.5)).save_pretrained(tmp_path)
    parts = "vit.encoder.dropout", "vit.encoder.blocks.0", "vit.norm", "classifier"
    device_map = dict.fromkeys(parts, "cpu") | dict.fromkeys(("vit.encoder.embeddings", "vit.encoder.blocks.1"), place)
    loaded = ViTForImageClassification.from_pretrained(tmp_path, device_map=device_map, offload_folder=tmp_path / "o")
    assert loaded.vit.encoder.blocks[1].fc1.weight.is_meta == (place == "disk")
    torch.testing.assert_close(loaded(X).logits, model(X).logits)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_dtypes_are_cast_saved_and_found_again(tmp_path, dtype):
    (model := tiny_model(token_merging=2, pooling="cls_mean")).save_pretrained(tmp_path)
    cast = ViTForImageClassification.from_pretrained(tmp_path, dtype=dtype)
    assert_same_weights(cast.state_dict(), model.to(dtype).state_dict())
    cast.save_pretrained(tmp_path)
    again = ViTForImageClassification.from_pretrained(tmp_path, dtype="auto")
    assert again(X).logits.dtype == dtype and torch.equal(again(X).logits, model(X).logits)


@pytest.mark.parametrize("kind", CLASSES)
def test_batches_tuples_copies_and_round_trips_agree(tmp_path, kind):
    model = perturb(kind(ViTConfig(**TINY, use_distillation_token=True, token_merging=2)))
    expected = first_tensor(model(X))
    torch.testing.assert_close(torch.cat([first_tensor(model(x[None])) for x in X]), expected, atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(first_tensor(model(X, return_dict=False)), expected)
    torch.testing.assert_close(first_tensor(copy.deepcopy(model)(X)), expected)
    model.save_pretrained(tmp_path, variant="v2")
    again, info = kind.from_pretrained(tmp_path, variant="v2", output_loading_info=True)
    assert not any(info.values()) and torch.equal(first_tensor(again(X)), expected)
    assert ViTConfig.from_dict(model.config.to_dict()).to_diff_dict() == model.config.to_diff_dict()


@pytest.mark.parametrize("stages", [{"out_indices": [2, 1]}, {"out_indices": [3]}, {"out_features": ["stage9"]}])
def test_impossible_stages(stages):
    with pytest.raises(ValueError, match="out_features"):
        ViTConfig(**TINY, **stages)
