"""Run a graph in numpy. It starts at once, where a runtime would first have to load, compile and repack."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from ...formats.graph import Graph, Value
from ...preprocessor import Preprocessor
from . import EngineOutputs

FEWEST_COMPILED = 8  # images. It answers fewer before any other engine has started.
_SLOPE = (2 / np.pi) ** 0.5


class NumpyEngine:
    device = "cpu"

    def __init__(self, graph: Graph, processor: Preprocessor, batch_size: int | None = None) -> None:
        self._graph, self.batch_size = graph, batch_size or FEWEST_COMPILED
        self._offset, self._gain = processor.normalisation()

    def __call__(self, pixels: np.ndarray) -> EngineOutputs:
        inputs = (image[None] * self._gain + self._offset for image in pixels)
        return EngineOutputs.joined([EngineOutputs(**run_graph(self._graph, each)) for each in inputs])


def run_graph(graph: Graph, pixel_values: np.ndarray) -> dict[Value, np.ndarray]:
    values = graph.constants | {"pixel_values": pixel_values}
    last_use = {name: node for node in graph.nodes for name in node.inputs}
    with np.errstate(all="ignore"):  # The caller looks for outputs that are not finite.
        for node in graph.nodes:
            results = _OPERATORS[node.operator](*map(values.get, node.inputs), **node.attributes)
            values.update(zip(node.outputs, results if len(node.outputs) > 1 else [results], strict=True))
            for name in {name for name in node.inputs if last_use[name] is node}:
                del values[name]
    return {name: values[name] for name in graph.outputs}


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, axes, keepdims=1: function(x, axis=tuple(axes), keepdims=bool(keepdims))


def _layer_norm(x: np.ndarray, weight: np.ndarray, bias: Any = 0, epsilon: float = 1e-5) -> np.ndarray:
    x = x - x.mean(-1, keepdims=True)
    x *= (np.vecdot(x, x)[..., None] / x.shape[-1] + epsilon) ** -0.5
    return x * weight + bias


def _softmax(x: np.ndarray, axis: int) -> np.ndarray:
    x = x - x.max(axis, keepdims=True)
    x /= np.exp(x, out=x).sum(axis, keepdims=True)
    return x


def _gelu(x: np.ndarray, approximate: str = "none") -> np.ndarray:
    if approximate == "tanh":
        return (np.tanh((x * x * (0.044715 * _SLOPE) + _SLOPE) * x) + 1) * x * 0.5  # So ordered, it needs one array.
    from scipy.special import ndtr

    return x * ndtr(x)


def _top_k(x: np.ndarray, count: np.ndarray, largest: int = 1) -> tuple[np.ndarray, np.ndarray]:
    order = np.argsort(-x if largest else x, kind="stable")[..., : count.item()]
    return np.take_along_axis(x, order, -1), order


_OPERATORS: dict[str, Callable[..., Any]] = {
    **{"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide, "Pow": np.power, "MatMul": np.matmul},
    **{"Log": np.log, "Sin": np.sin, "Sqrt": np.sqrt, "Tanh": np.tanh, "Clip": np.clip, "Max": np.maximum},
    **{"Equal": np.equal, "Less": np.less, "Where": np.where, "CumSum": np.cumsum, "Reshape": np.reshape},
    **{"Gelu": _gelu, "LayerNormalization": _layer_norm, "Softmax": _softmax, "TopK": _top_k},
    "ArgMax": lambda x, axis, keepdims: x.argmax(axis, keepdims=bool(keepdims)),
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Gather": partial(np.take, axis=0),
    "Mean": lambda *parts: reduce(np.add, parts) / len(parts),
    "ReduceL2": _reduction(np.linalg.vector_norm),
    "ReduceMax": _reduction(np.max),
    "ReduceMean": _reduction(np.mean),
    "ReduceMin": _reduction(np.min),
    "ReduceSum": _reduction(np.sum),
    "ReduceSumSquare": _reduction(lambda x, **how: np.square(x).sum(**how)),
    "Relu": lambda x: np.maximum(x, 0),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Slice": lambda x, start, end, axis: x.take(range(start.item(), end.item()), axis.item()),
    "Split": lambda x, axis, num_outputs: np.split(x, num_outputs, axis),
    "Transpose": lambda x, perm=None: x.transpose(perm),
}
