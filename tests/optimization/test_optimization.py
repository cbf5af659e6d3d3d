import itertools
import shutil

import pytest
import torch
from helpers import make_photos, tiny_model
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from vitkit import Classifier, ViTConfig, ViTForImageClassification
from vitkit.data.columns import ReadOptions
from vitkit.inference.engines.fp8 import Fp8Linear, to_fp8
from vitkit.inference.engines.onnx_runtime import OnnxEngine
from vitkit.optimization import candidates, comparison
from vitkit.optimization import search as optimization
from vitkit.optimization.int8 import Int8Linear
from vitkit.optimization.schedules import merging_schedule, share_saved
from vitkit.task import Task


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
    loss = comparison.loss_against(variant, exact, targets, Task.SINGLE_LABEL)
    assert (loss["drop"], loss["changed"], loss["accuracy"]) == (4, 8, 0.86)
    assert loss["interval"] == pytest.approx([-1.8, 9.6], abs=0.1)
    assert comparison.loss_against(variant, exact, None, Task.SINGLE_LABEL)["drop"] == 8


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


class PretendBench:
    """int8 is `gain` times as fast as fp32; merging past `limits[half]` loses too much on that half."""

    def __init__(self, gain, limits):
        self.gain, self.limits, self.measured = gain, limits, 0

    def loss(self, candidate, half):
        return {"finite": True, **dict.fromkeys(("drop", "expected_drop"), 9 * (candidate.saving > self.limits[half]))}

    def measure(self, candidate):
        self.measured += 1
        speedup = (self.gain if candidate.precision == "int8" else 1) / (1 - candidate.saving)
        candidate.speed = {"speedup": speedup, "faster": speedup > 1}
        candidate.search = self.loss(candidate, 0) if speedup > 1 or candidate.name == "exact" else None

    def confirm(self, candidate):
        candidate.confirmation = self.loss(candidate, 1)


@pytest.mark.parametrize("gain", [0.8, 1.2, 2.2])
def test_bisection_finds_what_trying_everything_would(gain):
    for limits in itertools.product([0, 0.15, 0.25, 0.3, 0.35, 0.42, 0.5, 1], repeat=2):
        ladders, bench = [optimization._ladder(ViTConfig(), p) for p in ("int8", "fp32")], PretendBench(gain, limits)
        best = [each for each in ladders[gain < 1] if each.saving <= min(limits)][-1]
        bench.measure(exact := ladders[1][0])
        assert (optimization._search(bench, ladders, 1) or exact) is best
        if gain > 2 and limits[0] <= limits[1]:
            assert bench.measured == 5  # exact, plain int8, and three rungs of seven


@pytest.fixture
def speeds(monkeypatch):
    """Tests do not time things, so the search is told how fast each candidate is."""

    def use(speedup):
        def race(engine, exact, _):
            ratio = 1.0 if engine is exact else speedup(engine)
            return {"images_per_second": ratio, "speed_range": (ratio, ratio), "speedup": ratio, "faster": ratio > 1}

        monkeypatch.setattr(candidates, "race", race)
        monkeypatch.setattr(optimization, "_SAVINGS", (0.1, 0.3))

    return use


def test_int8_winner_runs_everywhere_and_is_not_inherited(cli, speeds, trained, photos, tmp_path):
    faster = iter([2, 3])
    speeds(lambda engine: next(faster) if isinstance(engine, OnnxEngine) else 1)
    result = cli("optimize", trained, photos, "--max-drop", 1, "--output", tmp_path, "--device", "cpu")
    assert (result["chosen"], result["search_images"], result["confirmation_images"]) == ("int8, merging 27%", 21, 21)
    assert cli("evaluate", tmp_path, photos)["accuracy"] == 1
    fast, exact = (
        Classifier(tmp_path, precision=p).predict(photos / "red/0.png")[0][0]["score"] for p in (None, "fp32")
    )
    assert 0 < abs(fast - exact) < 0.02
    model = ViTForImageClassification.from_pretrained(tmp_path)
    assert model.config.token_merging == result["token_merging"] == [8, 0]
    (tmp_path / "model.onnx").write_bytes(b"cut")
    assert "model.onnx is truncated" in cli("predict", tmp_path, photos, fails=True)
    model.save_pretrained(tmp_path)  # New weights must not be answered for by the old graph.
    assert len(cli("predict", tmp_path, photos)) == 42
    with pytest.raises(OSError, match="of its own"):
        Classifier(tmp_path, precision="int8")


def test_a_slower_variant_is_never_chosen(cli, speeds, trained, photos, tmp_path):
    speeds(lambda _: 0.9)
    flat = tmp_path / "flat"
    flat.mkdir()
    for i, file in enumerate(photos.glob("*/*")):
        shutil.copy(file, flat / f"{i}.png")
    text = cli("optimize", trained, flat, "--max-drop", 50, "--output", tmp_path / "out", text=True)
    assert "Nothing beats the exact model" in text and "% changed" in text
    assert Classifier(tmp_path / "out").predict(flat / "0.png") == Classifier(trained).predict(flat / "0.png")


def test_a_winner_that_fails_on_the_other_images_gives_way(cli, speeds, trained, photos, tmp_path, monkeypatch):
    speeds(lambda engine: 1 + engine.model.config.token_merging[0] / 100)
    monkeypatch.setattr(optimization, "_precisions", lambda _: ["fp32"])
    loss = candidates.Bench.loss

    def unlucky(self, engine, half):
        fails = half and engine.model.config.token_merging == [8, 0]
        return loss(self, engine, half) | ({"drop": 9.0} if fails else {})

    monkeypatch.setattr(candidates.Bench, "loss", unlucky)
    assert cli("optimize", trained, photos, "--max-drop", 1, "--output", tmp_path)["token_merging"] == [3, 0]


def test_a_stray_image_is_named_and_a_test_split_stays_out(tmp_path):
    for split, count in ("train", 2), ("test", 1):
        make_photos(tmp_path / "labelled" / split, count)
        shutil.copytree(make_photos(tmp_path / split, count) / "red", tmp_path / "flat" / split)
    assert len(optimization.choose_images(str(tmp_path / "flat"), ReadOptions(), None, 99)) == 2
    for folder in tmp_path / "labelled", tmp_path / "train":
        shutil.copy(tmp_path / "test/red/0.png", folder / "stray.png")
        with pytest.raises(ValueError, match=r"no label for .*stray\.png"):
            optimization.choose_images(str(folder), ReadOptions(), None, 99)
