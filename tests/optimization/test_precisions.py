from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from helpers import tiny_model

from vitkit.formats.arrays import NetworkArrays
from vitkit.formats.graph import Graph
from vitkit.formats.onnx_format import to_engine_graph
from vitkit.formats.onnx_session import open_session
from vitkit.formats.runtime import import_onnxruntime, import_openvino
from vitkit.inference.engines.choice import int8_engine
from vitkit.inference.engines.fp8 import Fp8Linear, to_fp8
from vitkit.inference.engines.int8 import Inputs, Int8Linear, to_int8
from vitkit.inference.engines.onnx_runtime import Int8Model, OnnxEngine
from vitkit.inference.engines.openvino import OpenVinoEngine, _round_gelus


def error(ours, exact):
    ours, exact = (torch.as_tensor(each).detach() for each in (ours, exact))
    return float((ours - exact).norm() / exact.norm())


def noise():
    return np.random.default_rng(0).integers(256, size=(24, 3, 16, 16), dtype=np.uint8)


def quantised(weight, x):
    seen = Inputs()
    seen.add(x)
    return Int8Linear.of(weight, None, seen)


@pytest.mark.parametrize("outlier", [np.s_[:, 3], np.s_[3]], ids=["channel", "token"])
def test_an_outlier_costs_the_rest_nothing(outlier):
    weight, x = np.random.default_rng(0).standard_normal((2, 64, 64), np.float32)
    x[outlier] *= 200
    if isinstance(outlier, tuple):
        weight[outlier] /= 200
    step, exact = np.ptp(x) / 255, x[4:] @ weight.T
    assert (
        error(quantised(weight, x)(x)[4:], exact) < 0.03 < 0.3 < error(np.rint(x[4:] / step) * step @ weight.T, exact)
    )


@pytest.mark.parametrize("shape", [(96, 64), (40, 767)])
def test_int8_weights_use_all_8_bits_and_cannot_overflow(shape):
    """Inputs at the top of their range are the worst case for a CPU without VNNI."""
    layer, graph = (
        quantised(np.random.default_rng(0).standard_normal(shape, np.float32), np.ones((9, shape[1]), "f")),
        Graph(),
    )
    x = np.ones((1, 20, 1), np.float32) / layer.gain
    x[0, :, -1], x[0, 5] = 0, 0
    graph.output("y", layer.write(graph, graph.input("x", x.shape)), (1, 20, shape[0]))
    (by_onnx_runtime,), core = open_session(graph.serialised()).run(None, {"x": x}), import_openvino().Core()
    in_openvino = core.compile_model(core.read_model(graph.serialised()), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    for found in by_onnx_runtime, in_openvino(x)[0]:
        np.testing.assert_allclose(found, layer(x), atol=1e-3, rtol=1e-4)
    weights = layer.weight.astype(int)
    assert 126 <= max(abs(weights).max(), abs(weights[:-1:2] + weights[1::2]).max()) <= 128


def test_a_layer_that_rounding_would_ruin_stays_in_float():
    model = tiny_model(0.02)
    model.vit.encoder.blocks[1].norm2.bias.data += 1000 * torch.randn(32)  # It drowns what tells tokens apart.
    small = to_int8(NetworkArrays.of(model), noise())
    assert "vit.encoder.blocks.1.fc1" not in small.quantised and "vit.encoder.blocks.0.fc2" in small.quantised


@torch.no_grad()
def test_int8_runs_on_openvino_and_an_earlier_releases_graph_on_onnx_runtime():
    model, pixels = tiny_model(0.02, hidden_size=192), torch.from_numpy(noise())
    values = model.image_processor.standardize(pixels)
    graph = onnx.load_from_string(to_engine_graph(to_int8(NetworkArrays.of(model), noise())))
    small = Int8Model(model.config, model.image_processor, graph.SerializeToString())
    engine = int8_engine(small)
    assert isinstance(engine, OpenVinoEngine)
    assert 1e-4 < error(torch.from_numpy(engine(pixels.numpy()).logits), model(values).logits) < 0.1
    with pytest.raises(OSError, match=r"model\.onnx is truncated"):
        int8_engine(replace(small, graph=small.graph[:9999], file="model.onnx"))

    weight, step = np.ones((16, 3), np.int8), np.ones(3, np.float32)
    constants = [onnx.numpy_helper.from_array(*each) for each in [(weight, "weight"), (step, "step")]]
    graph.graph.initializer.extend(constants)
    inputs = ["pixel_values", "weight", "step"]
    graph.graph.node.append(onnx.helper.make_node("DynamicQuantizeMatMul", inputs, ["old"], domain="com.microsoft"))
    graph.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    assert isinstance(int8_engine(replace(small, graph=graph.SerializeToString())), OnnxEngine)


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_the_gelu_between_int8_layers_is_near_everywhere(approximate):
    x, graph, core = (
        torch.cat([torch.linspace(-8, 8, 998), torch.tensor([-1e4, 1e4])]),
        Graph(),
        import_openvino().Core(),
    )
    graph.output("y", graph("Gelu", graph.input("x", (1000,)), approximate=approximate), (1000,))
    _round_gelus(model := core.read_model(graph.serialised()))
    found = core.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(x.numpy())[0]
    assert 1e-4 < abs(found - torch.nn.functional.gelu(x).numpy()).max() < 1e-3


def test_onnx_runtime_multiplies_in_integers(tmp_path):
    runtime, model = import_onnxruntime(), tiny_model(0.02)
    small, options = to_int8(NetworkArrays.of(model), noise()), runtime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "run.onnx")
    runtime.InferenceSession(to_engine_graph(small), options)
    operators = [node.op_type for node in onnx.load(tmp_path / "run.onnx").graph.node]
    assert operators.count("MatMulIntegerToFloat") == len(small.quantised) == 8


def test_fp8_rounds_like_three_mantissa_bits_and_leaves_the_original():
    model, x = tiny_model(), torch.randn(4, 3, 16, 16)
    exact, small = model(x).logits, to_fp8(model)
    assert sum(isinstance(m, Fp8Linear) for m in small.modules()) == 8 and 1e-3 < error(small(x).logits, exact) < 0.1
    assert torch.equal(model(x).logits, exact)
