"""Moving nested data to a device."""

import copy
import dataclasses
from collections import UserDict, UserList, deque
from collections.abc import Callable, Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

Move = Callable[[torch.Tensor], torch.Tensor]


def to_device(data: Any, device: torch.device | str | int | None = None) -> Any:
    """Return `data` with its tensors on `device`, at any depth. `data` is left as it is.

    Numeric NumPy arrays become tensors. Sequences, sets, named tuples, dataclasses, namespaces and
    mappings keep their types. Any other value passes through. A copy to a CUDA device does not
    block; any other does, since its result could be read too early.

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
    return map_tensors(data, lambda tensor: tensor.to(target, non_blocking=target.type == "cuda"))


def map_tensors(data: Any, move: Move) -> Any:
    if isinstance(data, torch.Tensor):
        return move(data)
    if isinstance(data, np.ndarray):
        return move(_as_tensor(data)) if _is_numeric(data) else data
    if isinstance(data, Mapping):
        return _with_values(data, {key: map_tensors(item, move) for key, item in data.items()})
    if isinstance(data, PackedSequence):  # Its batch sizes must stay on the CPU.
        values, _, *orders = data
        return type(data)(move(values), data.batch_sizes, *map_tensors(orders, move))
    if isinstance(data, tuple | set | frozenset):
        items = [map_tensors(item, move) for item in data]
        if all(new is old for new, old in zip(items, data, strict=True)):
            return data
        return getattr(type(data), "_make", type(data))(items)
    if isinstance(data, list | deque | UserList):
        clone = copy.copy(data)
        clone.clear()
        clone.extend(map_tensors(item, move) for item in data)
        return clone
    if isinstance(data, SimpleNamespace):
        return _with_attributes(data, list(vars(data)), move)
    if dataclasses.is_dataclass(data) and not isinstance(data, type):
        names = {field.name for field in dataclasses.fields(data) if hasattr(data, field.name)}
        return _with_attributes(data, [*names.union(getattr(data, "__dict__", ()))], move)
    return data


def _is_numeric(array: np.ndarray[Any, Any]) -> bool:
    # torch has no long double, and a tensor would lose a mask.
    return (
        array.dtype.kind in "biufc"
        and array.dtype.char not in "gG"
        and not isinstance(array, np.ma.MaskedArray)
    )


def _as_tensor(array: np.ndarray[Any, Any]) -> torch.Tensor:
    odd_strides = any(stride < 0 or stride % array.itemsize for stride in array.strides)
    if odd_strides or not (array.flags.writeable and array.dtype.isnative):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(array)


def _with_attributes(data: Any, names: list[str], move: Move) -> Any:
    clone = copy.copy(data)
    for name in names:
        object.__setattr__(clone, name, map_tensors(getattr(data, name), move))  # It may be frozen.
    return clone


def _with_values(data: Mapping[Any, Any], values: dict[Any, Any]) -> Any:
    clone: Any
    if isinstance(data, dict | UserDict):
        clone = copy.copy(data)
    elif type(data).__name__ == "mappingproxy":
        return type(data)(values)  # type: ignore[call-arg]
    else:
        # A shallow copy would share the mapping's inner store with the input. This one has the new
        # values wherever the old ones were, whatever the constructor takes.
        old = dict(data)
        memo = {id(key): key for key in old} | {id(old[key]): values[key] for key in old}
        clone = copy.deepcopy(data, memo)
    if isinstance(clone, MutableMapping):
        for key, value in values.items():
            clone[key] = value
    return clone
