"""Translate tensor names with a table of (theirs, ours) prefixes, where # stands for a block's number."""

import re
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors.torch import save_file

from ..repository import State
from ..support.machine import release_freed_memory

EMBEDDINGS = "encoder.embeddings."
TOKENS, POSITIONS = EMBEDDINGS + "tokens", EMBEDDINGS + "positions"
# transformers' configs name these as ours does, in every family.
SHAPE_SETTINGS = (
    *("image_size", "patch_size", "num_channels", "hidden_size", "num_hidden_layers", "num_attention_heads"),
    *("hidden_act", "layer_norm_eps"),
)


def block_names(theirs: str, parts: dict[str, str]) -> list[tuple[str, str]]:
    return [(f"{theirs}.#.{their}", f"encoder.blocks.#.{our}") for their, our in parts.items()]


def rename(state: State, names: Iterable[tuple[str, str]], outward: bool = False) -> State:
    """The first matching row wins. A name that matches none is left for the loader to report."""
    rows = [row[::-1] if outward else row for row in names]
    rules = [(re.compile(re.escape(old).replace(r"\#", r"(\d+)") + r"(?=\.|$)"), new) for old, new in rows]

    def translate(key: str) -> str:
        for pattern, new in rules:
            match = pattern.match(key)
            if match:
                return new.replace("#", "".join(match.groups())) + key[match.end() :]
        return key

    return {translate(key): value for key, value in state.items()}


def fuse(state: State, parts: tuple[str, ...] = ("q", "k", "v"), whole: str = "qkv") -> State:
    """Stack the weights, and the biases, of layers that read the same input into those of one layer. In place."""
    first = f".{parts[0]}."
    for key in [key for key in state if first in key]:
        tensors = [state.pop(key.replace(first, f".{part}.")) for part in parts]
        state[key.replace(first, f".{whole}.")] = torch.cat(tensors)
        del tensors
        release_freed_memory()
    return state


def save_weights(state: State, folder: Path) -> None:
    # Cloned, since safetensors refuses tensors that share memory, as the thirds of a fused layer do.
    save_file({key: value.clone() for key, value in state.items()}, folder / "model.safetensors", {"format": "pt"})
