import json
import shutil
import time
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import COLOURS, make_photos, picture, python, tiny_model
from safetensors.torch import load_file

import vitkit
from vitkit import Classifier, ViTForImageClassification
from vitkit.data.options import ReadOptions
from vitkit.features import encoder
from vitkit.formats.arrays import arrays_of
from vitkit.heads.features import LogitsAndPooled
from vitkit.inference.engines.pytorch import TorchEngine
from vitkit.inference.training_set import TrainingSet
from vitkit.optimization import reshaping, runner, search
from vitkit.optimization.judges import JudgingData
from vitkit.optimization.runner import Runner, Timing
from vitkit.training.time_limit.clock import Clock


@pytest.fixture
def speeds(monkeypatch):
    """Tests do not time things, so the search is told how fast each precision is. It tries no other, and no shape."""

    def use(**speedups):
        def race(candidate, exact):
            ratio = speedups.get(candidate.precision, 1.0)
            return Timing(100 * ratio, (ratio, ratio), ratio, ratio > 1)

        monkeypatch.setattr(search, "race", race)
        monkeypatch.setattr(search, "lower_precisions", lambda *_: list(speedups))

    monkeypatch.setattr(Runner, "rate", lambda _: 1000)
    monkeypatch.setattr(reshaping.Reshaper, "cheapest", lambda _: None)
    return use


@pytest.fixture(scope="module")
def unseen(tmp_path_factory):
    """120 images, of which the models have been trained on 42."""
    return make_photos(tmp_path_factory.mktemp("data") / "unseen", 40)


def original_of(model, data, tmp_path):
    clock = Clock(3, time.monotonic(), torch.device("cpu"))
    return search.BudgetSearch.begin(
        str(model), JudgingData(str(data), ReadOptions()), 1, tmp_path / "out", clock
    ).original


def judges_of(data, tmp_path, known=None, **options):
    return JudgingData(str(data), ReadOptions(), **options).judges("", tiny_model().config, known, tmp_path / "out")


def test_int8_winner_runs_everywhere_and_is_not_inherited(cli, speeds, trained, photos, unseen, tmp_path):
    out = tmp_path / "out"
    speeds(int8=3, bf16=2)
    result = cli("optimize", trained, unseen, "--max-drop", 3, "--output", out, "--device", "cpu")
    assert (result["chosen"], result["images"]) == ("int8", 78)
    assert [each["overall"] is None for each in result["candidates"]] == [False, False, True]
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
    (out / "model.onnx").write_bytes(b"cut")
    assert "model.onnx is truncated" in cli("predict", out, photos, fails=True)
    model.save_pretrained(out)  # New weights must not be answered for by the old graph.
    assert len(cli("predict", out, photos)) == 42
    with pytest.raises(OSError, match="of its own"):
        Classifier(out, precision="int8")


def test_an_activation_that_int8_lacks_still_gets_the_other_precisions(cli, speeds, unseen, tmp_path, monkeypatch):
    tiny_model(id2label=dict(enumerate(COLOURS)), hidden_act="mish").save_pretrained(tmp_path / "model")
    speeds(int8=3, bf16=2)
    monkeypatch.setattr(search, "lower_precisions", runner.lower_precisions)
    monkeypatch.setattr(runner, "fast_half_precision", lambda _: True)
    result = cli("optimize", tmp_path / "model", unseen, "--max-drop", 99, "--output", tmp_path / "out")
    assert result["chosen"] == "bf16" and "activation mish" in cli.err


def test_a_precision_that_overflows_is_passed_over(cli, speeds, trained, unseen, tmp_path, monkeypatch):
    speeds(bf16=3, int8=2)
    run = TorchEngine.__call__

    def overflowing(engine, pixels):
        is_half = next(engine.model.vit.parameters()).dtype != torch.float32
        return run(engine, pixels).map(lambda each: each * torch.inf if is_half else each)

    monkeypatch.setattr(TorchEngine, "__call__", overflowing)
    assert cli("optimize", trained, unseen, "--max-drop", 9, "--output", tmp_path / "out")["chosen"] == "int8"
    assert "bf16 is left out" in cli.err


def test_int8_is_calibrated_on_the_unlabelled_images(cli, speeds, headed, photos, tmp_path):
    speeds(int8=2)
    more, graph = make_photos(tmp_path / "secret", 3, names=("red",)), tmp_path / "out/model.onnx"
    command = "optimize", headed, photos, "--max-drop", 50, "--output", graph.parent, "--overwrite"
    cli(*command)
    usual = graph.read_bytes()
    (more / "cut.png").touch()
    assert "cut.png" in cli(*command, "--unlabelled", more, fails=True) + cli.err
    result = cli(*command, "--unlabelled", more, "--skip-unreadable")
    assert (result["images"], result["skipped_images"]) == (42, 1) and graph.read_bytes() != usual
    assert not any(b"secret" in file.read_bytes() for file in graph.parent.iterdir())


def test_the_statuses_stay_like_those_of_the_exact_model(headed, unseen, tmp_path):
    shape = original_of(headed, unseen, tmp_path).shape
    abstainer, (logits, pooled) = shape.known.abstainer, shape.answers
    rounded = LogitsAndPooled(logits, pooled + 0.15 * pooled.std() * np.random.default_rng(0).normal(size=pooled.shape))
    exact, as_it_was = abstainer.statuses(logits, pooled), abstainer.statuses(*rounded)
    allowed = search._allowing_for(abstainer, shape.answers, rounded).statuses(*rounded)
    assert as_it_was.count("sure") < 0.5 * exact.count("sure") and "unknown" not in allowed
    assert allowed.count("sure") == pytest.approx(exact.count("sure"), abs=15)


def test_a_slower_variant_is_never_chosen(cli, speeds, trained, unseen, tmp_path):
    speeds(bf16=0.9)
    flat = tmp_path / "flat"
    flat.mkdir()
    for i, file in enumerate(unseen.glob("*/*")):
        shutil.copy(file, flat / f"{i}.png")
    text = cli("optimize", trained, flat, "--max-drop", 50, "--output", tmp_path / "out", text=True)
    assert "Nothing beats the exact model" in text and "% changed" in text and "too slow" in text
    assert Classifier(tmp_path / "out").predict(flat / "0.png") == Classifier(trained).predict(flat / "0.png")


def test_too_few_images_get_the_safer_variant(cli, speeds, trained, photos, tmp_path):
    speeds(bf16=2)
    text = cli("optimize", trained, photos, "--max-drop", 0.001, "--output", tmp_path, text=True)
    assert "too few to vouch" in text and "exact model" in text
    assert "trained on these images" in cli.err


@pytest.mark.parametrize("judged_on", ["new", "left out", "learnt", "unknown"])
def test_only_new_images_give_a_promise(cli, speeds, trained, headed, photos, unseen, tmp_path, judged_on):
    speeds(bf16=2)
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
    assert notes["lesson"] == vars(TrainingSet.of_model(headed).head_settings) == expected


def test_a_model_without_hashes_cannot_tell_new_images(headed, photos, tmp_path):
    known = TrainingSet.of_model(headed)
    assert judges_of(photos, tmp_path, replace(known, digests=known.digests[:0], head_settings=None)).kind == "unknown"


@pytest.mark.parametrize(
    ("options", "kind", "count"),
    [({}, "left out", 42 + 24), ({"most_images": 30}, "left out", 30), ({"split": "validation"}, "new", 24)],
)
def test_no_copy_of_a_training_image_judges_as_a_new_one(headed, photos, tmp_path, options, kind, count):
    shutil.copytree(photos, tmp_path / "data/train")
    make_photos(tmp_path / "data/validation", 22)  # 42 of them are the training images
    judges = judges_of(tmp_path / "data", tmp_path, TrainingSet.of_model(headed), **options)
    assert (judges.kind, len(judges.images), len(judges.train)) == (kind, count, 42)


def test_some_of_the_training_images_are_left_out_of_a_head_that_stands_in(headed, photos, tmp_path):
    data = shutil.copytree(photos, tmp_path / "data", ignore=shutil.ignore_patterns("1?.png"))
    judges = judges_of(data, tmp_path, TrainingSet.of_model(headed))
    assert (judges.kind, len(judges.images), judges.train) == ("left out", 30, None)
    assert judges.at_most(11).kind == "learnt"


def test_unreadable_images_are_skipped_only_when_asked(cli, speeds, headed, photos, tmp_path):
    speeds()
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


def test_images_that_the_head_learnt_from_are_judged_as_new_ones(base, tmp_path):
    for i in range(120):  # The labels are arbitrary, so the head can only learn them by heart.
        (tmp_path / f"photos/{i % 2}").mkdir(parents=True, exist_ok=True)
        picture((99, 99, 99), i).save(tmp_path / f"photos/{i % 2}/{i}.png")
    model = vitkit.train(tmp_path / "photos", tmp_path / "model", model=base).output
    found = original_of(model, tmp_path / "photos", tmp_path)
    answers = found.shape.left_out, found.shape.answers.logits
    left_out, fitted = (found.reference.loss(logits).accuracy for logits in answers)
    assert left_out < min(0.65, fitted - 0.05)


def test_a_stray_image_is_named_and_a_test_split_stays_out(tmp_path):
    for split, count in ("train", 21), ("test", 1):
        make_photos(tmp_path / "labelled" / split, count)
        shutil.copytree(make_photos(tmp_path / split, count) / "red", tmp_path / "flat" / split)
    assert len(judges_of(tmp_path / "flat", tmp_path).images) == 21
    for folder in tmp_path / "labelled", tmp_path / "train":
        shutil.copy(tmp_path / "test/red/0.png", folder / "stray.png")
        with pytest.raises(ValueError, match=r"no label for .*stray\.png"):
            judges_of(folder, tmp_path)


def test_the_exact_model_is_exact_on_a_cpu_with_bf16(photos, tmp_path, monkeypatch):
    def rounding(model, device, precision, **options):
        return TorchEngine(arrays_of(model).in_torch(), device, precision, **options)

    monkeypatch.setattr(encoder.openvino, "suits", lambda model, device, precision, wanted: precision == "bf16")
    monkeypatch.setattr(encoder, "engine_for", rounding)
    tiny_model(0.2).save_pretrained(tmp_path / "base")
    model = vitkit.train(photos, tmp_path / "model", model=tmp_path / "base").output
    found = original_of(model, photos, tmp_path)
    exact, _ = Classifier(model).logits_and_pooled(found.judges.images, "")
    np.testing.assert_allclose(found.shape.answers.logits, exact, atol=1e-4, rtol=1e-4)
