"""Moving nested data to a device."""

import copy
import dataclasses
import functools
import inspect
import operator
from collections import UserDict, UserList, UserString, deque
from collections.abc import Callable, Mapping, MutableMapping, Sequence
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
    if isinstance(data, Mapping):
        return _with_values(data, move)
    if isinstance(data, PackedSequence):  # Its batch sizes must stay on the CPU.
        values, _, *orders = data
        return type(data)(move(values), data.batch_sizes, *map_movable(orders, move))
    if isinstance(data, Sequence | set | frozenset) and not isinstance(data, _FLAT):
        return _with_items(data, move)
    if isinstance(data, SimpleNamespace):
        return _with_attributes(data, list(vars(data)), move)
    if dataclasses.is_dataclass(data) and not isinstance(data, type):
        names = {field.name for field in dataclasses.fields(data) if hasattr(data, field.name)}
        return _with_attributes(data, [*names.union(getattr(data, "__dict__", ()))], move)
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
    return (
        array.dtype.kind in "biufc"
        and array.dtype.char not in "gG"
        and not isinstance(array, np.ma.MaskedArray)
    )


def _as_tensor(array: np.ndarray[Any, Any]) -> torch.Tensor:
    # torch knows only the native byte order, and one of NumPy's two codes for a 64-bit integer.
    dtype = np.dtype(f"{array.dtype.kind}{array.itemsize}")
    odd_strides = any(stride < 0 or stride % array.itemsize for stride in array.strides)
    if odd_strides or not (array.flags.behaved and array.dtype.isnative):
        array = array.astype(dtype, order="C")
    return torch.from_numpy(array.view(dtype))


def _with_attributes(data: Any, names: list[str], move: Move) -> Any:
    clone = copy.copy(data)
    for name in names:
        object.__setattr__(clone, name, map_movable(getattr(data, name), move))  # It may be frozen.
    return clone


def _with_items(data: Any, move: Move) -> Any:
    kind: Any = type(data)
    clone: Any
    old = list(data)
    new = [map_movable(item, move) for item in old]
    if isinstance(data, list | deque | UserList):
        clone = copy.copy(data)
        clone.clear()
        clone.extend(new)
        return clone
    if all(map(operator.is_, new, old)):
        return data
    if not isinstance(data, Sequence) or hasattr(data, "n_fields"):  # As torch.max returns.
        return kind(new)
    if isinstance(data, tuple):
        clone = tuple.__new__(kind, new)
        getattr(clone, "__dict__", {}).update(getattr(data, "__dict__", {}))
        return clone
    return _substitute(data, old, new)


def _with_values(data: Mapping[Any, Any], move: Move) -> Any:
    old = dict(data.items())
    new = {key: map_movable(item, move) for key, item in old.items()}
    if isinstance(data, MappingProxyType):
        return MappingProxyType(new)
    clone: Any
    if isinstance(data, dict | UserDict):
        clone = copy.copy(data)
    else:
        clone = _substitute(data, [*old, *old.values()], [*new, *new.values()])
    try:
        for key, value in new.items() if isinstance(clone, MutableMapping) else ():
            clone[key] = value
    except TypeError:  # A frozen subclass of dict.
        return type(clone)(new)
    return clone


def _substitute(data: Any, old: list[Any], new: list[Any]) -> Any:
    """Copy a container of any class, with each of `new` where it holds that of `old`.

    Its constructor may take anything, and a shallow copy would share its inner store.
    """
    return copy.deepcopy(data, dict(zip(map(id, old), new, strict=True)))
