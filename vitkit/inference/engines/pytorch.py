"""Run a model in torch: exact, in lower precision, or compiled."""

import math
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...vit import patch_grid
from . import normalisation
from .fp8 import has_fp8, to_fp8
from .packing import pack_blocks, packing_pays

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.bfloat16}


class TorchEngine:
    """A classifier's logits, or a headless model's pooled features. The model is changed in place."""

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
        self._offset, self._gain = normalisation(model.image_processor, device)  # Once: a graph cannot copy them in.
        tokens = math.prod(patch_grid(model.image_processor.output_size, model.config.patch_size))
        # On a CPU, a batch whose activations stay in the cache beats a larger one.
        self.batch_size = batch_size or max(1, (600 if device.type == "cpu" else 25_000) // tokens)
        self.replays = compile and device.type == "cuda"
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor, Tensor]] = {}
        if compile:
            compile_blocks(self.model)
        elif device.type == "cpu" and precision == "fp32" and packing_pays(model.config.hidden_size):
            pack_blocks(self.model, self.batch_size * tokens)

    def _forward(self, pixels: Tensor) -> Tensor:
        x = torch.addcmul(self._offset, pixels.float(), self._gain)
        if hasattr(self.model, "heads"):
            return self.model(x, return_dict=True).logits.float()
        return self.model.features(x)[:, 0, : self.model.config.hidden_size].float()

    @torch.no_grad()
    def __call__(self, pixels: Tensor) -> Tensor:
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


def compile_blocks(model: Any, **options: Any) -> None:
    """Compile one block, not the whole model, since all blocks share that code, and keep the result on disk.

    With merging, every block sees another number of tokens; one graph with a symbolic length then serves them all.
    """
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "vitkit", "compiled")
    if "torchinductor_" in os.environ.get("TORCHINDUCTOR_CACHE_DIR", "torchinductor_"):  # Its default is temporary.
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache)
    for block in model.base_model.encoder.blocks:
        block.compile(dynamic=True if model.config.merges_tokens else None, **options)
