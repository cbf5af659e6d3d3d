"""Run a model in torch: exact, in lower precision, or compiled."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...formats.network_graph import ANSWERS, Wanted
from ...network import Network
from ...support.machine import cache_folder, cache_limit, can_compile, computing_cores, send
from ...vit import patch_grid
from ..memory import MemoryGuard
from . import EngineOutputs, usual_batch_size
from .fp8 import has_fp8, to_fp8
from .workers import prepare_for_forks, workers

_NARROWEST_SHARED = 192  # A narrower model spends its time in Python, which runs one thread at a time.
_CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.bfloat16}
Tensors = dict[str, Tensor]  # named as in `EngineOutputs`


class TorchEngine:
    """The model is changed in place. Besides an array, it takes a tensor of pixels that is on its device."""

    def __init__(
        self,
        model: Network,
        device: str,
        precision: str = "fp32",
        compile: bool = False,
        batch_size: int | None = None,
        wanted: Wanted = ANSWERS,
    ) -> None:
        self.device, self._wanted = device, wanted
        self._place = place = torch.device(device)
        if precision not in _DTYPES:
            raise ValueError(f"precision {precision!r} is unknown; use one of {', '.join(_DTYPES)}")
        if precision == "fp8" and not has_fp8(place):
            raise ValueError(
                "fp8 needs an Ada, Hopper or newer GPU, and a torch built for it; use --precision fp32 or bf16 here"
            )
        prepare_for_forks()
        dtype, width, processor = _DTYPES[precision], model.config.hidden_size, model.image_processor
        self._compiles = compile and can_compile(place)
        model = model.to(device, dtype).eval()
        self.model = to_fp8(model) if precision == "fp8" else model
        # Once, since a CUDA graph cannot copy them in.
        self._offset, self._gain = (torch.from_numpy(each).to(device) for each in processor.normalisation())
        self._shares_out = place.type == "cpu" and not self._compiles and width >= _NARROWEST_SHARED
        tokens = math.prod(patch_grid(processor.output_size, model.config.patch_size))
        per_worker = usual_batch_size(tokens, device)
        self.batch_size = batch_size or per_worker * (computing_cores() if self._shares_out else 1)
        self.replays = self._compiles and place.type == "cuda"
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor, Tensors]] = {}
        self._memory = MemoryGuard()
        if self._compiles:
            compile_blocks(self.model)

    @torch.no_grad()
    def _forward(self, pixels: Tensor) -> Tensors:
        pixel_values = torch.addcmul(self._offset, pixels.float(), self._gain)
        if self._wanted.features_only:
            return self._features(pixel_values)
        outputs = self.model.outputs(pixel_values)
        return {"logits": outputs.logits, "pooled": outputs.pooled}

    def _features(self, pixel_values: Tensor) -> Tensors:
        trunk, block = self.model.vit, self._wanted.tokens_before
        encoding = trunk.encode(pixel_values, with_summaries=True, with_patches=True, with_states=block is not None)
        assert encoding.summaries is not None
        assert encoding.patches is not None
        pooled = trunk.pool(encoding).flatten(1)
        features = {"pooled": pooled, "summaries": encoding.summaries, "patches": encoding.patches}
        if block is None or encoding.hidden_states is None:
            return features
        tokens, first_norm = encoding.hidden_states[block], trunk.encoder.first_norm
        return features | {"tokens": first_norm(tokens) if block == 0 and first_norm else tokens}

    @torch.no_grad()
    def __call__(self, pixels: np.ndarray | Tensor) -> EngineOutputs:
        is_cuda, batch = self._place.type == "cuda", torch.as_tensor(pixels)
        with (
            _lasting_compiler_cache() if self._compiles else nullcontext(),
            _without_tf32() if is_cuda else nullcontext(),
        ):
            return self._memory.in_pieces(self._run, batch.pin_memory() if is_cuda and batch.is_cpu else batch)

    def _run(self, pixels: Tensor) -> EngineOutputs:
        if self._shares_out and 1 < computing_cores() <= len(pixels):
            shares = workers().map(self._forward, pixels.tensor_split(computing_cores()))
            return EngineOutputs.joined([EngineOutputs.of_tensors(**share) for share in shares])
        if not self.replays:
            return EngineOutputs.of_tensors(**self._forward(send(pixels, self._place)))
        # A short last batch runs in the smallest graph that holds it, not in a new one.
        size = min((size for size in self._graphs if len(pixels) <= size), default=len(pixels))
        with torch.cuda.device(self._place):
            if size not in self._graphs:
                self._graphs[size] = self._capture(pixels.to(self._place, copy=True))
            graph, inputs, outputs = self._graphs[size]
            inputs[: len(pixels)].copy_(pixels, non_blocking=True)
            graph.replay()
            return EngineOutputs.of_tensors(**{name: each[: len(pixels)] for name, each in outputs.items()})

    def _capture(self, inputs: Tensor) -> tuple[torch.cuda.CUDAGraph, Tensor, Tensors]:
        for _ in range(3):  # Compiles, and lets the libraries choose their kernels.
            self._forward(inputs)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # Other threads are pinning memory.
            outputs = self._forward(inputs)
        return graph, inputs, outputs


def compile_blocks(model: Network, **options: Any) -> None:
    """Compile one block, not the whole model, since all blocks share that code.

    With merging, every block sees another number of tokens; one graph with a symbolic length then serves them all.
    """
    for block in model.vit.encoder.blocks:
        block.compile(dynamic=True if model.config.merges_tokens else None, **options)


@contextmanager
def _without_tf32() -> Iterator[None]:
    """cuDNN's default rounds fp32 to 10 bits, and a program may have asked the same of matrix products."""
    libraries: tuple[Any, ...] = torch.backends.cuda.matmul, torch.backends.cudnn.conv  # type: ignore[attr-defined]
    theirs = [library.fp32_precision for library in libraries]
    try:
        for library in libraries:
            library.fp32_precision = "ieee"
        yield
    finally:
        for library, precision in zip(libraries, theirs, strict=True):
            library.fp32_precision = precision


@contextmanager
def _lasting_compiler_cache() -> Iterator[None]:
    """torch's own is a temporary folder, which only this variable can change."""
    theirs = os.environ.get(_CACHE_VARIABLE)
    if cache_limit() and (theirs is None or "torchinductor_" in theirs):  # torch writes its default there.
        os.environ[_CACHE_VARIABLE] = str(cache_folder() / "compiled")
    try:
        yield
    finally:
        os.environ.pop(_CACHE_VARIABLE, None)
        if theirs is not None:
            os.environ[_CACHE_VARIABLE] = theirs
