"""`classifier` is the head that answers, whatever kind it is."""

import peft
import pytest
import torch
from helpers import assert_same_weights, tiny_model
from torch import nn

import vitkit
from vitkit import ViTForImageClassification, VitkitImageProcessor, ViTModel

load = ViTForImageClassification.from_pretrained
X, NAMES = torch.randn(3, 3, 16, 16), {0: "cat", 1: "dog", 2: "fox"}
DEFAULT = {"pooling": "attention", "use_cls_token": False, "summary_head": True}
KINDS = {
    "plain": {},
    "default": DEFAULT,
    "two heads": {"use_distillation_token": True},
    "summary of two tokens": {"use_distillation_token": True, "summary_head": True},
    "token without its head": {"use_distillation_token": True, "use_distillation_head": False},
    "mlp": {"head_hidden_size": 5},
}
every_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


def saved(folder, **changes):
    model = tiny_model(id2label=NAMES, **changes)
    if model.summary_scaler:
        model.summary_scaler.centre.normal_()
    model.save_pretrained(folder)
    return folder


@every_kind
def test_distributed_training_gets_past_its_first_step(kind, tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        model = nn.parallel.DistributedDataParallel(load(saved(tmp_path, **kind)).train())
        for _ in range(2):
            model(X, labels=torch.arange(3)).loss.backward()
    finally:
        torch.distributed.destroy_process_group()
    assert all(weight.grad is not None for weight in model.parameters())


@every_kind
def test_an_adapter_of_the_head_alone_learns_and_loads(kind, tmp_path):
    lora = peft.LoraConfig(r=2, target_modules=["qkv"], modules_to_save=["classifier"])
    model, labels = peft.get_peft_model(load(saved(tmp_path / "base", **kind)), lora), torch.tensor([2, 0, 1])
    head = [weight for name, weight in model.named_parameters() if weight.requires_grad and "lora" not in name]
    optimiser, before = torch.optim.SGD(head, 0.02), model(X, labels=labels).loss
    for _ in range(30):
        optimiser.zero_grad()
        model(X, labels=labels).loss.backward()
        optimiser.step()
    assert model(X, labels=labels).loss < 0.97 * before
    model.save_pretrained(tmp_path / "adapter")
    logits = model(X).logits
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    for folder in "adapter", "merged":
        torch.testing.assert_close(load(tmp_path / folder)(X).logits, logits)
    assert (load(tmp_path / "merged").plain_head is not None) == kind.get("summary_head", False)


@pytest.mark.parametrize("kind", ["plain", "default", "summary of two tokens"])
@pytest.mark.parametrize("reads", ["what the old one did", "the pooled vector"])
@pytest.mark.parametrize("labels", [2, 3])
def test_a_replaced_head_answers_and_is_saved(kind, reads, labels, tmp_path):
    model, seen = load(saved(tmp_path / "old", **KINDS[kind])), []
    model.classifier = nn.Linear(32 if reads == "the pooled vector" else model.classifier.in_features, labels)
    model.classifier.register_forward_hook(lambda _, inputs, logits: seen.append(logits))
    torch.testing.assert_close(model(X).logits, seen[0])
    model.save_pretrained(tmp_path / "new")
    torch.testing.assert_close(load(tmp_path / "new")(X).logits, seen[0])
    assert load(tmp_path / "new").plain_head is None  # It knew the old head's classes.


@every_kind
def test_one_class_more_keeps_the_rows_of_the_others(kind, tmp_path, caplog):
    old = load(saved(tmp_path / "old", **kind))
    new = load(tmp_path / "old", id2label={0: "fox", 1: "hen", 2: "cat", 3: "dog"})
    torch.testing.assert_close(new(X).logits[:, [2, 3, 0]], old(X).logits)
    assert new.was_given_new_head and "no head for 1 of these 4 labels" in caplog.text
    new.save_pretrained(tmp_path / "new")
    assert_same_weights(load(tmp_path / "new").state_dict(), new.state_dict())


def test_a_plain_head_that_never_learnt_a_class_is_not_exported(tmp_path):
    load(saved(tmp_path / "old", **DEFAULT), id2label=NAMES | {3: "hen"}).save_pretrained(tmp_path / "new")
    with pytest.raises(ValueError, match=r"no plain head beside it.*use --format onnx"):
        vitkit.export(tmp_path / "new", format="timm", plain_head=True, output=tmp_path / "out")
    assert load(tmp_path / "new", summary_head=False).was_given_new_head


@pytest.mark.parametrize("kind", ["default", "summary of two tokens"])
def test_the_plain_head_takes_over(kind, tmp_path):
    model = load(saved(tmp_path, **KINDS[kind]))
    expected = model.outputs(X).pooled @ model.plain_head.weight.T + model.plain_head.bias
    torch.testing.assert_close(load(tmp_path, summary_head=False)(X).logits, expected)
    mostly_new = load(tmp_path, id2label={0: "a", 1: "b", 2: "dog"})
    torch.testing.assert_close(mostly_new(X).logits[:, 2], expected[:, 1])
    model.drop_summary_head()
    torch.testing.assert_close(model(X).logits, expected)


def test_a_token_without_its_head_is_no_part_of_the_fitted_one(photos, tmp_path):
    tiny_model(**KINDS["token without its head"]).save_pretrained(tmp_path / "base")
    result = vitkit.train(photos, tmp_path / "model", model=tmp_path / "base")
    scores = vitkit.evaluate(result.output, photos).metrics
    assert result.accuracy == scores["accuracy"] == 1 and scores["calibration_error"] < 0.04


def test_a_new_head_sees_the_whole_photo_as_after_train(photos, tmp_path):
    model = tiny_model(id2label=NAMES)
    model.image_processor = VitkitImageProcessor({"shortest_edge": 18}, crop_size=16)
    model.save_pretrained(tmp_path / "cropping")
    ViTModel.from_pretrained(tmp_path / "cropping").save_pretrained(backbone := tmp_path / "backbone")
    trained = load(vitkit.train(photos, tmp_path / "trained", model=backbone).output).image_processor
    for source in backbone, tmp_path / "cropping":
        assert load(source, num_labels=4).image_processor.settings() == trained.settings()
    assert not trained.do_center_crop and load(backbone, centre_crop=True).image_processor.do_center_crop
    assert load(tmp_path / "cropping", id2label=NAMES | {3: "hen"}).image_processor.do_center_crop  # as its rows learnt

    lora = peft.LoraConfig(r=2, target_modules=["qkv"], modules_to_save=["classifier"])
    peft.get_peft_model(load(backbone), lora).save_pretrained(adapter := tmp_path / "adapter")
    assert vitkit.Classifier(adapter).processor.settings() == trained.settings()
    config = adapter / "adapter_config.json"
    config.write_text(config.read_text().replace("VitkitFor", "ViTFor"))  # One of format 2 was trained with the crop.
    assert vitkit.Classifier(adapter).processor.do_center_crop
