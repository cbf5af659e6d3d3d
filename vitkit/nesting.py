"""The limit on nested JSON. Python copies, compares and prints such values by recursion, and would run out of stack."""

from typing import Any

DEEPEST = 32


def require_shallow(content: Any, levels: int = DEEPEST) -> None:
    """Raises RecursionError, as the JSON parser itself does at far greater depth."""
    if isinstance(content, dict | list):
        if not levels:
            raise RecursionError
        for value in content.values() if isinstance(content, dict) else content:
            require_shallow(value, levels - 1)
