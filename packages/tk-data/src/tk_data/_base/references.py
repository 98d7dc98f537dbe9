"""What a Python object refers to, found without running any of its code."""

import contextlib
import dis
import functools
import gc
import re
import sys
import sysconfig
import weakref
from collections.abc import Iterator
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

Variables = dict[str, Any]

TK_PACKAGES = {"tk_ckpt", "tk_data", "tk_dist", "tk_log", "tk_optim", "tk_seed"}
_INSTALLED = re.compile("/(site|dist)-packages/")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
# Their functions' globals and their classes' attributes hold nothing of a user's.
_CORE = {*sys.stdlib_module_names, "torch", "numpy"}
# Of an installed library's classes, only these methods are searched.
_ENTRY_POINTS = {"__getitem__", "__getitems__", "__call__", "forward"}
_CODE = (FunctionType, staticmethod, classmethod, property, functools.cached_property)
_FIELDS: dict[type, tuple[str, ...]] = {
    MethodType: ("__self__", "__func__"),
    BuiltinMethodType: ("__self__",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
    CellType: ("cell_contents",),
}


def attributes(value: Any) -> Variables | None:
    """Return the `__dict__` of an instance."""
    if issubclass(type(value), type | ModuleType):
        return None
    try:
        found = object.__getattribute__(value, "__dict__")
    except Exception:
        return None
    return found if issubclass(type(found), dict) else None


def hidden_parts(value: Any) -> Iterator[tuple[str, Any]]:
    """Yield a name and a value for each reference that is neither an item nor in `__dict__`."""
    kind: Any = type(value)
    if issubclass(kind, type):
        yield from _class_parts(value)
    elif kind is FunctionType:
        yield from _function_parts(value)
    elif kind in _FIELDS:
        for name in _FIELDS[kind]:
            with contextlib.suppress(ValueError):  # An empty cell.
                yield name, getattr(value, name)
    elif kind is weakref.ref:
        yield "referent", value()
    else:
        for name, slot in _slots(kind):
            with contextlib.suppress(AttributeError):
                yield name, slot.__get__(value)
        if kind is MappingProxyType or (hasattr(kind, "__next__") and attributes(value) is None):
            yield from ((f"part{n}", part) for n, part in enumerate(gc.get_referents(value)[:256]))
        if package(kind.__module__) != "builtins":
            yield "__class__", kind


def global_variables(function: FunctionType) -> Iterator[tuple[Variables, str]]:
    """Yield the namespace and the name of each global variable that a function's code uses."""
    variables = function.__globals__
    if package(variables.get("__name__")) in _CORE:
        return
    own = _is_users(variables)
    loaded, names = _names(function.__code__)
    for name in loaded:
        kind = type(value := variables.get(name))
        if issubclass(kind, ModuleType):
            if own and _is_users(module := vars(value)):  # As in `utils.rng`.
                yield from ((module, other) for other in names if other in module)
        elif name in variables and (own or not issubclass(kind, FunctionType | type)):
            yield variables, name


@functools.lru_cache(1024)
def _names(code: CodeType) -> tuple[list[str], list[str]]:
    """Return the globals that the code loads, and all its names, those of attributes too."""
    loaded = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
    names = list(code.co_names)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            loaded += _names(inner)[0]
            names += _names(inner)[1]
    return list(dict.fromkeys(loaded)), list(dict.fromkeys(names))


def _function_parts(function: FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            yield name, cell.cell_contents
    yield "__defaults__", function.__defaults__
    yield "__kwdefaults__", function.__kwdefaults__


def _class_parts(kind: type) -> Iterator[tuple[str, Any]]:
    for base in kind.__mro__:
        if package(base.__module__) in _CORE:
            continue
        module = sys.modules.get(base.__module__)
        own = module is None or _is_users(vars(module))
        for name, part in list(vars(base).items()):
            if issubclass(type(part), _CODE):
                if name in _ENTRY_POINTS or (own and name != "__init__"):
                    yield name, part
            elif not name.startswith("__") and (own or not issubclass(type(part), type)):
                yield name, part


@functools.lru_cache(256)
def _slots(kind: type) -> list[tuple[str, MemberDescriptorType]]:
    """Return the slots of a class, which include the fields of `functools.partial`."""
    return [
        (name, part)
        for base in kind.__mro__
        if "__slots__" in vars(base) or base is functools.partial
        for name, part in vars(base).items()
        if type(part) is MemberDescriptorType
    ]


def package(module: object) -> str:
    return module.partition(".")[0] if isinstance(module, str) else ""


def _is_users(module: Variables) -> bool:
    """Tell the user's own modules from installed ones, whose code is too large to search."""
    name, file = package(module.get("__name__")), str(module.get("__file__"))
    installed = file.startswith(_STANDARD_LIBRARY) or bool(_INSTALLED.search(file))
    return name in ("__main__", "__mp_main__") or not (
        installed or name in _CORE or name in TK_PACKAGES
    )
