from collections import Counter
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
import transformers as hf
from helpers import COLOURS, assert_same_weights, pairs, python, tiny_model, weights
from safetensors.torch import load_file

from vitkit import VitkitImageProcessor, VitkitTrainer
from vitkit.training.loop.optimiser import MuonAdamW
from vitkit.training.methods.lora import with_lora
from vitkit.training.recipe import RECIPES, Recipe

EVERYTHING = RECIPES["deit"].changed(layer_decay=0.8, ema=0.9, balance_classes=True, drop_path=0.3)


def trainer_for(folder, size=8, accumulation=1, recipe=EVERYTHING, data=None, model=None, **changes):
    options = {"num_train_epochs": 2, "save_strategy": "no", "optim": "sgd", "learning_rate": 0.1} | changes
    args = hf.TrainingArguments(
        folder, per_device_train_batch_size=size, gradient_accumulation_steps=accumulation, **options
    )
    # Not Adam, which magnifies the rounding noise in gradients that should be zero.
    sgd = (torch.optim.SGD, {"lr": args.learning_rate, "momentum": 0.5}) if options["optim"] == "sgd" else None
    return VitkitTrainer(
        model or tiny_model(), args, None, data or pairs(21), pairs(7), recipe=recipe, optimizer_cls_and_kwargs=sgd
    )


def trained(*args, checkpoint=None, **options):
    (trainer := trainer_for(*args, **options)).train(checkpoint)
    return trainer.model.state_dict()


@pytest.mark.parametrize(("size", "accumulation"), [(1, 8), (3, 2), (1, 3)])
def test_accumulation_equals_a_larger_batch(tmp_path, size, accumulation):
    assert_same_weights(trained(tmp_path, size, accumulation), trained(tmp_path, size * accumulation), 1e-5)


@pytest.mark.parametrize("launcher", ["ddp", "fsdp"])
def test_two_processes_equal_one(tmp_path, launcher):
    script = Path(__file__).with_name("two_processes.py")
    launch = "-m", "torch.distributed.run", "--nproc-per-node", 2, "--standalone", "--local-addr", "127.0.0.1"
    python(*launch, script, tmp_path, launcher, env={"PYTHONPATH": str(script.parents[1]), "GLOO_SOCKET_IFNAME": "lo"})
    single = trainer_for(tmp_path / "single", 12)
    single.train()
    assert_same_weights(load_file(tmp_path / "model.safetensors"), single.model.state_dict(), 1e-5)
    np.testing.assert_allclose(np.load(tmp_path / "logits.npy"), single.predict(pairs(7)).predictions, atol=1e-4)
    assert [file.name for file in tmp_path.glob("wrote-*")] == ["wrote-0"]


@pytest.mark.parametrize("step", [2, 3])
def test_resume_is_exact_within_and_between_epochs(tmp_path, step):
    options = {"optim": "adamw_torch_fused", "learning_rate": 1e-3, "save_strategy": "steps", "save_steps": 1}
    whole = trained(tmp_path / "a", 4, 2, model=tiny_model(hidden_dropout_prob=0.1), **options)
    checkpoint = str(tmp_path / f"a/checkpoint-{step}")
    resumed = trained(
        tmp_path / "b", 4, 2, model=tiny_model(0.5, hidden_dropout_prob=0.1), checkpoint=checkpoint, **options
    )
    assert_same_weights(resumed, whole)
    assert_same_weights(weights(tmp_path / "a/checkpoint-6"), whole)


def test_lora_resumes_exactly(tmp_path):
    options = {"optim": "adamw_torch_fused", "learning_rate": 1e-3, "save_strategy": "epoch"}
    whole = trained(tmp_path, model=with_lora(tiny_model()), **options)
    checkpoint = str(tmp_path / "checkpoint-3")
    assert_same_weights(trained(tmp_path, model=with_lora(tiny_model()), checkpoint=checkpoint, **options), whole)


def test_muon_steps_like_torchs_and_resumes_exactly(tmp_path):
    ours, theirs = (torch.nn.Parameter(torch.ones(24, 8)) for _ in range(2))
    optimisers = (
        MuonAdamW([{"params": [ours], "muon": True}], lr=0.1, weight_decay=0.1),
        torch.optim.Muon([theirs], lr=0.1, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
    )
    for gradient in torch.randn(3, 24, 8):
        ours.grad, theirs.grad = gradient.clone(), gradient.clone()
        for optimiser in optimisers:
            optimiser.step()
    torch.testing.assert_close(ours, theirs, atol=4e-3, rtol=0)  # torch's works in bf16
    options = {"optim": "adamw_torch_fused", "learning_rate": 1e-3, "recipe": Recipe(muon=True, ema=0.9)}
    whole = trained(tmp_path, save_strategy="epoch", **options)
    assert_same_weights(trained(tmp_path, checkpoint=str(tmp_path / "checkpoint-3"), **options), whole)


def test_final_weights_are_the_moving_average(tmp_path):
    trainer, history = trainer_for(tmp_path, recipe=Recipe(ema=0.3)), []
    record = lambda *_, **__: history.append(trainer.model.classifier.bias.detach().clone())  # noqa: E731
    trainer.add_callback(type("Record", (hf.TrainerCallback,), {"on_step_end": record}))
    trainer.train()
    average = history[0]
    for step, bias in enumerate(history):
        average = torch.lerp(bias, average, min(0.3, (1 + step) / (10 + step)))
    torch.testing.assert_close(trainer.model.classifier.bias, average)
    assert not torch.allclose(average, history[-1])


def test_parameter_groups(tmp_path):
    trainer = trainer_for(
        tmp_path, recipe=Recipe(layer_decay=0.5), model=tiny_model(layerscale_value=1.0), weight_decay=0.05
    )
    groups = {id(p): group for group in trainer.create_optimizer().param_groups for p in group["params"]}
    rates = {"embeddings": 0.0125, "blocks.0": 0.025, "blocks.1": 0.05, "vit.norm": 0.1, "classifier": 0.1}
    for name, parameter in trainer.model.named_parameters():
        assert groups[id(parameter)]["weight_decay"] == (0.05 if parameter.ndim in (2, 4) else 0), name
        assert groups[id(parameter)]["lr"] == next(rate for part, rate in rates.items() if part in name), name


@pytest.mark.parametrize(("repeats", "expected"), [(1, {1: 24}), (3, {3: 8})])
def test_an_epoch_shows_each_image_once_or_a_third_of_them_thrice(tmp_path, repeats, expected):
    feed = trainer_for(tmp_path, 6, recipe=Recipe(repeats=repeats), data=pairs(24)).get_train_dataloader().dataset
    order = [index for batch in feed._batches(0, 0) for index, _ in batch.items]
    assert Counter(Counter(order).values()) == expected and all(
        a != b for a, b in zip(order[::2], order[1::2], strict=True)
    )
    assert order != [index for batch in feed._batches(1, 0) for index, _ in batch.items]


def test_mixup_works_on_one_image_at_a_time_and_leaves_the_config(tmp_path):
    trainer = trainer_for(tmp_path, 1, recipe=Recipe(mixup=5.0))
    feed = trainer.get_train_dataloader().dataset
    assert sum(feed.inputs(each["batch"])["labels"].max() < 1 for each in feed) > 5
    trainer.train()
    assert trainer.model.config.problem_type is None


@pytest.mark.parametrize(("cache_bytes", "decodes"), [(10**6, 21), (1000, 48)])
def test_images_are_decoded_once_if_they_fit_the_budget(tmp_path, monkeypatch, cache_bytes, decodes):
    calls, pixels = [], VitkitImageProcessor.pixels
    monkeypatch.setattr(VitkitImageProcessor, "pixels", lambda *args: calls.append(1) or pixels(*args))
    args = hf.TrainingArguments(tmp_path, num_train_epochs=2, save_strategy="no")
    VitkitTrainer(tiny_model(), args, None, pairs(21), recipe=Recipe(), cache_bytes=cache_bytes).train()
    assert len(calls) == decodes


def test_running_out_of_memory_retries_and_gives_the_same_weights(tmp_path, caplog):
    def limit(_, gradients):
        calls.append(1)
        if len(gradients[0]) > 2 and len(calls) > 1:  # In the backward pass, and halfway through an update.
            raise torch.OutOfMemoryError("CUDA out of memory")

    model, calls = tiny_model(), []
    model.vit.encoder.blocks[0].fc1.register_full_backward_pre_hook(limit)
    assert_same_weights(trained(tmp_path, 8, 2, model=model), trained(tmp_path, 8, 2), 1e-5)
    assert "retrying with a smaller batch of 2" in caplog.text


def test_non_finite_loss_stops_and_leaves_the_last_good_checkpoint(tmp_path):
    trainer = trainer_for(tmp_path, save_strategy="epoch", save_total_limit=1)
    trainer.model.classifier.register_forward_hook(lambda _, x, y: y * (np.nan if trainer.state.global_step > 3 else 1))
    with pytest.raises(FloatingPointError, match="non-finite"):
        trainer.train()
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint-3"]
    assert all(value.isfinite().all() for value in weights(tmp_path / "checkpoint-3").values())


def test_early_stopping_holds_after_a_resume_too(tmp_path):
    options = {"num_train_epochs": 9, "learning_rate": 0.0, "eval_strategy": "epoch", "save_strategy": "epoch"}
    for checkpoint in None, str(tmp_path / "checkpoint-9"):
        (trainer := trainer_for(tmp_path, recipe=Recipe(patience=2), **options)).train(checkpoint)
        assert trainer.state.global_step == 9


@pytest.mark.parametrize("form", ["named", "stream", "pixel_values", "transform"])
def test_takes_datasets_as_people_have_them(tmp_path, form):
    model, (images, ids) = tiny_model(0, id2label=dict(enumerate(COLOURS))), zip(*pairs(24), strict=True)
    data = datasets.Dataset.from_dict({"image": images, "label": [2 - i for i in ids]})
    data = data.cast_column("label", datasets.ClassLabel(names=list(COLOURS)[::-1]))  # not the model's order
    if form == "stream":
        data = data.to_iterable_dataset(num_shards=3)
    elif form == "pixel_values":
        data = [
            {"pixel_values": x, "labels": y}
            for x, y in zip(model.image_processor(images).pixel_values, ids, strict=True)
        ]
    elif form == "transform":
        data.set_transform(
            lambda rows: {**model.image_processor(rows["image"]), "labels": [2 - i for i in rows["label"]]}
        )
    options = {"optim": "adamw_torch", "learning_rate": 3e-3, "num_train_epochs": 7}
    trainer = trainer_for(tmp_path, recipe=Recipe(mixup=0.2), data=data, model=model, **options)
    trainer.compute_metrics = lambda given: {"rows": len(given.predictions)}
    trainer.train()
    scores = trainer.evaluate()
    assert (scores["eval_accuracy"], scores["eval_count"], scores["eval_rows"]) == (1, 7, 7)
    assert trainer.evaluate(data)["eval_accuracy"] == 1


def test_regression(tmp_path):
    data = [(image, label - 1.0) for image, label in pairs(24)]
    options = {"optim": "adamw_torch", "learning_rate": 3e-3, "num_train_epochs": 12}
    (
        trainer := trainer_for(
            tmp_path, recipe=Recipe(mixup=1.0), data=data, model=tiny_model(0, num_labels=1), **options
        )
    ).train()
    assert trainer.evaluate(data)["eval_loss"] < 0.1


def test_regression_with_a_recipe_that_stops_early(tmp_path):
    data = [(image, label - 1.0) for image, label in pairs(12)]
    args = hf.TrainingArguments(tmp_path, num_train_epochs=2, eval_strategy="epoch", save_strategy="epoch")
    trainer = VitkitTrainer(tiny_model(num_labels=1), args, None, data, data, recipe="fine-tune")
    trainer.train()
    losses = [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]
    assert trainer.state.best_metric == -min(losses)


@pytest.mark.parametrize("form", ["images", "dicts", "dataset", "hidden labels"])
def test_predict_needs_no_labels(tmp_path, form):
    trainer, images = trainer_for(tmp_path), [image for image, _ in pairs(5)]
    hidden = datasets.Dataset.from_dict({"image": images, "label": [-1] * 5})
    data = {
        "images": images,
        "dicts": [{"image": image} for image in images],
        "dataset": hidden.remove_columns("label"),
        "hidden labels": hidden,
    }[form]
    output = trainer.predict(data)
    np.testing.assert_array_equal(output.predictions, trainer.predict(pairs(5)).predictions)
    assert output.label_ids is None
    with pytest.raises(ValueError, match="no labels; add a 'label' column"):
        trainer.evaluate(data)


def test_labels_are_normalised_as_the_commands_do(tmp_path):
    model = tiny_model(id2label={0: "café", 1: "tea", 2: "milk"})
    rows = [(image, ["cafe\u0301", " tea", "milk\xa0"][label]) for image, label in pairs(6)]
    assert trainer_for(tmp_path, model=model).predict(rows).label_ids.tolist() == [0, 1, 2] * 2


def test_a_saved_models_preprocessing_does_not_outlive_it(tmp_path):
    trainer_for(tmp_path).save_model()
    tiny_model(image_size=24).save_pretrained(tmp_path)
    assert VitkitImageProcessor.from_pretrained(tmp_path).output_size == (24, 24)
