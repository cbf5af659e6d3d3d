"""The network as a graph that is quick to download.

Its weights are stored in 8 bits, and become floats again as it loads. Rounding what flows through the layers too would
need data to calibrate on, and would still cost accuracy. Under a patch head they keep 16 bits, since to that head any
rounding makes a patch look less usual.
"""

import torch
from torch import Tensor

from ..formats.graph import Value
from ..formats.network_graph import ACTIVATIONS, NetworkGraph
from ..formats.onnx_format import require_one_file
from ..network import Network

_LEVELS = 127
_LONGEST_RUN = 64  # weights that share a step
_FEWEST_ROUNDED = 1024  # weights in a layer


def small_graph(model: Network) -> bytes:
    """From a batch of normalised RGB `pixel_values` to their `logits` and `pooled` vectors."""
    require_one_file(model)
    if model.config.hidden_act not in ACTIVATIONS:
        raise NotImplementedError(f"the activation {model.config.hidden_act}")
    if model.config.num_channels not in (1, 3):
        raise NotImplementedError(f"images of {model.config.num_channels} channels")
    network = _SmallGraph(model)
    network.give_logits()
    network.give_pooled()
    return network.graph.serialised(any_batch=True)


class _SmallGraph(NetworkGraph):
    def _pixels(self, channels: int, height: int, width: int) -> Value:
        """transformers.js gives a grey model RGB too."""
        g, rgb = self.graph, super()._pixels(3, height, width)
        luma = torch.tensor([0.299, 0.587, 0.114]).view(3, 1, 1)
        return rgb if channels == 3 else g("ReduceSum", g("Mul", rgb, luma), [1])

    def _weight(self, weight: Tensor) -> Value:
        if weight.numel() < _FEWEST_ROUNDED:
            return super()._weight(weight)
        from onnx import TensorProto

        g, (outputs, inputs) = self.graph, weight.shape
        if self._config.patch_blocks:
            return g("Cast", weight.T.half(), to=TensorProto.FLOAT)
        run = max(length for length in range(1, _LONGEST_RUN + 1) if inputs % length == 0)
        runs = weight.T.reshape(-1, run, outputs)
        steps = (runs.abs().amax(1, keepdim=True) / _LEVELS).half().clamp(min=2**-24)
        levels = (runs / steps).round().clamp(-_LEVELS, _LEVELS).to(torch.int8)
        # ONNX Runtime works these out once, whereas it would run DequantizeLinear for every image.
        restored = g("Mul", g("Cast", levels, to=TensorProto.FLOAT), g("Cast", steps, to=TensorProto.FLOAT))
        return g("Reshape", restored, [inputs, outputs])
