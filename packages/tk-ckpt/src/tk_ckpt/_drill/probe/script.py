"""The user's own code in this process: the lines that are running, and their variables."""

import contextlib
import gc
import inspect
import math
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import FrameType, FunctionType, GeneratorType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from tk_ckpt._base.tensors import local
from tk_ckpt._drill.probe.digests import (
    ATOMS,
    DATA,
    WEIGHTS,
    Digests,
    Parts,
    address,
    global_generators,
    is_machinery,
    is_stateful,
)

GLOBAL_GENERATORS = "the global generators"
_MODULE_ATTRIBUTES = frozenset(vars(nn.Module())) - {"training"}  # What torch keeps on each module.
# More is probably a dataset, and too slow to read at every step.
_MOST_ELEMENTS, _MOST_ITEMS, _MOST_VALUES = 1 << 22, 1000, 10_000


def is_script(frame: FrameType) -> bool:
    return not is_machinery(frame.f_globals.get("__name__"))


def _is_own(module: object) -> bool:
    """Tell whether a module is the user's, and not installed."""
    file = getattr(sys.modules.get(str(module)), "__file__", None) or "-packages"
    return module == "__main__" or not (is_machinery(module) or "-packages" in file)


def frames() -> list[FrameType]:
    """Return the script's frames on this thread's stack, innermost first."""
    found, frame = [], inspect.currentframe()
    while frame:
        if is_script(frame):
            found.append(frame)
        if frame.f_globals.get("__name__") == "__main__" and frame.f_code.co_name == "<module>":
            break
        frame = frame.f_back
    return found


def place() -> str:
    """Name all the lines on the stack, since a function that saves may have several callers."""
    lines = [f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}" for frame in frames()]
    return ", called from ".join(lines)


class Variables(Digests):
    """Digests what the script holds beside `state`, whose entries `saved` has seen.

    It goes by attributes, which also show what a state dict lacks, and so runs none of the user's
    code. An object counts under the first name that leads to it.
    """

    def __init__(self, state: Mapping[str, Any], saved: Digests) -> None:
        super().__init__()
        self._state, self._saved = state, saved
        self._shapes = {t.shape for t in saved.tensors.values() if t.is_floating_point()}
        self._named: dict[int, Any] = {}
        self._budget = 0

    def of_script(self) -> dict[str, Parts]:
        names: dict[str, Any] = {}
        for frame in reversed(frames()):
            own_globals = frame.f_globals if _is_own(frame.f_globals.get("__name__")) else {}
            for name, value in (*own_globals.items(), *frame.f_locals.items()):
                if name[:2] != "__" and names.setdefault(name, value) is not value:
                    names[f"{frame.f_code.co_name}: {name}"] = value  # Two functions use one name.
        # An object that holds the entries, such as a trainer, is where the script keeps variables.
        for name, value in list(names.items()):
            is_plain = _is_own(type(value).__module__) and id(value) not in self._saved.known
            held = vars(value) if is_plain and type(value).__dictoffset__ else {}
            if any(is_stateful(item) and id(item) in self._saved.known for item in held.values()):
                names |= {f"{name}.{key}": item for key, item in held.items()}
                self.known[id(value)] = value, {}
        self._named = {id(value): value for value in names.values()}
        found = {GLOBAL_GENERATORS: global_generators()}
        for name, value in names.items():
            self._named.pop(id(value), None)
            if parts := self._of_variable(value):
                is_plain = type(value) in ATOMS or isinstance(value, torch.Tensor)
                found[f"`{name}`" + ("" if is_plain else f" ({type(value).__name__})")] = parts
        return found

    def of_iterator(self, frame: FrameType) -> Parts:
        parts = self._of_variable(dict(frame.f_locals))
        if frame.f_code.co_name == "__next__" or _is_own(frame.f_globals.get("__name__")):
            return parts
        # A library's generator, such as a progress bar, counts for its batches and not its clocks.
        return {path: d for path, d in parts.items() if d.startswith((DATA, WEIGHTS))}

    def _of_variable(self, value: Any) -> Parts:
        self._budget = _MOST_VALUES
        with contextlib.suppress(Exception):  # No odd object may fail the script.
            return self.of(value)
        return {}

    def of(self, value: Any) -> Parts:
        self._budget -= 1
        if type(value) not in ATOMS:
            has_one_name = not issubclass(type(value), torch.Tensor | np.ndarray | tuple | list)
            is_met = id(value) in self.known or id(value) in self._named
            if self._budget < 0 or (has_one_name and is_met):
                return {}
        return super().of(value)

    def _array(self, array: Any) -> Parts:
        if math.prod(array.shape) > _MOST_ELEMENTS:
            return {}
        if not isinstance(array, torch.Tensor):
            return super()._array(array)
        is_saved = address(local(array).to_dense()) in self._saved.tensors
        if is_saved and isinstance(array, nn.Parameter):
            return {"/requires_grad": str(array.requires_grad)}
        digest = super()._array(array)[""]
        is_like_weights = array.is_floating_point() and local(array).shape in self._shapes
        return {"": digest.replace(DATA, WEIGHTS) if is_like_weights and not is_saved else digest}

    def _stateful(self, value: Any) -> Parts:
        is_stock = is_machinery(type(value).__module__)
        if isinstance(value, nn.Module):
            kept = {"training", "p"} if is_stock else vars(value).keys() - _MODULE_ATTRIBUTES
            attributes = {name: item for name, item in vars(value).items() if name in kept}
            held = value._modules | value._parameters | value._buffers | attributes
            return self._fields(held.items())
        if not is_stock:
            return self._object(value)
        return {} if id(value) in self._saved.known else self._state_dict(value)

    def _object(self, value: Any) -> Parts:
        kind = type(value)
        if kind is GeneratorType:
            frame = value.gi_frame
            return self._fields(frame.f_locals.items()) if frame and is_script(frame) else {}
        if kind is FunctionType and _is_own(value.__module__):
            cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
            return self._fields((name, cell.cell_contents) for name, cell in cells)
        if kind is ModuleType and _is_own(value.__name__):
            return self._fields(item for item in vars(value).items() if item[0][:2] != "__")
        if issubclass(kind, Iterator) and kind.__module__ in ("builtins", "itertools"):
            # These have no attributes. Pickling would show more, but Python 3.14 ends that.
            return self._fields(enumerate(gc.get_referents(value)))
        return {} if id(value) in self._saved.known else super()._object(value)

    def _mapping(self, mapping: Mapping[Any, Any]) -> Parts:
        if mapping is self._state:  # Only an object with a state dict can hold more than is saved.
            return self._fields(item for item in mapping.items() if is_stateful(item[1]))
        is_long = len(mapping) > _MOST_ITEMS
        return {"/length": str(len(mapping))} if is_long else super()._mapping(mapping)

    def _series(self, items: list[Any]) -> Parts:
        return super()._series(items[-_MOST_ITEMS:]) | {"/length": str(len(items))}
