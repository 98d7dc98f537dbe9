"""Objects, taken apart and built without their code.

A record is one that is just its fields: a named tuple, a dataclass or a namespace.
"""

import argparse
import array
import dataclasses
import functools
from collections import OrderedDict, deque
from collections.abc import Callable, Mapping
from types import MemberDescriptorType, SimpleNamespace
from typing import Any, TypeVar, cast

import numpy as np

ITEMS = "[items]"  # The field for the contents of an object that is also a container.
CONTAINERS = (OrderedDict, dict, deque, list, set, array.array, np.ndarray)
_Function = TypeVar("_Function", bound=Callable[..., Any])


def per_class(function: _Function) -> _Function:
    """Cache a function of a class. mypy takes no class for a key of `lru_cache` itself."""
    return cast(_Function, functools.lru_cache(maxsize=1024)(function))


@per_class
def record_kind(cls: type) -> str | None:
    """Return "namedtuple", "dataclass", "namespace", a stand-in's own kind, or None."""
    stateful = hasattr(cls, "state_dict") and hasattr(cls, "load_state_dict")
    if stateful or cls.__module__.startswith("tk_ckpt."):  # This package's markers are leaves.
        return None
    if "_stands_in" in vars(cls):
        return vars(cls)["_stands_in"]  # type: ignore[no-any-return]
    if issubclass(cls, tuple):
        return "namedtuple" if hasattr(cls, "_fields") else None
    if issubclass(cls, argparse.Namespace | SimpleNamespace):
        return "namespace"
    # A dataclass that is also a dict, say, has contents beyond its fields.
    return "dataclass" if dataclasses.is_dataclass(cls) and cls.__new__ is object.__new__ else None


def kind_of(value: object) -> str | None:
    return record_kind(type(value))


@per_class
def declared_fields(cls: Any) -> tuple[str, ...]:
    """Return the fields that a named tuple's or a dataclass's class declares."""
    if dataclasses.is_dataclass(cls):
        return tuple(field.name for field in dataclasses.fields(cls))
    return tuple(getattr(cls, "_fields", ())) if issubclass(cls, tuple) else ()


@per_class
def _layout(cls: type) -> tuple[dict[str, Any], Any]:
    """Return a class's slots by name, and the kind of container that it extends, if any."""
    slots = {
        name: slot
        for base in reversed(cls.__mro__)
        for name, slot in (vars(base).items() if "__slots__" in vars(base) else ())
        if type(slot) is MemberDescriptorType and not name.startswith("__")
    }
    return slots, next((base for base in CONTAINERS if issubclass(cls, base)), None)


def fields(obj: Any) -> dict[str, Any]:
    """Return an object's values by name. A record's cached properties are left out."""
    cls = type(obj)
    if isinstance(obj, tuple):
        return dict(zip(declared_fields(cls), obj, strict=True))
    slots, base = _layout(cls)
    values = {name: getattr(obj, name) for name in slots if hasattr(obj, name)}
    values |= {k: v for k, v in _attributes(obj).items() if type(k) is str and k[:2] != "__"}
    if record_kind(cls):
        cached = functools.cached_property
        return {k: v for k, v in values.items() if not isinstance(getattr(cls, k, None), cached)}
    if base is np.ndarray:
        return {"shape": obj.shape, ITEMS: list(obj.flat)}
    if base is array.array:
        return values | {"typecode": obj.typecode, ITEMS: obj.tolist()}
    if base is not None:
        items = base.items(obj) if issubclass(base, dict) else base.__iter__(obj)
        values[ITEMS] = deque(items, obj.maxlen) if base is deque else base(items)
    return values


def blank(cls: Any, values: Mapping[str, Any]) -> Any:
    """Make an object for `assign`. As with pickle, its constructor has already had its effect."""
    if cls is np.ndarray:
        return np.empty(values["shape"], object)
    if issubclass(cls, array.array):
        return array.array.__new__(cls, values["typecode"])
    base = SimpleNamespace if issubclass(cls, SimpleNamespace) else _layout(cls)[1] or object
    return base.__new__(cls)  # type: ignore[call-overload]


def build(cls: Any, values: Mapping[str, Any]) -> Any:
    if issubclass(cls, tuple):
        return tuple.__new__(cls, values.values())
    assign(obj := blank(cls, values), values)
    return obj


def assign(obj: Any, values: Mapping[str, Any]) -> None:
    """Give an object these values and no others."""
    (slots, base), attributes = _layout(type(obj)), _attributes(obj)
    for name in [name for name in attributes if str(name)[:2] != "__"]:
        del attributes[name]
    for name, slot in slots.items():
        if name not in values and hasattr(obj, name):
            slot.__delete__(obj)
    for name, value in values.items():
        if name in slots:
            slots[name].__set__(obj, value)
        elif name == ITEMS and base is not None:
            refill(obj, value, base)
        else:
            attributes[name] = value


def refill(container: Any, items: Any, base: Any) -> None:
    """Replace a container's contents by the methods of `base`, which a subclass may override."""
    if base is np.ndarray:
        flat = np.fromiter(items, object, len(items))
        container[...] = flat.reshape(container.shape)
    elif issubclass(base, dict):
        pairs = list(items.items())
        base.clear(container)
        for key, item in pairs:
            base.__setitem__(container, key, item)
    elif base is array.array:
        container[:] = array.array(container.typecode, items)
    elif base is deque:
        deque.__init__(container, items, getattr(items, "maxlen", container.maxlen))
    else:
        base.__init__(container, items)


def _attributes(obj: Any) -> dict[Any, Any]:
    return vars(obj) if type(obj).__dictoffset__ else {}
