"""Ways to train, one to a file. This table is all that the rest of vitkit knows of them."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .base import Method

# Each file defines `method`. They need torch, which the command line must start without, so they are named here.
METHODS = {
    "head": "head",
    "blocks": "blocks",
    "lora": "lora",
    "full": "fine_tune",
    "zero-shot": "zero_shot",
}


def get_method(name: str) -> "Method":
    if name not in METHODS:
        raise ValueError(f"there is no method {name!r}; choose auto, or one of {', '.join(METHODS)}")
    return importlib.import_module(f".{METHODS[name]}", __name__).method
