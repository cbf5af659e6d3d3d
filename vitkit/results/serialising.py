"""A result as `--json` prints it and run.json stores it."""

from collections.abc import Collection, Mapping
from dataclasses import fields, is_dataclass
from typing import Any, TypeVar

from ..support.buckets import AnyPath

T = TypeVar("T")
INLINE = {"prefix": ""}  # the metadata of a field that holds a dataclass, whose keys go among those of its owner


def to_dict(result: Any, without: Collection[str] = ()) -> dict[str, Any]:
    """Of a dataclass. A field that is left at its default has no key."""
    record: dict[str, Any] = {}
    for each in fields(result):
        value = getattr(result, each.name)
        if value is each.default or each.name in without:
            continue
        if "prefix" in each.metadata:
            record |= {each.metadata["prefix"] + name: inner for name, inner in to_dict(value).items()}
        else:
            record[each.name] = _plain(value)
    return record


def from_dict(kind: type[T], record: Mapping[str, Any]) -> T:
    """From those of the keys that are its fields."""
    return kind(**{each.name: record[each.name] for each in fields(kind) if each.name in record})  # type: ignore[arg-type]


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _plain(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, AnyPath):
        return str(value)
    return to_dict(value) if is_dataclass(value) else value
