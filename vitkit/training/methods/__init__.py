"""Ways to train, one to a file. Each defines `method`, and has its name in `settings.METHODS`."""

import importlib
from typing import TYPE_CHECKING

from ..settings import METHODS

if TYPE_CHECKING:
    from .base import Method


def get_method(name: str) -> "Method":
    """They need torch, which the command line must start without."""
    return importlib.import_module(f".{METHODS[name]}", __name__).method
