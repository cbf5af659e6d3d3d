"""The graphs that OpenVINO and ONNX Runtime run, against the model in torch."""

import json
import platform

import numpy as np
import pytest
import torch
from helpers import make_photos, python, tiny_model

import vitkit
from vitkit import Classifier
from vitkit.formats.arrays import NetworkArrays, shapes_of
from vitkit.formats.network_graph import ACTIVATIONS, NetworkGraph, Wanted, first_block_read
from vitkit.formats.onnx_format import to_engine_graph
from vitkit.formats.opening import open_model
from vitkit.inference.engines import openvino
from vitkit.inference.engines.choice import engine_for
from vitkit.inference.engines.interpreter import NumpyEngine
from vitkit.inference.engines.onnx_runtime import OnnxEngine
from vitkit.inference.engines.pytorch import TorchEngine

pytestmark = pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="OpenVINO is for x86")
CPU = "cpu"
SIGLIP = {"use_cls_token": False, "pooling": "attention", "hidden_act": "gelu_pytorch_tanh", "summary_head": True}
DINOV2 = {"pooling": "cls_mean", "layerscale_value": 0.5, "num_register_tokens": 2, "summary_head": True}
SCORING = {"summary_head": True, "scored_blocks": [1, 2], "patch_scorers": 5, "image_size": 48, "patch_size": 8}
ARCHITECTURES = {
    "ViT": {},
    "DeiT": {"use_distillation_token": True, "head_hidden_size": 8, "qkv_bias": False},
    "DeiT with means": {"use_distillation_token": True, "pooling": "cls_mean", "norm_after_pooling": True},
    "DeiT with one head": {"use_distillation_token": True, "use_distillation_head": False, "pooling": "mean"},
    "SigLIP": SIGLIP,
    "SigLIP, merging": SIGLIP | {"token_merging": 3},
    "DINOv2": DINOV2,
    "DINOv2, merging all that it can": DINOV2 | {"token_merging": [99, 3]},
    "DINOv3": {"rotary_base": 100.0, "gated_mlp": True, "hidden_act": "silu", "num_register_tokens": 1},
    "CLIP": {"norm_before_blocks": True, "hidden_act": "quick_gelu"},
    "oblong and grey": {"image_size": [12, 24], "patch_size": [4, 8], "num_channels": 1, "token_merging": [0, 2]},
    "a patch head": {"patch_blocks": [1, 2], "num_register_tokens": 1},
    "patch scorers": SCORING,
    "patch scorers, merging": SCORING | {"token_merging": 3, "num_register_tokens": 1},
    "a root": {"num_labels": 1, "problem_type": "regression", "measured": {"root": 2, "least": 0.0}},
    "grades": {"num_labels": 1, "problem_type": "regression", "measured": {"snaps": True, "least": -1, "most": 1}},
    "wide": {"hidden_size": 96, "intermediate_size": 128, "summary_head": True},
} | {name: {"hidden_act": name} for name in ACTIVATIONS}


def pixels_for(model, count=16):
    shape = count, model.config.num_channels, *model.image_processor.output_size
    return torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0)).numpy()


@torch.no_grad()
def outputs_of(model, pixels):
    return model.outputs(model.image_processor.standardize(torch.from_numpy(pixels)), with_summaries=True)


def assert_close(found, expected):
    assert found.dtype == np.float32 and found.shape == expected.shape
    np.testing.assert_allclose(found, np.asarray(expected), atol=2e-5, rtol=1e-4)


def graph_engines(model):
    arrays, processor = NetworkArrays.of(model), model.image_processor
    in_numpy = NumpyEngine(NetworkGraph(arrays).graph, processor)
    return in_numpy, openvino.OpenVinoEngine(arrays), OnnxEngine(to_engine_graph(arrays), processor)


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setattr(openvino, "computing_cores", lambda: 2)


@pytest.mark.parametrize("changes", ARCHITECTURES.values(), ids=ARCHITECTURES)
def test_all_graphs_give_the_models_answers(changes):
    model = tiny_model(**changes)
    pixels = pixels_for(model)
    expected = outputs_of(model, pixels)
    for engine in graph_engines(model):
        found = engine(pixels)
        assert_close(found.logits, expected.logits)
        assert_close(found.pooled, expected.pooled)
    assert shapes_of(model.config) == {name: tensor.shape for name, tensor in model.state_dict().items()}


@pytest.mark.parametrize(("name", "block"), [("SigLIP", 1), ("DINOv2", 1), ("CLIP", 0)])
def test_features_and_the_tokens_before_a_block(name, block):
    model = tiny_model(**ARCHITECTURES[name])
    pixels, wanted = pixels_for(model), Wanted(features_only=True, tokens_before=block)
    engines = openvino.OpenVinoEngine(NetworkArrays.of(model), wanted=wanted), TorchEngine(model, CPU, wanted=wanted)
    for found, expected in zip(*(engine(pixels) for engine in engines), strict=True):
        assert_close(found, expected)


@pytest.mark.parametrize(("unread", "first"), [(0, 0), (1, 1), (3, 2)])
def test_summaries_that_the_head_ignores_are_left_out(unread, first):
    model = tiny_model(**DINOV2, num_hidden_layers=3)
    model.summary_scaler.gain[model.config.pooled_width :].view(3, -1)[:unread] = 0
    pixels = pixels_for(model)
    assert first_block_read(NetworkArrays.of(model)) == first
    for engine in graph_engines(model):
        assert_close(engine(pixels).logits, outputs_of(model, pixels).logits)


def test_bf16_stays_near_the_exact_answers():
    """Without instructions for it, OpenVINO computes this graph in fp32."""
    model = tiny_model(**SIGLIP)
    pixels = pixels_for(model, 1)
    found = openvino.OpenVinoEngine(NetworkArrays.of(model), "bf16")(pixels).logits
    np.testing.assert_allclose(found, outputs_of(model, pixels).logits.numpy(), atol=0.1, rtol=0.05)


def test_a_few_images_compile_nothing(monkeypatch):
    monkeypatch.setattr(openvino, "import_openvino", None)
    model = tiny_model()
    pixels = pixels_for(model, 7)
    assert_close(openvino.OpenVinoEngine(NetworkArrays.of(model))(pixels).logits, outputs_of(model, pixels).logits)


def test_single_images_come_to_share_all_the_cores():
    model = tiny_model()
    engine, pixels = openvino.OpenVinoEngine(NetworkArrays.of(model)), pixels_for(model, 10)
    assert_close(np.concatenate([engine(image[None]).logits for image in pixels]), outputs_of(model, pixels).logits)
    assert list(engine._idle) == [1]


@pytest.mark.parametrize(("count", "also_absent"), [(1, ["openvino", "onnx", "huggingface_hub"]), (12, [])])
def test_a_folder_predicts_without_torch(photos, tmp_path, count, also_absent):
    tiny_model(0.02, hidden_size=192, **SIGLIP).save_pretrained(tmp_path / "base")
    model, files = vitkit.train(photos, tmp_path / "model", model=tmp_path / "base").output, photos.glob("red/*")
    files = sorted(files)[:count]
    absent = f"import sys; sys.modules.update(dict.fromkeys({['torch', 'transformers', *also_absent]}))\n"
    done = python("-c", absent + "from vitkit.cli import main; sys.exit(main())", "predict", model, *files, "--json")
    answers, opened = [json.loads(line) for line in done.stdout.splitlines()], open_model(model, as_transformers=True)
    logits = outputs_of(opened, np.stack([opened.image_processor.pixels(file) for file in files])).logits
    assert [each["predictions"][0]["score"] for each in answers] == pytest.approx(
        logits.softmax(1).amax(1).tolist(), abs=1e-4
    )
    assert all(each["status"] for each in answers)


def test_torch_takes_what_the_graph_cannot_express(monkeypatch):
    from peft import LoraConfig

    wide = {"noise": 0.02, "hidden_size": 192}
    assert isinstance(engine_for(tiny_model(**wide), CPU), openvino.OpenVinoEngine)
    adapted = tiny_model(**wide)
    adapted.add_adapter(LoraConfig(target_modules=["fc1"], init_lora_weights=False))
    for model in adapted, tiny_model(**wide, hidden_act="mish"):
        pixels = pixels_for(model)
        assert_close(engine_for(model, CPU)(pixels).logits, outputs_of(model, pixels).logits)
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    assert isinstance(engine_for(tiny_model(**wide), CPU), TorchEngine)


def test_openvino_runs_without_loading_its_telemetry(tmp_path):
    tiny_model(0.02, hidden_size=192).save_pretrained(tmp_path / "model")
    photos, home = sorted(make_photos(tmp_path / "photos", 6).glob("*/*")), tmp_path / "home"
    home.mkdir()
    program = """
import sys
sys.modules["openvino_telemetry"] = None  # If the guard fails, this test must send nothing.
from vitkit import Classifier
print(Classifier(sys.argv[1], device="cpu").predict(sys.argv[2:])[0][0]["score"])
assert "openvino" in sys.modules
assert not [name for name in sys.modules if name.startswith("openvino.tools.ovc")]
from openvino import convert_model  # A program's own use of it still works.
"""
    done = python("-c", program, tmp_path / "model", *photos, env={"HOME": str(home), "OMP_NUM_THREADS": "1"})
    alone = Classifier(tmp_path / "model", device="cpu").predict(photos[0])[0][0]["score"]
    assert float(done.stdout) == pytest.approx(alone, abs=1e-5)
    assert not list(home.iterdir())


def test_a_forked_process_gets_the_same_answers_and_ends(tmp_path):
    tiny_model(0.02, hidden_size=192, image_size=64, patch_size=16).save_pretrained(tmp_path / "model")
    program = """
import faulthandler, os, sys
from vitkit import Classifier
model, *photos = sys.argv[1:]
used = Classifier(model, device="cpu")
scores = [answer[0]["score"] for answer in used.predict(photos * 2)]
assert "openvino" in sys.modules
if not os.fork():
    faulthandler.dump_traceback_later(60, exit=True)
    for classifier in used, Classifier(model, device="cpu"):
        assert all(abs(answer[0]["score"] - score) < 1e-5 for answer, score in zip(classifier.predict(photos), scores))
    sys.exit()
assert os.wait()[1] == 0
"""
    photos = make_photos(tmp_path / "photos", 6).glob("*/*")
    python("-c", program, tmp_path / "model", *photos, env={"OMP_NUM_THREADS": "2"})
