import pytest
import torch
from helpers import tiny_model
from torch import nn

from vitkit.formats.graph import Graph
from vitkit.formats.onnx_session import open_session
from vitkit.inference.engines.fp8 import Fp8Linear, to_fp8
from vitkit.optimization.int8 import Int8Linear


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


def test_fp8_rounds_like_three_mantissa_bits_and_leaves_the_original():
    model, x = tiny_model(), torch.randn(4, 3, 16, 16)
    exact, small = model(x).logits, to_fp8(model)
    assert sum(isinstance(m, Fp8Linear) for m in small.modules()) == 8 and 1e-3 < error(small(x).logits, exact) < 0.1
    assert torch.equal(model(x).logits, exact)
