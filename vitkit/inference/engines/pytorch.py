"""Run a model in torch: exact, in lower precision, or compiled."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from ...machine import cache_folder
from ...vit import patch_grid
from . import normalisation, usual_batch_size
from .fp8 import has_fp8, to_fp8
from .packing import pack_blocks, packing_pays

_CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.bfloat16}


class TorchEngine:
    """A classifier's logits, a headless model's pooled features, or whatever else `read` is set to take.

    The model is changed in place.
    """

    def __init__(
        self,
        model: Any,
        device: torch.device,
        precision: str = "fp32",
        compile: bool = False,
        batch_size: int | None = None,
    ) -> None:
        if precision not in _DTYPES:
            raise ValueError(f"precision {precision!r} is unknown; use one of {', '.join(_DTYPES)}")
        if precision == "fp8" and not has_fp8(device):
            raise ValueError("fp8 needs an Ada, Hopper or newer GPU; use --precision fp32 or bf16 here")
        model = model.to(device, _DTYPES[precision]).eval()
        self.model = to_fp8(model) if precision == "fp8" else model
        self.device = device
        self.read: Callable[[Any, Tensor], Tensor] = _usual_output
        self._offset, self._gain = normalisation(model.image_processor, device)  # Once: a graph cannot copy them in.
        tokens = math.prod(patch_grid(model.image_processor.output_size, model.config.patch_size))
        self.batch_size = batch_size or usual_batch_size(tokens, device)
        self._compiles = compile
        self.replays = compile and device.type == "cuda"
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor, Tensor]] = {}
        if compile:
            compile_blocks(self.model)
        elif device.type == "cpu" and precision == "fp32" and packing_pays(model.config.hidden_size):
            pack_blocks(self.model, self.batch_size * tokens)

    def _forward(self, pixels: Tensor) -> Tensor:
        return self.read(self.model, torch.addcmul(self._offset, pixels.float(), self._gain)).float()

    @torch.no_grad()
    def __call__(self, pixels: Tensor) -> Tensor:
        with _lasting_compiler_cache() if self._compiles else nullcontext():
            return self._run(pixels)

    def _run(self, pixels: Tensor) -> Tensor:
        if not self.replays:
            return self._forward(pixels.to(self.device, non_blocking=True)).cpu()
        # A short last batch runs in the smallest graph that holds it, not in a new one.
        size = min((size for size in self._graphs if len(pixels) <= size), default=len(pixels))
        with torch.cuda.device(self.device):
            if size not in self._graphs:
                self._graphs[size] = self._capture(pixels.to(self.device, copy=True))
            graph, inputs, outputs = self._graphs[size]
            inputs[: len(pixels)].copy_(pixels, non_blocking=True)
            graph.replay()
            return outputs[: len(pixels)].cpu()

    def _capture(self, inputs: Tensor) -> tuple[torch.cuda.CUDAGraph, Tensor, Tensor]:
        for _ in range(3):  # Compiles, and lets the libraries choose their kernels.
            self._forward(inputs)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # Other threads are pinning memory.
            outputs = self._forward(inputs)
        return graph, inputs, outputs


def _usual_output(model: Any, pixel_values: Tensor) -> Tensor:
    if hasattr(model, "heads"):
        return model(pixel_values, return_dict=True).logits
    return model.features(pixel_values)[:, 0, : model.config.hidden_size]


def compile_blocks(model: Any, **options: Any) -> None:
    """Compile one block, not the whole model, since all blocks share that code.

    With merging, every block sees another number of tokens; one graph with a symbolic length then serves them all.
    """
    for block in model.base_model.encoder.blocks:
        block.compile(dynamic=True if model.config.merges_tokens else None, **options)


@contextmanager
def _lasting_compiler_cache() -> Iterator[None]:
    """torch's own is a temporary folder, which only this variable can change."""
    theirs = os.environ.get(_CACHE_VARIABLE)
    if theirs is None or "torchinductor_" in theirs:  # torch writes its default there.
        os.environ[_CACHE_VARIABLE] = str(cache_folder() / "compiled")
    try:
        yield
    finally:
        os.environ.pop(_CACHE_VARIABLE, None)
        if theirs is not None:
            os.environ[_CACHE_VARIABLE] = theirs
