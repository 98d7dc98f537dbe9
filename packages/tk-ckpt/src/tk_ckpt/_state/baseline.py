"""The state as the script set it up, before any step or restore.

Comparing with it tells what training has changed, which a restore must bring back, from what the
script has chosen, which a restore must leave to the script.
"""

import copy
import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from tk_ckpt._base.tree import ATOMS, MAX_DEPTH, Place, children
from tk_ckpt._state import attributes, optimizers
from tk_ckpt._state.objects import is_from_torch_or_tk, is_stateful
from tk_ckpt._state.per_rank import PerRank

_SMALL = 1000  # A container with more items is data, and is not searched or compared.
_MUTABLE = (np.ndarray, set, deque)
_NOT_SIMPLE = object()


class _Start:
    """What one object was like."""

    def __init__(self, obj: Any) -> None:
        self.is_still = weakref.ref(obj)
        self.settings: dict[str, Any] = {}  # Its attributes that are simple values.
        self.groups: int | None = None
        self.requires_grad: dict[int, bool] = {}  # By the parameter's id.
        self.rates: list[float] | None = None
        self.before_training = False


class Baseline:
    """Keeps no object alive, and calls no `state_dict()`."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self._starts: dict[int, _Start] = {}
        self.told: set[str] = set()  # The warnings that saves have given.
        self.record(state, before_training=False)

    def record(self, state: Mapping[str, Any], *, before_training: bool = True) -> None:
        """Note the objects that are new. A restore comes before training; a save may not."""
        for _, obj in walk(dict(state), ()):
            for part in _parts(obj):
                if (start := self._start(part)) is None:
                    start = self._starts[id(part)] = _describe(part)
                start.before_training |= before_training

    def is_setting(self, owner: Any, name: str, value: Any) -> bool:
        """Tell whether an attribute is one that the script chose and training has not changed."""
        start = self._start(owner)
        if self.has_changed(owner, name, value) or _simple(value) is _NOT_SIMPLE:
            return False
        if start is not None and start.before_training:
            return name in start.settings
        # A counter may have moved before it was first seen, so go by the name.
        return name.strip("_") in optimizers.argument_names(owner) | {"rank", "world_size"}

    def has_changed(self, owner: Any, name: str, value: Any) -> bool:
        start = self._start(owner)
        if start is None or name not in start.settings:
            return False
        old, new = start.settings[name], _simple(value)
        return old is not new and (type(old) is not type(new) or old != new)

    def changed_settings(self, owner: Any) -> dict[str, Any]:
        """Return the first values of the attributes that have changed since."""
        start, now = self._start(owner), vars(owner)
        return {
            name: copy.copy(value)
            for name, value in (start.settings if start else {}).items()
            if self.has_changed(owner, name, now.get(name))
        }

    def changes(self, obj: Any) -> dict[str, Any]:
        """Return the notes that a checkpoint keeps on what has become of an object."""
        start = self._start(obj)
        if start is None:
            return {}
        notes: dict[str, Any] = {"in_place": type(obj) in _MUTABLE, "first_rates": start.rates}
        if start.groups is not None:
            notes["added_groups"] = max(len(obj.param_groups) - start.groups, 0)
            notes["requires_grad"] = {
                index: parameter.requires_grad
                for index, parameter in enumerate(optimizers.parameters(obj))
                if parameter.requires_grad != start.requires_grad.get(id(parameter))
            }
        return {name: note for name, note in notes.items() if note}

    def _start(self, obj: Any) -> _Start | None:
        start = self._starts.get(id(obj))
        return start if start is not None and start.is_still() is obj else None


def walk(value: Any, place: Place, seen: set[int] | None = None) -> Iterator[tuple[Place, Any]]:
    """Yield the stateful objects, arrays, sets and deques in a value, less those in bulk data."""
    seen = set() if seen is None else seen
    if isinstance(value, PerRank):
        value = value.obj
    if type(value) in ATOMS or id(value) in seen or len(place) > MAX_DEPTH:
        return
    items = children(value)
    if type(value) in _MUTABLE or (items is None and is_stateful(value)):
        yield place, value
    elif items is not None and not (hasattr(value, "__len__") and len(value) > _SMALL):
        seen.add(id(value))
        for key, item in items:
            yield from walk(item, (*place, key), seen)


def _parts(obj: Any) -> list[Any]:
    parts = [obj] if hasattr(obj, "__weakref__") or type(obj) in _MUTABLE else []
    if isinstance(obj, torch.nn.Module | Optimizer):
        may_be_empty = isinstance(obj, torch.nn.Module) and next(obj.parameters(), None) is None
        found = attributes.owners(obj, (), may_be_empty).values()
        parts += [owner.obj for owner in found if owner.whole]
    return parts


def _describe(obj: Any) -> _Start:
    start = _Start(obj)
    if isinstance(obj, torch.nn.Module | Optimizer) or not is_from_torch_or_tk(obj):
        values = attributes.Owner(obj, True).values() if hasattr(obj, "__dict__") else {}
        simple = {name: _simple(value) for name, value in values.items()}
        start.settings = {name: value for name, value in simple.items() if value is not _NOT_SIMPLE}
    if isinstance(obj, Optimizer) and hasattr(obj, "param_groups"):
        start.groups = len(obj.param_groups)
        start.requires_grad = {id(p): p.requires_grad for p in optimizers.parameters(obj)}
    if isinstance(obj, ReduceLROnPlateau) and obj.last_epoch == 0:
        start.rates = [float(group["lr"]) for group in obj.optimizer.param_groups]
    return start


def _simple(value: Any) -> Any:
    """Return a copy of a number, a text or a small container of those, or else `_NOT_SIMPLE`."""
    if type(value) in ATOMS:
        return value
    if type(value) in (list, tuple, set, dict) and len(value) <= _SMALL:
        items = [*value, *value.values()] if type(value) is dict else value
        if all(type(item) in ATOMS for item in items):
            return copy.copy(value)
    return _NOT_SIMPLE
