"""The user's own code in this process: its files, the lines that are running, their variables."""

import functools
import inspect
import sys
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from types import FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from torch import nn

from tk_ckpt._base.tree import ATOMS
from tk_ckpt._common.generators import is_generator

_DEPTH = 3  # Enough for `trainer.loader.dataset.rng`.
_WIDTH = 64  # A longer list or dict is data, and is not searched.
_CODE = (ModuleType, type, FunctionType)
_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))  # What torch itself keeps on every module.


class Variable(NamedTuple):
    name: str  # As the script would write it, such as `trainer.losses`.
    value: Any
    is_own: bool  # Reached only through the script's own variables, classes and containers.


def is_stateful(value: object) -> bool:
    # Asks the type, since any of a script's objects comes here, and `__getattr__` may do anything.
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")


def _is_machinery(module: str) -> bool:
    package = module.partition(".")[0]
    return package in sys.stdlib_module_names or package == "torch" or package.startswith("tk_")


@functools.cache
def _is_own_module(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return module == "__main__" or not (_is_machinery(module) or "-packages" in file)


def _is_own_class(kind: type) -> bool:
    return kind.__name__.endswith("Namespace") or _is_own_module(str(kind.__module__))


def frames() -> list[FrameType]:
    """Return the script's frames on this thread's stack, innermost first."""
    found, frame = [], inspect.currentframe()
    while frame:
        module = frame.f_globals.get("__name__", "")
        if not _is_machinery(module):
            found.append(frame)
        if module == "__main__" and frame.f_code.co_name == "<module>":
            break
        frame = frame.f_back
    return found


def place(stack: list[FrameType]) -> str:
    """Name all the lines on the stack, since a function that saves may have several callers."""
    lines = [f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}" for frame in stack]
    return ", called from ".join(lines)


def sources(stack: list[FrameType]) -> list[str]:
    """Return the files of the running script and of the modules that lie beside or below it."""
    running = [frame.f_code.co_filename for frame in stack]
    folders = tuple(f"{Path(file).parent}/" for file in running if "-packages" not in file)
    modules = [module for module in list(sys.modules.values()) if type(module) is ModuleType]
    files = [vars(module).get("__file__") or "" for module in modules]
    beside = [file for file in files if file.startswith(folders) and "-packages" not in file]
    return sorted({*running, *beside})


def variables(stack: list[FrameType]) -> Iterator[Variable]:
    """Yield the script's variables and what they hold, each object under its shortest name."""
    names: dict[str, Any] = {}
    for frame in stack:
        for name, value in (*frame.f_locals.items(), *frame.f_globals.items()):
            if names.setdefault(name, value) is not value:  # Two functions use one name.
                names[f"{frame.f_code.co_name}: {name}"] = value
    queue = deque(
        (Variable(name, value, True), 0) for name, value in names.items() if name[:2] != "__"
    )
    seen = {}  # Holds the values, so that no id is used again.
    while queue:
        variable, depth = queue.popleft()
        name, value, is_own = variable
        if type(value) in ATOMS:
            yield variable  # Equal numbers may be one object, and are still two variables.
        elif id(value) not in seen and not issubclass(type(value), _CODE):
            seen[id(value)] = value
            yield variable
            if depth < _DEPTH:
                queue.extend(
                    (Variable(name + suffix, part, is_own and is_own_part), depth + 1)
                    for suffix, part, is_own_part in _parts(value)
                    if type(part) not in ATOMS or (is_own and is_own_part)
                )


def _parts(value: Any) -> list[Variable]:
    if isinstance(value, nn.Module):
        return [
            Variable(f".{path}.{name}" if path else f".{name}", part, True)
            for path, module in value.named_modules()
            for name, part in vars(module).items()
            if name not in _MODULE_ATTRIBUTES
            and (
                _is_own_class(type(module))
                or is_generator(part)
                or (name == "p" and isinstance(module, nn.Dropout))
            )
        ]
    if isinstance(value, dict | list | tuple):
        if len(value) > _WIDTH:
            return []
        is_dict = isinstance(value, dict)
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return [
            Variable(f"[{key!r}]", part, is_dict or hasattr(part, "__dict__"))
            for key, part in list(items)
            if isinstance(key, str | int)
        ]
    # A stateful object's private parts are in its `state_dict`, if they matter.
    stateful, is_own = is_stateful(value), _is_own_class(type(value))
    attributes = list(getattr(value, "__dict__", {}).items())
    return [
        Variable(f".{name}", part, is_own)
        for name, part in attributes
        if not stateful or not name.startswith("_") or is_generator(part)
    ]
