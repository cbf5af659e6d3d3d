import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same_weights, tiny_model, weights
from safetensors.torch import load_file, save_file

from vitkit import Classifier, ViTConfig, ViTForImageClassification, VitkitImageProcessor, ViTModel
from vitkit.formats.opening import open_model

load = ViTForImageClassification.from_pretrained
X = torch.randn(2, 3, 16, 16)


@pytest.fixture
def saved(tmp_path):
    tiny_model(id2label={0: "cat", 1: "dog", 2: "fox"}).save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize("shard_size", ["1GB", "20KB"])
def test_keys_on_disk_are_the_keys_in_memory(tmp_path, shard_size):
    model = tiny_model(use_distillation_token=True, layerscale_value=0.1, head_hidden_size=5)
    model.save_pretrained(tmp_path, max_shard_size=shard_size)
    on_disk = {key: value for file in tmp_path.glob("*.safetensors") for key, value in load_file(file).items()}
    assert_same_weights(on_disk, model.state_dict())
    assert_same_weights(load(tmp_path).state_dict(), model.state_dict())
    assert_same_weights(ViTModel.from_pretrained(tmp_path).state_dict(), model.vit.state_dict())


@pytest.mark.parametrize("lost", ["vit.encoder.blocks.1.fc1.bias", "vit.encoder.embeddings.positions", "classifier"])
def test_missing_tensor_is_an_error(saved, lost):
    save_file({k: v.clone() for k, v in weights(saved).items() if not k.startswith(lost)}, saved / "model.safetensors")
    with pytest.raises(ValueError, match=f"missing .*{lost}"):
        load(saved)


def test_tensors_that_do_not_fit_are_errors(saved):
    with pytest.raises(ValueError, match=r"unexpected .*blocks\.1"):
        load(saved, num_hidden_layers=1)
    with pytest.raises(ValueError, match=r"wrongly shaped .*fc1"):
        load(saved, intermediate_size=48, ignore_mismatched_sizes=True)


def test_other_labels_replace_the_head_and_known_ones_keep_their_rows(saved):
    old = load(saved)
    new, info = load(saved, id2label={0: "a", 1: "b", 2: "c"}, output_loading_info=True)
    assert info["missing_keys"] == {"classifier.weight", "classifier.bias"}
    assert new.config.label2id == {"a": 0, "b": 1, "c": 2} and not new.classifier.bias.any()
    assert 0.01 < new.classifier.weight.std() < 0.03
    assert_same_weights(new.vit.state_dict(), old.vit.state_dict())
    assert load(saved, num_labels=7)(X).logits.shape == (2, 7)
    torch.testing.assert_close(load(saved, id2label={0: "fox", 1: "cat"})(X).logits, old(X).logits[:, [2, 0]])


def test_new_size_interpolates_positions_and_preprocessing(saved):
    old, new = load(saved), load(saved, image_size=[24, 32])
    grid = old.vit.encoder.embeddings.positions[:, 1:].transpose(1, 2).reshape(1, 32, 4, 4)
    expected = F.interpolate(grid, (6, 8), mode="bicubic").flatten(2).transpose(1, 2)
    torch.testing.assert_close(new.vit.encoder.embeddings.positions[:, 1:], expected)
    x = torch.randn(1, 3, 24, 32)
    torch.testing.assert_close(new(x).logits, old(x).logits)
    assert new.image_processor.output_size == (24, 32)


@pytest.mark.parametrize("channels", [1, 2, 4, 6])
def test_new_channel_count_keeps_the_answer_on_grey(saved, channels):
    grey, model = X[:, :1], load(saved, num_channels=channels)
    torch.testing.assert_close(
        model(grey.repeat(1, channels, 1, 1)).logits, load(saved)(grey.repeat(1, 3, 1, 1)).logits
    )
    assert model.image_processor.num_channels == channels


def test_distillation_token_starts_as_the_class_token(saved):
    output = load(saved, use_distillation_token=True)(X)
    torch.testing.assert_close(output.cls_logits, output.distillation_logits)


def test_damaged_folders_get_clear_errors(saved):
    config, file = json.loads((saved / "config.json").read_text()), saved / "model.safetensors"
    file.write_bytes(file.read_bytes()[:5000])
    with pytest.raises(OSError, match=r"model\.safetensors is truncated"):
        load(saved)
    for text, says in [
        (json.dumps(config | {"format_version": 99, "pooling": "future"}), "format version 99.*upgrade"),
        (json.dumps(config | {"num_attention_heads": 5}), "num_attention_heads"),
        ("{", "config.json is not valid JSON"),
    ]:
        (saved / "config.json").write_text(text)
        with pytest.raises(ValueError, match=says):
            load(saved)


def test_nothing_is_unpickled_or_run_without_consent(saved, cli, photos):
    for file in saved.glob("*.py"):
        file.write_text("raise SystemExit('the code of the repository ran')")
    assert cli("predict", saved, photos / "red/0.png")[0]["predictions"]
    state = {key: value.clone() for key, value in weights(saved).items()}
    torch.save(state, saved / "pytorch_model.bin")
    (saved / "model.safetensors").unlink()
    with pytest.raises(ValueError, match="pickled"):
        load(saved)
    assert_same_weights(load(saved, use_safetensors=False).state_dict(), state)


def test_a_processor_saved_on_purpose_is_kept_and_a_stale_one_is_not(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    tiny_model(image_size=24).save_pretrained(tmp_path)
    assert VitkitImageProcessor.from_pretrained(tmp_path).output_size == (24, 24)
    VitkitImageProcessor(24, image_mean=[0.1] * 3).save_pretrained(tmp_path)
    tiny_model(image_size=24).save_pretrained(tmp_path)
    assert VitkitImageProcessor.from_pretrained(tmp_path).image_mean == [0.1] * 3


def test_missing_preprocessing_is_never_guessed(saved, cli, photos, tmp_path_factory):
    other = tmp_path_factory.mktemp("other")
    tiny_model().save_pretrained(other)
    (saved / "preprocessor_config.json").unlink()
    for command in ("predict", saved, photos), ("train", photos, "--model", saved, "--output", other / "out"):
        assert "has no preprocessor_config.json" in cli(*command, fails=True)
    model = load(saved)
    model.save_pretrained(other)
    assert not (other / "preprocessor_config.json").exists()
    model.image_processor = VitkitImageProcessor(16, image_mean=[0.1] * 3)
    model.save_pretrained(other)
    assert load(other).image_processor.image_mean == [0.1] * 3


def test_a_path_may_start_with_a_tilde(tmp_path, monkeypatch, photos):
    for name in "HOME", "USERPROFILE":
        monkeypatch.setenv(name, str(tmp_path))
    (model := tiny_model()).save_pretrained("~/model")
    assert_same_weights(weights(tmp_path / "model"), model.state_dict())
    for opened in load("~/model"), open_model(Path("~/model")):
        assert_same_weights(opened.state_dict(), model.state_dict())
    assert ViTConfig.from_pretrained("~/model").hidden_size == 32
    assert VitkitImageProcessor.from_pretrained("~/model").output_size == (16, 16)
    assert Classifier("~/model").predict(photos / "red/0.png") == Classifier(tmp_path / "model").predict(
        photos / "red/0.png"
    )


def test_a_folder_in_format_1_still_gives_its_logits(tmp_path):
    folder = shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "model")
    model, image = load(folder), torch.arange(8 * 12 * 3, dtype=torch.int32).view(8, 12, 3) % 256
    logits = model(**model.image_processor(image, return_tensors="pt")).logits
    torch.testing.assert_close(logits, torch.tensor(json.loads((folder / "logits.json").read_text())))
