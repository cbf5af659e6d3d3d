"""Translate tensor names with a table of (theirs, ours) prefixes, where # stands for a block's number."""

import re
from collections.abc import Iterable
from pathlib import Path

from safetensors.torch import save_file

from ..repository import State

EMBEDDINGS = "encoder.embeddings."
TOKENS, POSITIONS = EMBEDDINGS + "tokens", EMBEDDINGS + "positions"


def block_names(theirs: str, parts: dict[str, str]) -> list[tuple[str, str]]:
    return [(f"{theirs}.#.{their}", f"encoder.blocks.#.{our}") for their, our in parts.items()]


def rename(state: State, names: Iterable[tuple[str, str]], outward: bool = False) -> State:
    """The first matching row wins. A name that matches none is left for the loader to report."""
    rows = [row[::-1] if outward else row for row in names]
    rules = [(re.compile(re.escape(old).replace(r"\#", r"(\d+)") + r"(?=\.|$)"), new) for old, new in rows]

    def translate(key: str) -> str:
        for pattern, new in rules:
            if match := pattern.match(key):
                return new.replace("#", "".join(match.groups())) + key[match.end() :]
        return key

    return {translate(key): value for key, value in state.items()}


def save_weights(state: State, folder: Path) -> None:
    # Cloned, since safetensors refuses tensors that share memory, as the thirds of a fused layer do.
    save_file({key: value.clone() for key, value in state.items()}, folder / "model.safetensors", {"format": "pt"})
