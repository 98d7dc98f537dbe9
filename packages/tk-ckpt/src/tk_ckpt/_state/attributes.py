"""State that an object keeps in attributes, out of its state dict.

It is looked for only where it is known to hide: on optimizers, on metrics, on modules whose state
dict is empty, and in the generators of any module. Elsewhere an attribute may be half of a cache,
and restoring it alone would do harm.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from tk_ckpt import _torch
from tk_ckpt._base.tree import ATOMS, children, leaves
from tk_ckpt._common.generators import is_generator
from tk_ckpt._format.values import Encoder
from tk_ckpt._state import metrics, modules, optimizers, zero
from tk_ckpt._state.objects import is_from_torch_or_tk, is_stateful

_TORCH_OWN = frozenset(vars(nn.Module())) | _torch.OPTIMIZER_ATTRIBUTES
# How a dict that has an item for each parameter is saved: {(TAG, index): item}.
_BY_PARAMETER, _BY_ID = "parameter", "id of parameter"


class Owner(NamedTuple):
    """An object, or a part of one, whose attributes are saved."""

    obj: Any
    whole: bool  # All that is data; or else only generators, or a parameter's tensors.

    def values(self) -> dict[str, Any]:
        """Return the attributes that may be state."""
        obj, found = self.obj, vars(self.obj).items()
        if isinstance(obj, torch.Tensor):  # Such as the `hess` that Adahessian keeps on it.
            kept = (item for item in found if item[0][0] != "_" and "grad" not in item[0])
            return {name: value for name, value in kept if isinstance(value, torch.Tensor)}
        if not self.whole:
            return {k: v for k, v in found if k not in _TORCH_OWN and are_generators(v)}
        values = {
            name: value
            for name, value in found
            if name not in _TORCH_OWN
            and not name.endswith("_hooks")
            and not isinstance(value, torch.device | torch.dtype)
        }
        if metrics.is_metric(obj):
            values = {name: v for name, v in values.items() if name not in metrics.CONSTANTS}
            return values | dict.fromkeys(metrics.CACHES)
        if isinstance(obj, nn.Module):
            values.update(obj.named_buffers(recurse=False))
        return values

    def set(self, name: str, value: Any) -> None:
        if name in vars(self.obj) or not hasattr(self.obj, name):
            vars(self.obj)[name] = value
        else:  # A buffer.
            setattr(self.obj, name, value)


def owners(obj: Any, parameters: Sequence[Any], empty: bool) -> dict[str, Owner]:
    """Return the parts of a stateful object that may hide state, by paths such as "head.".

    `parameters` are an optimizer's, and `empty` tells whether the state dict is.
    """
    found = {}
    if isinstance(obj, nn.Module):
        kinds: dict[type, tuple[bool, bool]] = {}
        for path, part in modules.named_parts(obj):
            if (kind := kinds.get(type(part))) is None:
                whole = empty or metrics.is_metric(part) or metrics.is_collection(part)
                kind = kinds[type(part)] = whole, whole or not is_from_torch_or_tk(part)
            whole, searched = kind
            if searched or not path:
                found[path] = Owner(part, whole)
    elif isinstance(obj, Optimizer):
        for path, part in optimizers.family(obj).items():
            if not zero.is_zero(part) and not type(part).__module__.startswith("tk_"):
                found[path] = Owner(part, True)
        if not all(is_from_torch_or_tk(owner.obj) for owner in found.values()):
            present = ((i, p) for i, p in enumerate(parameters) if p is not None)
            found |= {f"params.{index}.": Owner(p, False) for index, p in present}
    return found


def are_generators(value: Any) -> bool:
    """Tell whether a value is a generator, or a list, tuple or dict of them."""
    items = value.values() if type(value) is dict else value
    if type(value) in (dict, list, tuple):
        return bool(value) and all(map(is_generator, items))
    return is_generator(value)


def to_saved(value: Any, parameters: Sequence[torch.Tensor]) -> Any:
    """Replace keys that are an optimizer's parameters, or their ids, by their indices."""
    if not isinstance(value, dict) or not value or not parameters:
        return value
    index = {id(parameter): i for i, parameter in enumerate(parameters)}
    if all(id(key) in index for key in value):
        return {(_BY_PARAMETER, index[id(key)]): item for key, item in value.items()}
    if all(type(key) is int and key in index for key in value):
        return {(_BY_ID, index[key]): item for key, item in value.items()}
    return value


def from_saved(saved: Any, parameters: Sequence[Any]) -> dict[Any, Any] | None:
    """Undo `to_saved`, or return None if that changed nothing."""
    keys = list(saved) if type(saved) is dict and parameters else []
    if not keys or type(keys[0]) is not tuple or keys[0][:1] not in ((_BY_PARAMETER,), (_BY_ID,)):
        return None
    return {
        parameters[index] if tag == _BY_PARAMETER else id(parameters[index]): item
        for (tag, index), item in saved.items()
        if parameters[index] is not None
    }


def is_data(value: Any, parameters: set[int]) -> bool:
    """Tell whether a value can be saved, and is not a way to reach parameters, given by id."""
    if type(value) in ATOMS:
        return True
    try:
        if any(isinstance(x, nn.Parameter) or id(x) in parameters for _, x in leaves(value)):
            return False
        Encoder().encode(value, ())
    except (TypeError, ValueError):
        return False
    return True


def holds_state(value: Any, parameters: set[int]) -> bool:
    """Tell whether something that is not data has a tensor or a generator of its own in it."""

    def contents(item: Any, depth: int) -> Iterator[Any]:
        yield item
        if depth and not (is_stateful(item) or callable(item) or isinstance(item, torch.Tensor)):
            for _, child in children(item) or getattr(item, "__dict__", {}).items():
                yield from contents(child, depth - 1)

    found = list(contents(value, 3))
    if any(isinstance(item, nn.Parameter) or id(item) in parameters for item in found):
        return False
    return any(isinstance(item, torch.Tensor) or is_generator(item) for item in found)
