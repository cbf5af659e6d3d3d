"""The network as a graph that is quick to download.

Its weights are stored in 8 bits, and become floats again as it loads. Rounding what flows through the layers too would
need data to calibrate on, and would still cost accuracy. Under a patch head they keep 16 bits, since to that head any
rounding makes a patch look less usual.
"""

import numpy as np
import torch
import torch.nn.functional as F

from ..formats.arrays import NetworkArrays
from ..formats.graph import Value
from ..formats.network_graph import ACTIVATIONS, NetworkGraph
from ..formats.onnx_format import notes_of, require_one_file
from ..formats.onnx_session import open_session
from ..network import Network

_TOLERANCE = 0.25  # of the largest logit, or of 4 if that is more; rounding costs far less, even on pictures so strange
_LEVELS = 127
_LONGEST_RUN = 64  # weights that share a step
_FEWEST_ROUNDED = 1024  # weights in a layer


def small_graph(model: Network, takes_rgb: bool) -> tuple[bytes, float]:
    """From a batch of normalised `pixel_values` to their `logits` and `pooled` vectors; and how far the logits move.

    If it `takes_rgb`, it does so even for a grey model, as transformers.js would have it.
    """
    require_one_file(model)
    if model.config.hidden_act not in ACTIVATIONS:
        raise NotImplementedError(f"the activation {model.config.hidden_act}")
    if takes_rgb and model.config.num_channels not in (1, 3):
        raise NotImplementedError(f"images of {model.config.num_channels} channels")
    network = (_RgbGraph if takes_rgb else _SmallGraph)(NetworkArrays.of(model))
    graph = network.graph.serialised(notes_of(model), any_batch=True)
    return graph, _checked_difference(model, graph, 3 if takes_rgb else model.config.num_channels)


def _checked_difference(model: Network, graph: bytes, channels: int) -> float:
    """On two pictures of blotches."""
    processor = model.image_processor
    colours = torch.rand(2, processor.num_channels, 6, 6, generator=torch.Generator().manual_seed(0))
    offset, gain = map(torch.from_numpy, processor.normalisation())
    pixels = 255 * F.interpolate(colours, processor.output_size, mode="bilinear") * gain + offset
    ours, given = model.outputs(pixels).logits, pixels.expand(-1, channels, -1, -1).contiguous()
    (theirs,) = open_session(graph).run(["logits"], {"pixel_values": given.numpy()})
    gap = (torch.from_numpy(theirs) - ours).abs().max().item()
    if not gap <= _TOLERANCE * max(4.0, ours.abs().max().item()):
        raise ValueError(
            f"with 8-bit weights, the model's logits change by {gap:.2g}, so nothing was written; "
            "use `vitkit serve`, or --format standalone --exact"
        )
    return gap


class _SmallGraph(NetworkGraph):
    def _weight(self, weight: np.ndarray) -> Value:
        if weight.size < _FEWEST_ROUNDED:
            return super()._weight(weight)
        from onnx import TensorProto

        g, (outputs, inputs) = self.graph, weight.shape
        if self._config.patch_blocks:
            return g("Cast", weight.T.astype(np.float16), to=TensorProto.FLOAT)
        run = max(length for length in range(1, _LONGEST_RUN + 1) if inputs % length == 0)
        runs = weight.T.reshape(-1, run, outputs)
        steps = (np.abs(runs).max(1, keepdims=True) / _LEVELS).clip(min=2**-24).astype(np.float16)
        levels = (runs / steps).round().clip(-_LEVELS, _LEVELS).astype(np.int8)
        # ONNX Runtime works these out once, whereas it would run DequantizeLinear for every image.
        restored = g("Mul", g("Cast", levels, to=TensorProto.FLOAT), g("Cast", steps, to=TensorProto.FLOAT))
        return g("Reshape", restored, [inputs, outputs])


class _RgbGraph(_SmallGraph):
    def _pixels(self, channels: int, height: int, width: int) -> Value:
        g, rgb = self.graph, super()._pixels(3, height, width)
        luma = np.array([0.299, 0.587, 0.114], np.float32)[:, None, None]
        return rgb if channels == 3 else g("ReduceSum", g("Mul", rgb, luma), [1])
