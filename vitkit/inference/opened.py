"""A model that has been read, and has no engine yet. It can be sent to a machine that has none of its files."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ..formats.arrays import NetworkArrays
from ..formats.opening import int8_graph, open_model, optimized_precision, read_architecture, read_processor
from ..repository import expanded
from ..support.machine import device_name, fast_half_precision
from .engines import Engine
from .engines.choice import engine_for, int8_engine
from .engines.onnx_runtime import Int8Model

if TYPE_CHECKING:
    import torch

    from ..network import Network

logger = logging.getLogger("vitkit")


@dataclass(frozen=True)
class OpenedModel:
    source: str
    weights: "NetworkArrays | Network | Int8Model"
    precision: str
    was_asked: bool = True  # for that precision. Otherwise `optimize` chose it, perhaps on another kind of machine.

    @classmethod
    def of(cls, name_or_folder: str | Path, precision: str | None, mapped: bool = False) -> "OpenedModel":
        source = expanded(name_or_folder)
        chosen = optimized_precision(source)
        if (precision or chosen) == "int8":
            file = int8_graph(source)
            graph = Int8Model(read_architecture(source), read_processor(source), file.read_bytes(), file)
            return cls(source, graph, "int8")
        return cls(
            source, NetworkArrays.read(source, mapped) or open_model(source), precision or chosen, bool(precision)
        )

    def engine(
        self, device: "str | torch.device | None" = None, compile: bool = False, batch_size: int | None = None
    ) -> Engine:
        weights, precision = self.weights, self.precision
        if isinstance(weights, Int8Model):
            if device_name(device or "cpu") != "cpu":
                raise ValueError(f"{self.source} is int8, which runs on the CPU; use that, or --precision bf16")
            if compile:
                logger.warning(f"{self.source} is int8, which torch does not run, so --compile has no effect")
            return int8_engine(weights, batch_size)
        device = device_name(device)
        if precision == "bf16" and not (self.was_asked or fast_half_precision(device)):
            logger.info(f"{self.source} was optimised for bf16, which this device lacks; computing in fp32")
            precision = "fp32"
        if isinstance(weights, NetworkArrays):
            weights = weights.in_memory()
        return engine_for(weights, device, precision, compile, batch_size)
