"""DATA, and the options of the commands that run a model."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from ..support.common_options import Device
from ..support.options import Option, at_home, choice, switch, text, whole


def is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def optional_path(name: str | Path | None) -> Path | None:
    return None if name is None else Path(name)


def _sources(data: Any) -> Any:
    """Paths as text, and a list of one as that one. Data in memory stays as it is."""
    if not (isinstance(data, list | tuple) and data and all(map(is_path, data))):
        return at_home(data) if is_path(data) else data
    sources = list(map(at_home, data))
    if None in sources:
        return None
    return sources if len(sources) > 1 else sources[0]


def data_option(nargs: str) -> Option:
    kinds = "a folder or archive of images, a manifest (CSV, .xlsx, JSON Lines), Parquet files or a Hub dataset id"
    return Option(f"{kinds}; or several", kinds, _sources, {"metavar": "DATA", "nargs": nargs})


Data = Annotated[Any, data_option("+")]
TrainData = Annotated[Any, replace(data_option("+"), help="the model's training data, to show the most similar photos")]


@dataclass(frozen=True, kw_only=True)
class SpeedOptions:
    """They are also the keywords of `Classifier`."""

    heading = "speed"

    device: Device = None
    batch_size: Annotated[int | None, whole()] = None
    precision: Annotated[
        str | None, choice(("fp32", "bf16", "fp16", "fp8"), "default: fp32, or what optimize chose")
    ] = None
    compile: Annotated[bool, switch("compile the model, and on CUDA replay it as a graph")] = False
    gpu_decode: Annotated[bool, switch("decode plain JPEGs on the GPU")] = False


@dataclass(frozen=True, kw_only=True)
class JobOptions:
    heading = "large jobs, with --output DIR"

    resume: Annotated[bool, switch("do only what the output still lacks")] = False
    cluster: Annotated[str | None, text("of a Ray cluster to run on; local starts one here", "ADDRESS")] = None
