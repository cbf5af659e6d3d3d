import json

import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import TINY, tiny_model

from vitkit import ViTBackbone, ViTConfig, ViTForImageClassification, VitkitImageProcessor, ViTModel

X = torch.randn(4, 3, 16, 16, generator=torch.Generator().manual_seed(0))
IDS = torch.tensor([0, 2, 1, 2])
HOT = torch.tensor([[1, 1, 0], [0, 0, 0], [0, 1, 1], [1, 0, 0]])
VARIANTS = [
    {},
    {"use_distillation_token": True, "layerscale_value": 0.5, "head_hidden_size": 8},
    {"pooling": "cls_mean", "token_merging": 3, "drop_path_rate": 0.2},
]


def gradients(model, **options):
    torch.manual_seed(1)
    output = model(X, labels=IDS, **options)
    return output.logits, torch.autograd.grad(output.loss, list(model.parameters()))


@pytest.mark.parametrize("changes", VARIANTS)
def test_short_last_block_equals_the_full_pass(changes, monkeypatch):
    model, lengths = tiny_model(**changes), []
    last = model.vit.encoder.blocks[-1].activation  # Not through a hook, which would ask for every token.
    monkeypatch.setattr(last, "forward", lambda x: lengths.append(x.shape[1]) or F.gelu(x))
    torch.testing.assert_close(gradients(model), gradients(model, output_hidden_states=True))
    if "pooling" not in changes:
        assert lengths == [model.config.num_prefix_tokens, 16 + model.config.num_prefix_tokens]


@pytest.mark.parametrize("changes", VARIANTS)
def test_compiles_as_one_graph(changes):
    torch.compiler.reset()
    model = tiny_model(**changes).train()
    compiled, x = torch.compile(model, fullgraph=True, backend="aot_eager"), torch.randn(4, 3, 16, 24)
    noise = torch.rand(4, 2, 2)
    for labels in IDS, torch.rand(4, 3).softmax(1):
        torch.testing.assert_close(*(m(x, labels=labels, drop_path_noise=noise).loss for m in (compiled, model)))


def test_gradient_checkpointing_recomputes_the_same_gradients():
    model, calls = tiny_model(drop_path_rate=0.5, hidden_dropout_prob=0.1).train(), []
    model.vit.encoder.blocks[0].fc1.register_forward_hook(lambda *_: calls.append(1))
    plain = gradients(model)
    model.gradient_checkpointing_enable()
    torch.testing.assert_close(gradients(model), plain)
    assert len(calls) == 3


@pytest.mark.parametrize("backend", ["sdpa", "eager"])
def test_states_and_attentions_under_any_backend(tmp_path, backend):
    tiny_model().save_pretrained(tmp_path)
    model = ViTModel.from_pretrained(tmp_path, attn_implementation=backend, output_attentions=True)
    output = model(X, output_hidden_states=True)
    assert [a.shape for a in output.attentions] == [(4, 2, 17, 17)] * 2 and len(output.hidden_states) == 3
    assert torch.equal(output.pooler_output, output.last_hidden_state[:, 0])
    torch.testing.assert_close(model(X, output_attentions=False, return_dict=False)[0], output.last_hidden_state)
    model.save_pretrained(tmp_path / "again")
    assert ViTModel.from_pretrained(tmp_path / "again")(X).attentions


def test_drop_path_drops_whole_images_and_only_in_training():
    model, same = tiny_model(drop_path_rate=0.5), X[:1].expand(64, -1, -1, -1)
    assert len(model(same).logits.round(decimals=4).unique(dim=0)) == 1
    assert len(model.train()(same).logits.round(decimals=3).unique(dim=0)) == 4  # two branches, each on or off


def test_losses_follow_their_formulas():
    soft = torch.rand(4, 3).softmax(1)
    for labels, problem, formula, noted in [
        (IDS, None, lambda z: F.cross_entropy(z, IDS), None),
        (soft, None, lambda z: -(soft * z.log_softmax(1)).sum(1).mean(), None),
        (HOT, None, lambda z: F.binary_cross_entropy(z.sigmoid(), HOT.float()), "multi_label_classification"),
        (HOT.float(), None, lambda z: F.binary_cross_entropy(z.sigmoid(), HOT.float()), "multi_label_classification"),
        (soft, "regression", lambda z: (z - soft).square().mean(), "regression"),
    ]:
        model = tiny_model(problem_type=problem)
        output = model(X, labels=labels)
        torch.testing.assert_close(output.loss, formula(output.logits))
        assert model.config.problem_type == noted
    output = tiny_model(num_labels=1)(X, labels=IDS.float())
    torch.testing.assert_close(output.loss, (output.logits[:, 0] - IDS).square().mean())
    with pytest.raises(ValueError, match="integer class ids"):
        tiny_model()(X, labels=IDS.float())


def test_deit_predicts_the_mean_and_trains_both_heads():
    output = tiny_model(use_distillation_token=True)(X, labels=IDS)
    torch.testing.assert_close(output.logits, (output.cls_logits + output.distillation_logits) / 2)
    both = F.cross_entropy(output.cls_logits, IDS) + F.cross_entropy(output.distillation_logits, IDS)
    torch.testing.assert_close(output.loss, both / 2)


def test_stock_trainer_accumulates_like_a_larger_batch(tmp_path):
    rows, results = [{"pixel_values": x, "labels": y} for x, y in zip(X, IDS, strict=True)], []
    for size in 4, 1:
        model = tiny_model(use_distillation_token=True)
        options = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 4 // size, "max_steps": 1}
        args = transformers.TrainingArguments(tmp_path, optim="sgd", learning_rate=1, max_grad_norm=0, **options)
        (trainer := transformers.Trainer(model, args, train_dataset=rows)).train()
        results.append(model.state_dict())
    torch.testing.assert_close(*results)
    assert trainer.predict(rows).predictions.shape == (4, 3)


@pytest.mark.parametrize(
    "changes",
    [
        {"hidden_size": 33},
        {"image_size": 18},
        {"patch_size": 0},
        {"num_hidden_layers": "2"},
        {"drop_path_rate": 1.5},
        {"pooling": "max"},
        {"hidden_act": "nope"},
        {"token_merging": [1]},
        {"id2label": {0: "a", 2: "b"}},
        {"num_labels": 0},
    ],
)
def test_impossible_config_names_the_option(changes):
    with pytest.raises(ValueError, match=next(iter(changes))):
        ViTConfig(**TINY | changes)


def test_builtin_vit_and_ours_keep_apart(base, tmp_path):
    transformers.ViTImageProcessor().save_pretrained(tmp_path)
    for options in {}, {"trust_remote_code": True}, {"backend": "pil"}:
        assert type(transformers.AutoImageProcessor.from_pretrained(base, **options)) is VitkitImageProcessor
        assert type(transformers.AutoImageProcessor.from_pretrained(tmp_path, **options)).__name__.startswith(
            "ViTImage"
        )
    builtin = transformers.AutoModel.from_config(transformers.ViTConfig(**TINY))
    assert type(builtin) is transformers.ViTModel
    assert type(transformers.AutoModel.from_config(ViTConfig(**TINY))) is ViTModel


def test_backbone_maps_are_the_patch_tokens(tmp_path):
    model, x = tiny_model(use_distillation_token=True), torch.randn(2, 3, 16, 24)
    model.save_pretrained(tmp_path)
    backbone = ViTBackbone.from_pretrained(tmp_path, out_indices=[1, 2])
    first, last = backbone(x).feature_maps
    assert first.shape == (2, 32, 4, 6) and backbone.channels == [32, 32]
    torch.testing.assert_close(last[:, :, 1, 2], model.vit(x).last_hidden_state[:, 2 + 1 * 6 + 2])
    backbone.save_pretrained(tmp_path / "backbone")
    assert json.loads((tmp_path / "backbone/config.json").read_text())["out_features"] == ["stage1", "stage2"]


@pytest.mark.parametrize("task", ["detection", "segmentation"])
def test_backbone_trains_inside_transformers_models(task):
    config = ViTConfig(**TINY, out_indices=[2] if task == "detection" else [1, 2])
    if task == "detection":
        sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
        model = transformers.DetrForObjectDetection(
            transformers.DetrConfig(backbone_config=config, num_queries=3, **sizes)
        )
        labels = [{"class_labels": torch.tensor([1]), "boxes": torch.tensor([[0.5, 0.5, 0.2, 0.3]])}] * 4
    else:
        outer = transformers.UperNetConfig(backbone_config=config, hidden_size=16, use_auxiliary_head=False)
        model, labels = transformers.UperNetForSemanticSegmentation(outer), torch.randint(2, (4, 16, 16))
    (backbone,) = (module for module in model.modules() if isinstance(module, ViTBackbone))
    weight = backbone.requires_grad_().encoder.blocks[0].fc1.weight  # DETR freezes all but a ResNet's late layers.
    before = weight.detach().clone()
    model.train()(X, labels=labels).loss.backward()
    torch.optim.AdamW(model.parameters(), weight_decay=0).step()
    assert weight.isfinite().all() and not torch.equal(weight, before)


def test_lora_reaches_every_documented_layer_and_merges(tmp_path):
    from vitkit.training.methods.lora import with_lora

    wrapped = with_lora(tiny_model(use_distillation_token=True))
    adapters = [p for name, p in wrapped.named_parameters() if "lora_B" in name]
    wrapped(pixel_values=X, labels=IDS).loss.backward()
    assert len(adapters) == 8 and all(p.grad.abs().sum() > 0 for p in adapters)
    torch.optim.AdamW([p for p in wrapped.parameters() if p.requires_grad], 0.05).step()
    expected = wrapped(pixel_values=X).logits
    wrapped.merge_and_unload().save_pretrained(tmp_path)
    torch.testing.assert_close(ViTForImageClassification.from_pretrained(tmp_path)(X).logits, expected)
