"""Moving nested data to a device."""

import copy
import dataclasses
import functools
import inspect
import operator
from collections import UserDict, UserList, UserString, deque
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

Move = Callable[[Any], Any]

_FLAT = (str, UserString, bytes, bytearray, memoryview, range)
_TAKEN_APART = (dict, UserDict, list, UserList, tuple, deque, set, frozenset, SimpleNamespace)
# The first parameter of a `to` method that converts units or time zones: pint, astropy, arrow.
_NOT_A_DEVICE = {"other", "unit", "units", "tz"}


def to_device(data: Any, device: torch.device | str | int | None = None) -> Any:
    """Return `data` with its tensors on `device`, at any depth. `data` is left as it is.

    Numeric NumPy arrays become tensors. Sequences, sets, named tuples, dataclasses, namespaces and
    mappings keep their types. Another object with a `to(device)` method is moved by that method,
    called on a shallow copy; a module is moved in place. Any other value passes through. A copy to
    a CUDA device does not block. Other copies do, since their result could be read too early.

    Args:
        data: A batch.
        device: Defaults to the current accelerator, or the CPU if there is none.

    Examples:
        >>> to_device({"x": np.arange(2), "name": "cat"}, "cpu")
        {'x': tensor([0, 1]), 'name': 'cat'}
    """
    if device is None and torch.accelerator.is_available():
        device = torch.accelerator.current_accelerator()
    target = torch.device("cpu" if device is None else device)

    def move(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.to(target, non_blocking=target.type == "cuda")
        return move_object(value, target)

    return map_movable(data, move)


def move_object(value: Any, device: torch.device | None) -> Any:
    # Some `to` methods work in place, and some of those return nothing.
    clone = value if isinstance(value, torch.nn.Module) else copy.copy(value)
    moved = clone.to(device)
    return clone if moved is None else moved


def map_movable(data: Any, move: Move) -> Any:
    """Return `data` with `move` applied to each tensor, and to each object that moves itself."""
    if isinstance(data, torch.Tensor):
        return move(data)
    if isinstance(data, np.ndarray):
        return move(_as_tensor(data)) if _is_numeric(data) else data
    kind: type = type(data)
    if _moves_itself(kind):
        return move(data)
    if isinstance(data, PackedSequence):  # Its batch sizes must stay on the CPU.
        values, _, *orders = data
        return type(data)(move(values), data.batch_sizes, *map_movable(orders, move))
    if kind in (list, tuple, set, frozenset):
        return kind(map_movable(item, move) for item in data)
    if isinstance(data, Mapping):
        return _with_values(data, move)
    if isinstance(data, Sequence | set | frozenset) and not isinstance(data, _FLAT):
        return _substitute(data, list(data), move)
    if isinstance(data, SimpleNamespace) or dataclasses.is_dataclass(kind):
        clone = copy.copy(data)
        fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
        for name in {*getattr(data, "__dict__", ()), *(field.name for field in fields)}:
            if hasattr(data, name):  # `object`'s method, since the class may be frozen.
                object.__setattr__(clone, name, map_movable(getattr(data, name), move))
        return clone
    return data


@functools.lru_cache(256)
def _moves_itself(kind: Any) -> bool:
    if issubclass(kind, _TAKEN_APART) or dataclasses.is_dataclass(kind):
        return False  # Their own `to` may leave out arrays and nested values.
    if not callable(method := getattr(kind, "to", None)):
        return False
    try:
        names = list(inspect.signature(method).parameters)
    except ValueError:  # Written in C.
        return True
    return len(names) > 1 and _NOT_A_DEVICE.isdisjoint(names[1:2])


def _is_numeric(array: np.ndarray[Any, Any]) -> bool:
    # torch has no long double, and a tensor would lose a mask.
    is_known = array.dtype.kind in "biufc" and array.dtype.char not in "gG"
    return is_known and not isinstance(array, np.ma.MaskedArray)


def _as_tensor(array: np.ndarray[Any, Any]) -> torch.Tensor:
    # torch knows only the native byte order, and one of NumPy's two codes for a 64-bit integer.
    dtype = np.dtype(f"{array.dtype.kind}{array.itemsize}")
    odd_strides = any(stride < 0 or stride % array.itemsize for stride in array.strides)
    if odd_strides or not (array.flags.behaved and array.dtype.isnative):
        array = array.astype(dtype, order="C")
    return torch.from_numpy(array.view(dtype))


def _with_values(data: Mapping[Any, Any], move: Move) -> Any:
    if not isinstance(data, dict | UserDict | MappingProxyType):
        return _substitute(data, list(data.values()), move)
    new = {key: map_movable(item, move) for key, item in data.items()}
    try:
        clone: Any = copy.copy(data)
        for key, value in new.items():
            clone[key] = value
    except TypeError:  # It is frozen.
        return type(data)(new)
    return clone


def _substitute(data: Any, items: list[Any], move: Move) -> Any:
    """Copy a container of any class, with moved items in the place of its own.

    Its constructor may take anything, and a shallow copy would share its inner store.
    """
    moved = [map_movable(item, move) for item in items]
    if all(map(operator.is_, moved, items)):
        return data
    if hasattr(data, "n_fields"):  # As torch.max returns.
        return type(data)(moved)
    if isinstance(data, tuple):
        clone = tuple.__new__(type(data), moved)
        getattr(clone, "__dict__", {}).update(getattr(data, "__dict__", {}))
        return clone
    return copy.deepcopy(data, dict(zip(map(id, items), moved, strict=True)))
