"""Run a model on OpenVINO, one image to a core."""

import ctypes
import importlib.util
import math
import os
import platform
import threading
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from importlib.metadata import version
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

import numpy as np

from ...formats.arrays import NetworkArrays
from ...formats.graph import Graph, Value
from ...formats.network_graph import ACTIVATIONS, ANSWERS, NetworkGraph, Wanted
from ...formats.runtime import import_openvino
from ...support.machine import computing_cores, fast_half_precision, release_freed_memory
from . import Engine, EngineOutputs
from .interpreter import FEWEST_COMPILED, NumpyEngine
from .onnx_runtime import Int8Model, OnnxEngine
from .workers import IMAGES_PER_WORKER, has_lost_threads, prepare_for_forks, workers

if TYPE_CHECKING:
    from ...network import Network

_NARROWEST = 192  # A narrower model's work is too little to repay compiling it.
_PRECISIONS = "fp32", "bf16", "int8"
_COMPILED: "WeakSet[SimpleQueue[Any]]" = WeakSet()


def _never_free_compiled() -> None:
    """In a forked process. Freeing a compiled model joins its threads, which are not there, and that aborts."""
    for requests in _COMPILED:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(requests))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_never_free_compiled)


def _gelu(g: Graph, x: Value) -> Value:
    half = g("Mul", x, 0.5)
    return g("Add", half, g("Mul", half, g("Erf", g("Mul", x, 0.5**0.5))))


def _gelu_tanh(g: Graph, x: Value) -> Value:
    """(1 + tanh u) / 2 is the sigmoid of 2u."""
    gain = 2 * math.sqrt(2 / math.pi)
    return g("Mul", x, g("Sigmoid", g("Mul", x, g("Add", g("Mul", g("Mul", x, x), 0.044715 * gain), gain))))


# OpenVINO fuses a GELU that it recognises into the layer before, which in fp32 then gets a slower kernel.
_DISGUISED = {"gelu": _gelu, "gelu_pytorch_tanh": _gelu_tanh, "gelu_new": _gelu_tanh}


def _round_gelus(model: Any) -> None:
    """Swap each GELU for ReLU less a polynomial dip, which is within 0.001 of it, and a twentieth off int8's time.

    bf16 holds its constants exactly. The saved graph keeps GELU, since ONNX Runtime would not fuse these steps.
    """
    ops = import_openvino().opset13
    for gelu in [node for node in model.get_ops() if node.get_type_name() == "Gelu"]:
        x = gelu.input_value(0)
        size = ops.abs(x)
        fading = ops.relu(ops.subtract(np.float32(5), size))
        for _ in range(3):
            fading = ops.multiply(fading, fading)
        depth = ops.add(ops.multiply(size, np.float32(152 / 2**27)), np.float32(171 / 2**27))
        gelu.output(0).replace(ops.subtract(ops.relu(x), ops.multiply(ops.multiply(fading, size), depth)).output(0))


def can_run(precision: str) -> bool:
    """Whether OpenVINO is installed, and is fast at this precision on this machine."""
    if platform.machine() not in ("x86_64", "AMD64") or has_lost_threads():
        return False
    if precision not in _PRECISIONS or (precision == "bf16" and not fast_half_precision("cpu")):
        return False
    if not all(map(importlib.util.find_spec, ("openvino", "onnx"))):
        return False
    return precision != "int8" or version("openvino") >= "2026"  # Earlier ones fail to compile it.


def suits(model: "Network | NetworkArrays | Int8Model", device: str, precision: str, wanted: Wanted = ANSWERS) -> bool:
    """Whether OpenVINO is the faster engine for this."""
    if device != "cpu" or not can_run(precision):
        return False
    if model.config.hidden_size < _NARROWEST or model.config.hidden_act not in ACTIVATIONS:
        return False
    if precision == "bf16" and model.config.patch_blocks and not wanted.features_only:  # Its distances need fp32.
        return False
    has_adapter = any(hasattr(each, "base_layer") for each in getattr(model, "modules", tuple)())
    return not has_adapter


class OpenVinoEngine:
    """Gives what `TorchEngine` gives.

    In fp32, numpy answers until there have been enough images to repay compiling. Batches with fewer images than cores,
    as from a camera, are counted apart, and get a compilation in which all the cores share an image.
    """

    device = "cpu"

    def __init__(
        self,
        network: NetworkArrays | Int8Model,
        precision: str = "fp32",
        batch_size: int | None = None,
        wanted: Wanted = ANSWERS,
    ) -> None:
        prepare_for_forks()
        self._network, self._precision, self._wanted = network, precision, wanted
        self._cores = computing_cores()
        self.batch_size = batch_size or IMAGES_PER_WORKER * self._cores
        self._offset, self._gain = network.image_processor.normalisation()
        # Both are by the number of streams, which is how many images run at once.
        self._images_seen, self._idle = Counter[int](), dict[int, SimpleQueue[Any]]()
        self._compiling = threading.Lock()

    def compile(self, streams: int | None = None) -> None:
        """Now, for a caller that knows that much work will follow."""
        streams = streams or self._cores
        with self._compiling:
            if streams not in self._idle and not has_lost_threads():
                self._idle[streams] = self._requests(streams)

    def __call__(self, pixels: np.ndarray) -> EngineOutputs:
        is_exact = self._precision == "fp32"
        streams = 1 if is_exact and len(pixels) < self._cores else self._cores
        self._images_seen[streams] += len(pixels)
        if not has_lost_threads() and (self._images_seen[streams] >= FEWEST_COMPILED or not is_exact):
            self.compile(streams)
        idle = self._idle.get(streams) or next(iter(self._idle.values()), None)
        if idle is None or has_lost_threads():
            return self._stand_in(pixels)

        def run(image: np.ndarray) -> EngineOutputs:
            request = idle.get()
            try:
                arrays = request.infer([image[None] * self._gain + self._offset])
            finally:
                idle.put(request)
            return EngineOutputs(**dict(zip(self._names, arrays.values(), strict=True)))

        return EngineOutputs.joined(list(workers().map(run, pixels)))

    @cached_property
    def _stand_in(self) -> Engine:
        network = self._network
        if isinstance(network, Int8Model):
            return OnnxEngine(network.graph, network.image_processor)
        return NumpyEngine(NetworkGraph(replace(network, quantised={}), self._wanted).graph, network.image_processor)

    @property
    def _uses_bf16(self) -> bool:
        """Between int8 layers it adds little to their own rounding."""
        config = self._network.config
        may_round = self._precision == "int8" and not (config.patch_blocks or config.measured)
        return self._precision == "bf16" or (may_round and fast_half_precision("cpu"))

    @property
    def _names(self) -> Iterable[str]:
        return ("logits", "pooled") if isinstance(self._network, Int8Model) else self._graph.outputs

    @cached_property
    def _graph(self) -> Graph:
        """It holds the weights, which OpenVINO reads where they lie."""
        assert isinstance(self._network, NetworkArrays)
        activation = _DISGUISED.get(self._network.config.hidden_act) if self._precision == "fp32" else None
        return NetworkGraph(self._network, self._wanted, activation).graph

    def _requests(self, streams: int) -> SimpleQueue[Any]:
        """One for each stream. Making one later would wait for another's image to finish."""
        compiled, requests = self._compiled(streams), SimpleQueue[Any]()
        for _ in range(streams):
            requests.put(compiled.create_infer_request())
        _COMPILED.add(requests)
        return requests

    def _read(self, core: Any) -> Any:
        if isinstance(network := self._network, Int8Model):
            try:
                return core.read_model(network.graph)
            except RuntimeError as error:
                raise OSError(f"{network.file} is truncated or damaged; copy or make it again") from error
        model, weights = core.read_model(self._graph.serialised(with_weights=False)), self._graph.weights
        for parameter in model.get_parameters():
            if (weight := weights.get(parameter.friendly_name)) is not None:
                parameter.output(0).replace(import_openvino().op.Constant(weight, shared_memory=True).output(0))
                model.remove_parameter(parameter)
        return model

    def _compiled(self, streams: int) -> Any:
        core = import_openvino().Core()
        precision = "bf16" if self._uses_bf16 else "f32"
        settings = {
            "INFERENCE_PRECISION_HINT": precision,  # Its own choice is bf16 wherever there is any.
            "NUM_STREAMS": streams,
            "INFERENCE_NUM_THREADS": self._cores,
            "ENABLE_CPU_PINNING": False,  # Two processes would choose the same cores.
        }
        model = self._read(core)
        if self._precision == "int8":
            _round_gelus(model)
        compiled = core.compile_model(model, "CPU", settings)
        del model
        release_freed_memory()
        return compiled
