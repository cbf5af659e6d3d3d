"""A network as numpy arrays, which is all that a graph is written from. Reading one needs no torch."""

import hashlib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from safetensors import SafetensorError, safe_open

from ..architecture import CENTROIDS, Architecture
from ..preprocessor import Preprocessor
from ..repository import expanded, read_tensors
from ..support.machine import map_ahead
from .graph import Graph, Value
from .opening import read_plain

if TYPE_CHECKING:
    from ..network import Network

Arrays = dict[str, np.ndarray]
Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class NetworkArrays:
    config: Architecture
    image_processor: Preprocessor
    tensors: Mapping[str, np.ndarray]  # named as in the network's state, with positions for the processor's size
    quantised: Mapping[str, Callable[[Graph, Value], Value]] = field(default_factory=dict)  # what writes such a layer

    @classmethod
    def of(cls, model: "Network") -> "NetworkArrays":
        """They share the memory of a model that is in fp32 on the CPU."""
        from ..vit import patch_grid, resize_positions

        embeddings, state = model.vit.encoder.embeddings, model.state_dict()
        grid = patch_grid(model.image_processor.output_size, model.config.patch_size)
        positions = resize_positions(embeddings.positions.detach(), embeddings.grid, grid, embeddings.antialias)
        state["vit.encoder.embeddings.positions"] = positions
        tensors = {name: each.cpu().float().numpy() for name, each in state.items() if each.is_floating_point()}
        return cls(model.config, model.image_processor, tensors)

    @classmethod
    def read(cls, source: str | Path, mapped: bool = False) -> "NetworkArrays | None":
        """None leaves all but an ordinary folder in fp32, and the naming of its faults, to `open_model`.

        Arrays that are `mapped` are there at once, but change with their file. They are for a few images, right away.
        """
        if (described := read_plain(source)) is None:
            return None
        config, processor = described
        if grid_of(config, processor) != config.patch_grid:
            return None
        weights = Path(expanded(source), "model.safetensors")
        try:
            with safe_open(weights, "np") as file:
                stored = {name: file.get_slice(name) for name in file.offset_keys()}
                shapes = {name: tuple(each.get_shape()) for name, each in stored.items()}
                is_ordinary = shapes == shapes_of(config) and all(each.get_dtype() == "F32" for each in stored.values())
        except SafetensorError:
            return None
        if not is_ordinary:
            return None
        return cls(config, processor, _mapped(weights, shapes) if mapped else read_tensors(weights, as_arrays=True))

    def trunk_digest(self) -> str:
        return trunk_digest(trunk_of(self.tensors))

    def in_memory(self) -> "NetworkArrays":
        """With a copy of whatever is mapped."""
        return replace(self, tensors={name: np.require(each, requirements="W") for name, each in self.tensors.items()})

    def in_torch(self) -> "Network":
        """Frozen, and in the same memory."""
        import torch

        from ..network import Network

        with torch.device("meta"):
            model = Network(self.config)
        model.load_state_dict({name: torch.from_numpy(each) for name, each in self.tensors.items()}, assign=True)
        model.image_processor = self.image_processor
        return model.requires_grad_(False).eval()


def arrays_of(model: "Network | NetworkArrays") -> NetworkArrays:
    return model if isinstance(model, NetworkArrays) else NetworkArrays.of(model)


def trunk_of(tensors: Mapping[str, np.ndarray]) -> Arrays:
    return {name: each for name, each in tensors.items() if name.startswith("vit.")}


def trunk_digest(trunk: Arrays) -> str:
    """By content, since a name or a folder may come to hold other weights."""

    def digest_of(name: str) -> bytes:
        tensor = trunk[name]
        return f"{name}{tensor.shape}".encode() + hashlib.sha256(tensor.ravel().data).digest()

    return hashlib.sha256(b"".join(map_ahead(digest_of, sorted(trunk)))).hexdigest()


def _mapped(weights: Path, shapes: Shapes) -> dict[str, np.ndarray]:
    """The tensors end the file, in this order and with no gaps."""
    ends = np.cumsum([math.prod(shape) for shape in shapes.values()])
    values = np.asarray(np.memmap(weights, "<f4", "r", offset=weights.stat().st_size - 4 * int(ends[-1])))
    return {name: part.reshape(shapes[name]) for name, part in zip(shapes, np.split(values, ends[:-1]), strict=True)}


def grid_of(config: Architecture, processor: Preprocessor) -> tuple[float, ...]:
    return tuple(side / patch for side, patch in zip(processor.output_size, config.patch_shape, strict=True))


def shapes_of(config: Architecture) -> Shapes:
    """Of each tensor of a `Network`."""
    return {f"vit.{name}": shape for name, shape in _trunk(config).items()} | head_shapes(config)


def _linear(name: str, inputs: int, outputs: int) -> Shapes:
    return {f"{name}.weight": (outputs, inputs), f"{name}.bias": (outputs,)}


def _norm(name: str, width: int) -> Shapes:
    return {f"{name}.weight": (width,), f"{name}.bias": (width,)}


def _trunk(config: Architecture) -> Shapes:
    width, hidden, prefix = config.hidden_size, config.intermediate_size, config.num_prefix_tokens
    shapes = _norm("norm", width) | {
        "encoder.embeddings.tokens": (1, prefix, width),
        "encoder.embeddings.positions": (1, prefix + config.patch_count, width),
        "encoder.embeddings.projection.weight": (width, config.num_channels, *config.patch_shape),
        "encoder.embeddings.projection.bias": (width,),
    }
    block = _norm("norm1", width) | _linear("attention.qkv", width, 3 * width) | _linear("attention.proj", width, width)
    block |= _norm("norm2", width) | _linear("fc1", width, (1 + config.gated_mlp) * hidden)
    block |= _linear("fc2", hidden, width)
    if not config.qkv_bias:
        del block["attention.qkv.bias"]
    if config.layerscale_value is not None:
        block |= {"add1.scale": (width,), "add2.scale": (width,)}
    shapes |= {f"encoder.blocks.{i}.{name}": block[name] for i in range(config.num_hidden_layers) for name in block}
    if config.norm_before_blocks:
        shapes |= _norm("encoder.first_norm", width)
    if config.pooling == "attention":
        shapes |= {"pooler.query": (width,)} | _linear("pooler.kv", width, 2 * width)
        shapes |= _linear("pooler.proj", width, width) | _norm("pooler.norm", width)
        shapes |= _linear("pooler.fc1", width, hidden) | _linear("pooler.fc2", hidden, width)
    return shapes


def head_shapes(config: Architecture) -> Shapes:
    width, labels, blocks = config.hidden_size, config.num_labels, len(config.blocks_for_patches)
    if config.patch_blocks:
        usual = {"usual_patches.metric": (blocks, width, width), "usual_patches.centroids": (blocks, CENTROIDS, width)}
        return _linear("classifier", blocks * (1 + width), labels) | usual
    shapes = Shapes()
    if config.summary_head:
        scorers = config.patch_scorers
        shapes |= _linear("classifier", config.summary_width + blocks * scorers, labels)
        shapes |= dict.fromkeys(("summary_scaler.centre", "summary_scaler.gain"), (config.summary_width,))
        if scorers:
            shapes |= {"patch_scorer.weight": (blocks, width, scorers), "patch_scorer.bias": (blocks, scorers)}
        return shapes | (_linear("plain_head", config.plain_width, labels) if config.keeps_plain_head else {})
    for head in config.head_names:
        if hidden := config.head_hidden_size:
            shapes |= _linear(f"{head}.hidden", config.pooled_size, hidden) | _linear(f"{head}.out", hidden, labels)
        else:
            shapes |= _linear(head, config.pooled_size, labels)
    return shapes
