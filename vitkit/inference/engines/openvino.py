"""Run a model on OpenVINO, one image to a core."""

import ctypes
import importlib.util
import math
import os
import platform
from functools import cached_property
from queue import SimpleQueue
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

from ...formats.graph import Graph, Value
from ...formats.network_graph import ACTIVATIONS, NetworkGraph, first_block_read
from ...formats.runtime import import_openvino
from ...network import Network
from ...support.machine import fast_half_precision, release_freed_memory
from . import EngineOutputs
from .pytorch import TorchEngine
from .workers import IMAGES_PER_WORKER, has_lost_threads, worker_count, workers

_NARROWEST = 192  # A narrower model's work is too little to repay compiling it.
_FEWEST_IMAGES = 16  # The same, for a job.
_PRECISIONS = {"fp32": "f32", "bf16": "bf16"}  # by OpenVINO's names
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


def suits(model: Network, device: torch.device, precision: str) -> bool:
    """Whether OpenVINO is installed, and is the faster engine for this."""
    if device.type != "cpu" or platform.machine() not in ("x86_64", "AMD64") or has_lost_threads():
        return False
    if precision not in _PRECISIONS or (precision == "bf16" and not fast_half_precision(device)):
        return False
    if model.config.hidden_size < _NARROWEST or model.config.hidden_act not in ACTIVATIONS:
        return False
    if any(hasattr(module, "base_layer") for module in model.modules()):  # An adapter that is not merged
        return False
    return all(map(importlib.util.find_spec, ("openvino", "onnx")))


class OpenVinoEngine:
    """Gives what `TorchEngine` gives. The heads run in torch, and so always in fp32.

    In fp32, torch also takes a job that is too short to repay compiling, and a batch with fewer images than cores.
    """

    device = torch.device("cpu")

    def __init__(
        self,
        model: Network,
        precision: str = "fp32",
        batch_size: int | None = None,
        *,
        features_only: bool = False,
        tokens_before: int | None = None,
    ) -> None:
        self._for_few = TorchEngine(model, self.device, features_only=features_only, tokens_before=tokens_before)
        self.model, self._precision = self._for_few.model, precision
        self.batch_size = batch_size or IMAGES_PER_WORKER * worker_count()
        self._features_only, self._tokens_before = features_only, tokens_before
        self._offset, self._gain = model.image_processor.normalisation()
        self._images_seen = 0

    def compile(self) -> None:
        """Now, for a caller that knows that much work will follow."""
        self._images_seen = _FEWEST_IMAGES
        if not has_lost_threads():
            _ = self._requests

    @torch.no_grad()
    def __call__(self, pixels: Tensor) -> EngineOutputs:
        self._images_seen += len(pixels)
        are_few = self._images_seen < _FEWEST_IMAGES or len(pixels) < worker_count()
        if has_lost_threads() or (self._precision == "fp32" and are_few):
            return self._for_few(pixels)
        idle, names = self._requests, self._graph.outputs

        def run(image: np.ndarray) -> EngineOutputs:
            request = idle.get()
            try:
                arrays = request.infer([image[None] * self._gain + self._offset])
            finally:
                idle.put(request)
            return EngineOutputs(**dict(zip(names, map(torch.from_numpy, arrays.values()), strict=True)))

        features = EngineOutputs.joined(list(workers().map(run, pixels.numpy())))
        return features if self._features_only else self._answer(features)

    def _answer(self, features: EngineOutputs) -> EngineOutputs:
        summaries = features.summaries
        if self.model.config.summary_head:
            unread = self.model.config.num_hidden_layers - features.summaries.shape[1]
            summaries = torch.nn.functional.pad(features.summaries, (0, 0, 0, 0, unread, 0))
        return EngineOutputs(self.model.answer(features.pooled, summaries, features.patches).logits, features.pooled)

    @cached_property
    def _graph(self) -> Graph:
        """It holds the weights, which OpenVINO reads where they lie."""
        model = self.model
        network = NetworkGraph(model, _DISGUISED.get(model.config.hidden_act) if self._precision == "fp32" else None)
        network.give_pooled()
        if self._features_only or model.config.summary_head:
            network.give_summaries(0 if self._features_only else first_block_read(model))
        if self._features_only or model.config.reads_patches:
            network.give_patches()
        if self._tokens_before is not None:
            network.give_tokens(self._tokens_before)
        return network.graph

    @cached_property
    def _requests(self) -> SimpleQueue[Any]:
        """One for each core. Making one later would wait for another core's image to finish."""
        compiled, requests = self._compiled(), SimpleQueue[Any]()
        for _ in range(worker_count()):
            requests.put(compiled.create_infer_request())
        _COMPILED.add(requests)
        return requests

    def _compiled(self) -> Any:
        openvino = import_openvino()
        core, weights = openvino.Core(), self._graph.weights
        model = core.read_model(self._graph.serialised(with_weights=False))
        for parameter in model.get_parameters():
            if (weight := weights.get(parameter.friendly_name)) is not None:
                parameter.output(0).replace(openvino.op.Constant(weight, shared_memory=True).output(0))
                model.remove_parameter(parameter)
        settings = {
            "INFERENCE_PRECISION_HINT": _PRECISIONS[self._precision],  # Its own choice is bf16 wherever there is any.
            "NUM_STREAMS": worker_count(),
            "INFERENCE_NUM_THREADS": worker_count(),
            "ENABLE_CPU_PINNING": False,  # Two processes would choose the same cores.
        }
        compiled = core.compile_model(model, "CPU", settings)
        release_freed_memory()
        return compiled
