"""One set of rules for every model that a command opens, by the fast start or not."""

import json

import peft
import pytest
import torch
from helpers import TINY, python, tiny_model

from vitkit import ViTConfig, ViTForImageClassification, VitkitImageProcessor
from vitkit.formats.opening import open_model
from vitkit.network import Network

X = torch.randn(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("options", [{"use_distillation_token": True}, {"summary_head": True}, {"hidden_act": "silu"}])
def test_both_ways_give_one_model(tmp_path, options):
    saved = tiny_model(**options).bfloat16()
    saved.image_processor = VitkitImageProcessor(24)
    saved.save_pretrained(tmp_path)
    fast, whole = open_model(tmp_path), open_model(tmp_path, as_transformers=True)
    assert type(fast) is Network and type(whole) is ViTForImageClassification
    x = torch.randn(2, 3, 24, 24)
    for model in fast, whole:
        assert model.config.image_size == 24 and not model.training
        assert {(p.dtype, p.requires_grad) for p in model.parameters()} == {(torch.float32, False)}
        torch.testing.assert_close(model.outputs(x).logits, saved.float()(x).logits)


def test_a_size_that_is_asked_for_wins_even_if_it_is_the_configs(tmp_path):
    saved = tiny_model(image_size=32)
    saved.image_processor = VitkitImageProcessor(16)
    saved.save_pretrained(tmp_path)
    model = open_model(tmp_path, as_transformers=True, image_size=32)
    assert model.config.image_size == 32 and model.image_processor.output_size == (32, 32)


def test_a_missing_head(tmp_path):
    (saved := tiny_model().vit).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="no classification head"):
        open_model(tmp_path)
    assert open_model(tmp_path, head="optional").was_given_new_head
    torch.testing.assert_close(open_model(tmp_path, head="unused").outputs(X).pooled, saved(X).pooler_output)


def test_an_adapters_head_need_not_fit_where_it_is_unused(tmp_path):
    tiny_model().save_pretrained(tmp_path / "base")
    base = ViTForImageClassification.from_pretrained(tmp_path / "base", num_labels=5)
    lora = peft.LoraConfig(target_modules=["qkv"], modules_to_save=["classifier"], init_lora_weights=False)
    adapted = peft.get_peft_model(base, lora).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    pooled = open_model(tmp_path / "adapter", head="unused").outputs(X).pooled
    torch.testing.assert_close(pooled, adapted.vit(X).pooler_output)


def test_classifier_starts_without_transformers(tmp_path, photos):
    (model := tiny_model()).save_pretrained(tmp_path)
    code = "import json, sys; from vitkit import Classifier\n"
    code += "print(json.dumps(Classifier(sys.argv[1]).predict(sys.argv[2]))); assert 'transformers' not in sys.modules"
    ((best, *_),) = json.loads(python("-c", code, tmp_path, photos / "red/0.png").stdout)
    expected = model(**model.image_processor(photos / "red/0.png", return_tensors="pt")).logits.softmax(1).max()
    assert best["score"] == pytest.approx(expected.item(), abs=1e-5)


def test_a_new_network_has_starting_weights_and_the_keys_of_transformers_class():
    config = ViTConfig(**TINY, pooling="attention", layerscale_value=0.5, summary_head=True)
    network = Network(config)
    assert network.state_dict().keys() == ViTForImageClassification(config).state_dict().keys()
    assert network.vit.encoder.blocks[0].add1.scale.eq(0.5).all() and network(X).logits.isfinite().all()


def test_named_outputs():
    model = tiny_model(use_distillation_token=True, summary_head=True)
    outputs, tokens = model.outputs(X), model.vit(X).last_hidden_state
    torch.testing.assert_close(outputs.pooled, tokens[:, :2].flatten(1))
    whole = torch.cat([outputs.pooled, outputs.summaries.flatten(1)], dim=1)
    torch.testing.assert_close(outputs.logits, model.classifier(whole))


@pytest.mark.parametrize("start", [0, 1])
def test_the_encoder_starts_from_a_block(start):
    encoder = tiny_model(rotary_base=100.0, norm_before_blocks=True).vit.encoder
    whole = encoder(X, with_states=True)
    tokens = whole.hidden_states[1] if start else encoder.first_norm(whole.hidden_states[0])
    torch.testing.assert_close(encoder(tokens, start=start).tokens, whole.tokens)
