"""Records: named tuples, dataclasses and namespaces, taken apart and built without their code."""

import argparse
import dataclasses
import functools
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any


@functools.lru_cache(maxsize=1024)
def record_kind(cls: type) -> str | None:
    """Return "namedtuple", "dataclass" or "namespace", or None for any other class."""
    stateful = hasattr(cls, "state_dict") and hasattr(cls, "load_state_dict")
    if stateful or cls.__module__.startswith("tk_ckpt."):  # This package's markers are leaves.
        return None
    if issubclass(cls, tuple):
        return "namedtuple" if hasattr(cls, "_fields") else None
    if issubclass(cls, argparse.Namespace | SimpleNamespace):
        return "namespace"
    # A dataclass that is also a dict, say, has contents beyond its fields.
    return "dataclass" if dataclasses.is_dataclass(cls) and cls.__new__ is object.__new__ else None


def kind_of(value: object) -> str | None:
    return record_kind(type(value))  # type: ignore[arg-type]


def declared_fields(cls: Any) -> tuple[str, ...]:
    """Return the fields that a class of records declares. A namespace declares none."""
    if dataclasses.is_dataclass(cls):
        return tuple(field.name for field in dataclasses.fields(cls))
    return tuple(getattr(cls, "_fields", ()))


def fields(record: Any) -> dict[str, Any]:
    """Return a record's values by name, with any that `__post_init__` or later code has added."""
    cls = type(record)
    if isinstance(record, tuple):
        return dict(zip(declared_fields(cls), record, strict=True))
    values = {name: getattr(record, name) for name in declared_fields(cls) if hasattr(record, name)}
    for name, value in getattr(record, "__dict__", {}).items():
        if not name.startswith("__") and not _is_cache(cls, name):
            values[name] = value
    return values


def is_frozen(record: Any) -> bool:
    options = getattr(type(record), "__dataclass_params__", None)
    return isinstance(record, tuple) or (options is not None and options.frozen)


def build(cls: Any, values: Mapping[str, Any]) -> Any:
    """Make a record as pickle would: `__init__` and `__post_init__` have had their effect."""
    if issubclass(cls, tuple):
        return tuple.__new__(cls, values.values())
    record = cls.__new__(cls)
    assign(record, values)
    return record


def assign(record: Any, values: Mapping[str, Any]) -> None:
    """Give a record these values and no others."""
    cls, attributes = type(record), getattr(record, "__dict__", {})
    for name in [name for name in attributes if not name.startswith("__")]:
        del attributes[name]
    declared = declared_fields(cls)
    for name, value in values.items():
        if name in declared:
            object.__setattr__(record, name, value)  # It may be a slot.
        else:
            attributes[name] = value


def _is_cache(cls: type, name: str) -> bool:
    return isinstance(getattr(cls, name, None), functools.cached_property)
