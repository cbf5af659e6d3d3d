from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from helpers import tiny_model
from torch import nn

from vitkit.formats.graph import Graph
from vitkit.formats.onnx_format import to_engine_graph
from vitkit.formats.onnx_session import open_session
from vitkit.formats.runtime import import_onnxruntime, import_openvino
from vitkit.inference.engines.choice import int8_engine
from vitkit.inference.engines.fp8 import Fp8Linear, to_fp8
from vitkit.inference.engines.onnx_runtime import Int8Model, OnnxEngine
from vitkit.inference.engines.openvino import OpenVinoEngine
from vitkit.optimization.int8 import Channels, Int8Linear, to_int8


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
        error(Int8Linear(layer, Channels.of(x), 0.5)(x[6:]), layer(x[6:]))
        < 0.03
        < 0.3
        < error(layer((x / step).round() * step), layer(x))
    )


@pytest.mark.parametrize("scales_tokens", [False, True])
@pytest.mark.parametrize("shape", [(64, 96), (767, 40)])
@torch.no_grad()
def test_int8_weights_use_all_8_bits_and_cannot_overflow(shape, scales_tokens):
    """Inputs at the top of their range are the worst case for a CPU without VNNI."""
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(*shape), torch.ones(1, 20, shape[0])
    layer.weight.normal_()
    x[0, :, -1] = 0
    quantised, graph = Int8Linear(layer, Channels.of(x), 1.0, scales_tokens), Graph()
    graph.output("y", quantised.write(graph, graph.input("x", tuple(x.shape))), (1, 20, shape[1]))
    (by_onnx_runtime,), core = open_session(graph.serialised()).run(None, {"x": x.numpy()}), import_openvino().Core()
    in_openvino = core.compile_model(core.read_model(graph.serialised()), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    for found in by_onnx_runtime, in_openvino(x.numpy())[0]:
        torch.testing.assert_close(torch.from_numpy(found), quantised(x), atol=1e-3, rtol=1e-4)
    weights = quantised.weight.int()
    assert weights.abs().max() == 127 and (weights[:-1:2] + weights[1::2]).abs().max() <= 128


@torch.no_grad()
def test_int8_runs_on_openvino_and_an_earlier_releases_graph_on_onnx_runtime():
    model, pixels = tiny_model(0.02, hidden_size=192), torch.randint(256, (24, 3, 16, 16), dtype=torch.uint8)
    values = model.image_processor.standardize(pixels)
    graph = onnx.load_from_string(to_engine_graph(to_int8(model, values)))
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


def test_onnx_runtime_multiplies_in_integers(tmp_path):
    runtime, model = import_onnxruntime(), tiny_model(0.02)
    small, options = to_int8(model, torch.randn(24, 3, 16, 16)), runtime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "run.onnx")
    runtime.InferenceSession(to_engine_graph(small), options)
    operators = [node.op_type for node in onnx.load(tmp_path / "run.onnx").graph.node]
    assert operators.count("MatMulIntegerToFloat") == sum(isinstance(each, Int8Linear) for each in small.modules()) > 0


def test_fp8_rounds_like_three_mantissa_bits_and_leaves_the_original():
    model, x = tiny_model(), torch.randn(4, 3, 16, 16)
    exact, small = model(x).logits, to_fp8(model)
    assert sum(isinstance(m, Fp8Linear) for m in small.modules()) == 8 and 1e-3 < error(small(x).logits, exact) < 0.1
    assert torch.equal(model(x).logits, exact)
