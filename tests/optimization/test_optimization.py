import itertools
import json
import shutil
import time
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import COLOURS, make_photos, picture, python, tiny_model
from safetensors.torch import load_file
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode
from transformers import pipeline
from vitkit.features.reader import FeatureReader

import vitkit
from vitkit import Classifier, ViTConfig, ViTForImageClassification
from vitkit.architecture import Task
from vitkit.data.options import ReadOptions
from vitkit.features import reader
from vitkit.features.variant import _FirstBlocks
from vitkit.formats.graph import Graph
from vitkit.formats.onnx_format import open_session
from vitkit.inference.engines import EngineOutputs
from vitkit.inference.engines.fp8 import Fp8Linear, to_fp8
from vitkit.inference.engines.onnx_runtime import OnnxEngine
from vitkit.inference.engines.pytorch import TorchEngine
from vitkit.inference.training_set import TrainingSet
from vitkit.optimization import candidates, original, reshaping
from vitkit.optimization import search as optimization
from vitkit.optimization.comparison import Reference, effects_if_unseen, fits
from vitkit.optimization.int8 import Int8Linear
from vitkit.optimization.schedules import merging_schedule, share_saved
from vitkit.optimization.shapes import Shape
from vitkit.optimization.validation import ValidationOptions, choose_validation_set
from vitkit.training.time_limit.clock import Clock


def error(ours, exact):
    return float(((ours - exact).norm() / exact.norm()).detach())


@torch.no_grad()
def test_smoothing_tames_an_outlier_channel():
    torch.manual_seed(0)
    layer, x = nn.Linear(64, 64), torch.randn(8, 20, 64)
    x[..., 3] *= 200
    layer.weight[:, 3] /= 200
    step = (x.max() - x.min()) / 255
    assert (
        error(Int8Linear(layer, x[:6], 0.5)(x[6:]), layer(x[6:]))
        < 0.03
        < 0.3
        < error(layer((x / step).round() * step), layer(x))
    )


def test_fp8_rounds_like_three_mantissa_bits_and_leaves_the_original():
    model, x = tiny_model(), torch.randn(4, 3, 16, 16)
    exact, small = model(x).logits, to_fp8(model)
    assert sum(isinstance(m, Fp8Linear) for m in small.modules()) == 8 and 1e-3 < error(small(x).logits, exact) < 0.1
    assert torch.equal(model(x).logits, exact)


def test_loss_counts_paired_answers():
    exact, targets = 9 * torch.eye(2)[[0] * 90 + [1] * 10], torch.zeros(100, dtype=torch.long)
    variant = 9 * torch.eye(2)[[1] * 6 + [0] * 86 + [1] * 8]  # six lost, two won
    loss = Reference(exact, targets, Task.SINGLE_LABEL).judge(variant)
    assert (loss["drop"], loss["changed"], loss["accuracy"]) == (4, 8, 0.86)
    assert loss["interval"] == pytest.approx([-1.8, 9.6], abs=0.1)
    assert Reference(exact, None, Task.SINGLE_LABEL).judge(variant)["drop"] == 8


def test_a_slight_change_needs_few_images_and_a_large_one_many():
    torch.manual_seed(0)
    exact = 3 * torch.randn(60, 5)
    far = 20 * torch.eye(5)[exact.argmax(1)]  # No answer is near the boundary, so none shows a loss.
    near, sure = (Reference(each, exact.softmax(1).multinomial(1)[:, 0], Task.SINGLE_LABEL) for each in (exact, far))
    assert fits(near.judge(exact + 0.02 * torch.randn_like(exact)), 1)
    assert sure.judge(far / 2)["drop"] == 0 and not fits(sure.judge(far / 2), 1)


def test_a_shape_is_judged_on_all_images_though_its_variant_stops_short():
    exact, targets = 9 * torch.eye(2)[[0] * 1000], torch.zeros(1000, dtype=torch.long)
    shape = exact.clone()
    shape[-30:] = shape[-30:].flip(1)
    variant = shape[:100].clone()
    variant[:2] = variant[:2].flip(1)
    loss = Reference(exact, targets, Task.SINGLE_LABEL).judge(variant, shape)
    assert (loss["drop"], loss["expected_drop"], loss["count"]) == pytest.approx((3 + 2, 3 + 2, 100))
    assert loss["standard_error"] == pytest.approx(100 * (0.03 * 0.97 / 1000 + 0.02 * 0.98 / 100) ** 0.5, rel=0.05)


def test_a_large_gain_on_a_few_images_is_taken_for_luck():
    targets = torch.zeros(40, dtype=torch.long)
    exact, variant = (9 * torch.eye(2)[[1] * wrong + [0] * (40 - wrong)] for wrong in (12, 6))
    loss = Reference(exact, targets, Task.SINGLE_LABEL).judge(variant)
    assert loss["most_drop"] < 0 and not fits(loss, 1) and fits(loss, 5)


def test_what_was_learnt_by_heart_is_no_loss_on_new_images():
    torch.manual_seed(0)
    left_out, by_heart, noise = torch.randn(3, 500, 5)
    effects = -0.02 * left_out + 0.05 * noise
    found = effects_if_unseen(effects - 0.3 * by_heart, left_out, left_out + by_heart)
    torch.testing.assert_close(found, effects - 0.02 * by_heart, atol=0.04, rtol=0)
    assert torch.equal(effects_if_unseen(effects, left_out, left_out), effects)


@pytest.mark.parametrize("is_rounding", [False, True])
@pytest.mark.parametrize(("count", "max_drop"), [(100, 1), (100, 2), (500, 1), (500, 2)])
def test_the_budget_holds_nine_times_in_ten(count, max_drop, is_rounding):
    """A calibrated model, and ever noisier variants. The last that passes on a sample is judged on all."""
    torch.manual_seed(0)
    exact = 3 * torch.randn(40_000, 5)
    everything = Reference(exact, exact.softmax(1).multinomial(1)[:, 0], Task.SINGLE_LABEL)
    noise = torch.randn_like(exact)
    ladder = [exact + strength * noise for strength in (0, 0.05, 0.2, 0.35, 0.5, 0.65, 0.8, 1)]
    true_drops, chosen = [everything.judge(rung)["drop"] for rung in ladder], []
    for rows in torch.randint(len(exact), (200, count)):
        passing = itertools.takewhile(
            lambda rung, rows=rows: fits(everything[rows].judge(rung[rows], None, is_rounding), max_drop), ladder[1:]
        )
        chosen.append(len(list(passing)))
    assert np.mean([true_drops[rung] <= max_drop for rung in chosen]) >= 0.9
    assert np.mean(chosen) > 0.4 and true_drops[-1] > max_drop


@pytest.mark.parametrize("pooling", ["cls", "mean"])
@pytest.mark.parametrize("saving", [0.12, 0.45])
def test_a_schedule_saves_the_arithmetic_that_torch_counts(pooling, saving):
    model = tiny_model(image_size=56, hidden_size=256, intermediate_size=1024, num_hidden_layers=8, pooling=pooling)

    def flops(schedule):
        model.config.token_merging = schedule
        with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):  # The one that it can count.
            model(torch.randn(1, 3, 56, 56))
        return counter.get_total_flops()

    schedule = merging_schedule(model.config, saving)
    assert saving <= share_saved(model.config, schedule) < saving + 0.02
    assert 1 - flops(schedule) / flops(0) == pytest.approx(share_saved(model.config, schedule), abs=0.01)


class PretendEvaluator:
    """int8 is `gain` times as fast as fp32, and merging past `limit` loses too much."""

    def __init__(self, gain, limit):
        self.gain, self.limit = gain, limit
        self.shape = SimpleNamespace(name="", model=SimpleNamespace(config=ViTConfig()))
        self.baseline = SimpleNamespace(
            exact=SimpleNamespace(engine=SimpleNamespace(device=None)), clock=Clock(3, time.monotonic(), None)
        )

    def measure(self, candidate, to_beat, seconds=None):
        candidate.speed = {"speedup": (self.gain if candidate.precision == "int8" else 1) / (1 - candidate.saving)}
        candidate.speed["images_per_second"] = 100
        if candidate.speed["speedup"] > to_beat or candidate.name == "exact":
            candidate.overall, candidate.fits = {}, candidate.saving <= self.limit


@pytest.mark.parametrize("gain", [0.8, 1.2, 2.2])
@pytest.mark.parametrize("limit", [0, 0.15, 0.25, 0.3, 0.35, 0.42, 1])
def test_bisection_finds_what_trying_everything_would(monkeypatch, gain, limit):
    monkeypatch.setattr(optimization, "_precisions", lambda _: ["int8", "fp32"])
    evaluator = PretendEvaluator(gain, limit)
    best = [
        each for each in optimization.ladder_for(evaluator, "int8" if gain > 1 else "fp32") if each.saving <= limit
    ][-1]
    winner, tried = optimization._search([evaluator], may_merge=True)
    assert winner.name == best.name and (gain < 2 or len(tried) == 4)


@pytest.fixture
def speeds(monkeypatch):
    """Tests do not time things, so the search is told how fast each candidate is."""

    def use(speedup):
        def race(variant, exact):
            ratio = 1.0 if variant.engine is exact.engine else speedup(variant.engine)
            return {
                "images_per_second": 100 * ratio,
                "speed_range": (ratio, ratio),
                "speedup": ratio,
                "faster": ratio > 1,
            }

        monkeypatch.setattr(candidates, "race", race)
        monkeypatch.setattr(optimization, "_SAVINGS", (0.1, 0.3))

    return use


@pytest.fixture(scope="module")
def unseen(tmp_path_factory):
    """120 images, of which the models have been trained on 42."""
    return make_photos(tmp_path_factory.mktemp("data") / "unseen", 40)


@pytest.mark.parametrize("shape", [(64, 96), (767, 40)])
@torch.no_grad()
def test_int8_weights_use_all_8_bits_and_cannot_overflow(shape):
    """Inputs at the top of their range are the worst case for a CPU without VNNI."""
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(*shape), torch.ones(1, 20, shape[0])
    layer.weight.normal_()
    x[0, :, -1] = 0
    quantised, graph = Int8Linear(layer, torch.ones(2, 20, shape[0]), 1.0), Graph()
    graph.output("y", quantised.write(graph, graph.input("x", tuple(x.shape))), (1, 20, shape[1]))
    (found,) = open_session(graph.serialised()).run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(found), quantised(x), atol=1e-3, rtol=1e-4)
    weights = quantised.weight.int()
    assert weights.abs().max() == 127 and (weights[:-1:2] + weights[1::2]).abs().max() <= 128


def test_int8_winner_runs_everywhere_and_is_not_inherited(cli, speeds, trained, photos, unseen, tmp_path):
    faster, out = iter([2, 3]), tmp_path / "out"
    speeds(lambda engine: next(faster) if isinstance(engine, OnnxEngine) else 1)
    result = cli("optimize", trained, unseen, "--max-drop", 3, "--output", out, "--device", "cpu")
    assert (result["chosen"], result["images"]) == ("int8, merging 27%", 78)
    assert cli("evaluate", out, photos)["accuracy"] == 1
    (fast,), (exact,) = (
        Classifier(out, precision=p).predict(photos / "red/0.png", abstain=True) for p in (None, "fp32")
    )
    assert 0 < abs(fast["predictions"][0]["score"] - exact["predictions"][0]["score"]) < 0.02
    assert fast["status"] != "unknown"
    cli("export", out, "--format", "standalone", "--output", tmp_path / "alone")
    alone = json.loads(python(tmp_path / "alone/predict.py", photos / "red/0.png").stdout)
    assert alone["predictions"][0] == pytest.approx(fast["predictions"][0])

    model = ViTForImageClassification.from_pretrained(out)
    assert model.config.token_merging == result["token_merging"] == [8, 0]
    (out / "model.onnx").write_bytes(b"cut")
    assert "model.onnx is truncated" in cli("predict", out, photos, fails=True)
    model.save_pretrained(out)  # New weights must not be answered for by the old graph.
    assert len(cli("predict", out, photos)) == 42
    with pytest.raises(OSError, match="of its own"):
        Classifier(out, precision="int8")


@pytest.fixture
def without_int8(monkeypatch):
    monkeypatch.setattr(optimization, "_precisions", lambda _: ["fp32"])


def test_an_activation_that_int8_lacks_still_gets_the_other_variants(cli, speeds, unseen, tmp_path):
    tiny_model(id2label=dict(enumerate(COLOURS)), hidden_act="mish").save_pretrained(tmp_path / "model")
    speeds(lambda _: 2)
    result = cli("optimize", tmp_path / "model", unseen, "--max-drop", 99, "--output", tmp_path / "out")
    assert result["improved"] and result["precision"] != "int8" and "activation mish" in cli.err


def test_a_slower_variant_is_never_chosen(cli, speeds, without_int8, trained, unseen, tmp_path):
    speeds(lambda _: 0.9)
    flat = tmp_path / "flat"
    flat.mkdir()
    for i, file in enumerate(unseen.glob("*/*")):
        shutil.copy(file, flat / f"{i}.png")
    text = cli("optimize", trained, flat, "--max-drop", 50, "--output", tmp_path / "out", text=True)
    assert "Nothing beats the exact model" in text and "% changed" in text and "too slow" in text
    assert Classifier(tmp_path / "out").predict(flat / "0.png") == Classifier(trained).predict(flat / "0.png")


def test_too_few_images_get_the_safer_variant(cli, speeds, trained, photos, tmp_path, monkeypatch):
    speeds(lambda _: 2)
    monkeypatch.setattr(optimization, "_precisions", lambda _: ["bf16"])
    text = cli("optimize", trained, photos, "--max-drop", 0.01, "--output", tmp_path, text=True)
    assert "too few to vouch" in text and "exact model" in text and "merging" not in text
    assert "trained on these images" in cli.err


@pytest.mark.parametrize("judged_on", ["new", "left out", "learnt", "unknown"])
def test_only_new_images_give_a_promise(cli, speeds, trained, headed, photos, unseen, tmp_path, monkeypatch, judged_on):
    speeds(lambda _: 2)
    monkeypatch.setattr(optimization, "_precisions", lambda _: ["bf16"])
    monkeypatch.setattr(reshaping, "SIDES", ())
    model, out = shutil.copytree(headed if judged_on == "left out" else trained, tmp_path / "secret"), tmp_path / "out"
    if judged_on == "unknown":
        (model / "training_set.safetensors").unlink()
    data = unseen if judged_on == "new" else photos
    text = cli("optimize", model, data, "--max-drop", 50, "--output", out, text=True)
    card, record = (out / "README.md").read_text(), (out / "optimized.json").read_text()
    result = json.loads(record)
    assert result["improved"] and result["judged_on"] == judged_on
    assert {"at most" in text, "at most" in card, result["most_drop"] is not None} == {judged_on == "new"}
    assert "secret" not in card + record and "base_model: some/origin" in card


def test_the_heads_settings_are_stored_under_the_key_that_releases_use(headed):
    notes = json.loads(load_file(headed / "training_set.safetensors")["notes"].numpy().tobytes())
    expected = {"views": ["whole"], "balance": False, "target_accuracy": 0.95}
    assert notes["lesson"] == TrainingSet.of_model(headed).head_settings == expected


def test_a_model_without_hashes_cannot_tell_new_images(headed, photos):
    known = TrainingSet.of_model(headed)
    assert (
        choose_validation_set(
            ValidationOptions(str(photos), ReadOptions()),
            "",
            tiny_model().config,
            replace(known, digests=known.digests[:0]),
        ).kind
        == "unknown"
    )


def test_unreadable_images_are_skipped_only_when_asked(
    cli, speeds, without_int8, headed, photos, tmp_path, monkeypatch
):
    speeds(lambda _: 1)
    monkeypatch.setattr(reshaping, "SIDES", ())
    data = shutil.copytree(photos, tmp_path / "photos")
    (data / "red/cut.png").touch()
    command = "optimize", headed, data, "--max-drop", 5, "--output", tmp_path / "out"
    assert "--skip-unreadable" in cli(*command, fails=True)
    text = cli(*command, "--skip-unreadable", text=True)
    assert f"skipped: 1\n  {data / 'red/cut.png'}" in text
    record = (tmp_path / "out/optimized.json").read_text()
    assert json.loads(record)["images"] == 42 and "cut.png" not in record


def test_the_output_may_not_be_or_hold_an_input(cli, headed, photos, tmp_path):
    model, data = shutil.copytree(headed, tmp_path / "a/model"), shutil.copytree(photos, tmp_path / "b/photos")
    table = tmp_path / "labels.csv"
    table.write_text("file,label\n" + "".join(f"{file},{file.parent.name}\n" for file in data.glob("*/*")))
    before = sorted(tmp_path.rglob("*"))
    outputs = model, model.parent, data, data.parent, data / "red"
    for source, output in [*((data, output) for output in outputs), (table, data)]:
        refusal = cli("optimize", model, source, "--max-drop", 1, "--output", output, "--overwrite", fails=True)
        assert "also an input" in refusal and str(output) in refusal
    assert sorted(tmp_path.rglob("*")) == before


def test_an_easy_task_gets_a_smaller_model_that_loads_anywhere(cli, speeds, without_int8, unseen, tmp_path):
    tiny_model(0.02, image_size=32, num_hidden_layers=4, pooling="cls_mean").save_pretrained(tmp_path / "base")
    cli("train", unseen, "--model", tmp_path / "base", "--output", tmp_path / "model")
    speeds(lambda engine: 1 if engine.model.config.merges_tokens else 4)
    result = cli("optimize", tmp_path / "model", unseen, "--max-drop", 20, "--output", tmp_path / "out")
    assert result["blocks"] < 4 and result["image_size"] == [16, 16] and result["images"] == 120
    new = picture(COLOURS["red"], 77_777)
    (answer,) = Classifier(tmp_path / "out").predict(new, abstain=True)
    assert answer["predictions"][0]["label"] == "red" and answer["status"] != "unknown"
    stock = pipeline("image-classification", str(tmp_path / "out"), trust_remote_code=True)(new)
    assert stock[0] == pytest.approx(answer["predictions"][0], abs=1e-5)


@pytest.mark.parametrize("pooling", ["cls", "cls_mean", "attention"])
@torch.no_grad()
def test_fewer_blocks_have_the_features_that_encoding_would_give(photos, pooling):
    images = choose_validation_set(ValidationOptions(str(photos), ReadOptions()), "", tiny_model().config, None).images
    whole, cut = (tiny_model(num_hidden_layers=3, pooling=pooling, use_cls_token="cls" in pooling) for _ in range(2))
    cut.config.pooling = pooling.replace("attention", "mean")
    del cut.vit.encoder.blocks[2:]
    cut.config.num_hidden_layers = 2
    derived = _FirstBlocks(FeatureReader(whole, torch.device("cpu")), 2).features(images)
    encoded = FeatureReader(cut, torch.device("cpu")).features(images)
    torch.testing.assert_close(list(derived), list(encoded), atol=1e-3, rtol=0)


def test_images_that_the_head_learnt_from_are_judged_as_new_ones(base, tmp_path):
    for i in range(120):  # The labels are arbitrary, so the head can only learn them by heart.
        (tmp_path / f"photos/{i % 2}").mkdir(parents=True, exist_ok=True)
        picture((99, 99, 99), i).save(tmp_path / f"photos/{i % 2}/{i}.png")
    model = vitkit.train(tmp_path / "photos", tmp_path / "model", model=base).output
    options = ValidationOptions(str(tmp_path / "photos"), ReadOptions())
    found = original.prepare(str(model), options, 1, Clock(3, time.monotonic(), torch.device("cpu")))
    answers = found.shape.logits, found.shape.fitted_logits
    left_out, fitted = (found.baseline.reference.judge(logits)["accuracy"] for logits in answers)
    assert left_out < min(0.65, fitted - 0.05)


@pytest.mark.parametrize(("noise", "is_chosen"), [(0.15, True), (2, False)])
def test_slight_rounding_passes_on_training_images_though_some_tip_over(noise, is_chosen):
    torch.manual_seed(0)
    left_out = 3 * torch.randn(120, 5)
    targets, fitted = left_out.softmax(1).multinomial(1)[:, 0], torch.zeros(120, 5)
    fitted[range(120), targets], left_out[:3] = 11, 0
    left_out[range(3), targets[:3]] = 0.001
    rounded = fitted + noise * torch.randn_like(fitted)
    rounded[range(3), targets[:3]] -= 0.4
    reference, clock = Reference(left_out, targets, Task.SINGLE_LABEL), Clock(3, time.monotonic(), None)
    baseline = SimpleNamespace(order=np.arange(120), reference=reference, max_drop=1, clock=clock)
    evaluator = candidates.Evaluator(Shape(None, "", None, left_out, fitted, fitted), baseline)
    evaluator._pixels_at = torch.from_numpy

    def engine(rows):
        return EngineOutputs(rounded[rows], fitted[rows])

    engine.batch_size, candidate = 40, candidates.Candidate(evaluator, "int8")
    evaluator._judge(candidate, engine, deadline=np.inf)
    assert reference.judge(left_out + rounded - fitted)["drop"] > 1 and candidate.fits == is_chosen


def test_the_saved_variant_is_rid_of_its_bias(cli, speeds, without_int8, unseen, tmp_path):
    tiny_model(id2label=dict(enumerate(COLOURS))).save_pretrained(tmp_path / "model")
    speeds(lambda _: 2)
    result = cli("optimize", tmp_path / "model", unseen, "--max-drop", 99, "--output", tmp_path / "out")

    def mean_logits(folder, **changes):
        model = ViTForImageClassification.from_pretrained(tmp_path / folder, **changes)
        return model(**model.image_processor(list(unseen.glob("*/*")), return_tensors="pt")).logits.mean(0)

    exact, uncorrected = mean_logits("model"), mean_logits("model", token_merging=result["token_merging"])
    assert error(mean_logits("out"), exact) < 1e-4 < error(uncorrected, exact)


def test_a_stray_image_is_named_and_a_test_split_stays_out(tmp_path):
    for split, count in ("train", 21), ("test", 1):
        make_photos(tmp_path / "labelled" / split, count)
        shutil.copytree(make_photos(tmp_path / split, count) / "red", tmp_path / "flat" / split)
    assert (
        len(
            choose_validation_set(
                ValidationOptions(str(tmp_path / "flat"), ReadOptions()), "", tiny_model().config, None
            ).images
        )
        == 21
    )
    for folder in tmp_path / "labelled", tmp_path / "train":
        shutil.copy(tmp_path / "test/red/0.png", folder / "stray.png")
        with pytest.raises(ValueError, match=r"no label for .*stray\.png"):
            choose_validation_set(ValidationOptions(str(folder), ReadOptions()), "", tiny_model().config, None)


def test_the_exact_model_is_exact_on_a_cpu_with_bf16(photos, tmp_path, monkeypatch):
    def rounding(model, device, precision, **options):
        return TorchEngine(model, device, precision, **options)

    monkeypatch.setattr(reader.openvino, "suits", lambda model, device, precision: precision == "bf16")
    monkeypatch.setattr(reader, "engine_for", rounding)
    tiny_model(0.2).save_pretrained(tmp_path / "base")
    model = vitkit.train(photos, tmp_path / "model", model=tmp_path / "base").output
    options = ValidationOptions(str(photos), ReadOptions())
    found = original.prepare(str(model), options, 1, Clock(3, time.monotonic(), torch.device("cpu")))
    exact, _ = Classifier(model).logits_and_pooled(found.baseline.images, "")
    torch.testing.assert_close(found.shape.fitted_logits, exact, atol=1e-4, rtol=1e-4)
