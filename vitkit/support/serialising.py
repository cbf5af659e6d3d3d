"""A result as `--json` prints it and run.json stores it."""

from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any


def to_dict(result: Any) -> dict[str, Any]:
    """Of a dataclass. A field that is left at its default has no key."""
    values = {field: getattr(result, field.name) for field in fields(result)}
    return {field.name: _plain(value) for field, value in values.items() if value is not field.default}


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _plain(each) for name, each in value.items()}
    if isinstance(value, Path):
        return str(value)
    return to_dict(value) if is_dataclass(value) else value
