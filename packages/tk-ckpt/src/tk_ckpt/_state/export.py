"""Turning live values into trees of data, in which objects are stand-ins and nothing repeats."""

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from tk_ckpt._base import records
from tk_ckpt._base.tensors import local
from tk_ckpt._base.tree import ATOMS, DICTS, SEQUENCES, Place, check_depth, label, replaced
from tk_ckpt._common.generators import is_generator
from tk_ckpt._format import columns
from tk_ckpt._format.stand_ins import DEEP, DEEP_FIELD, DELETED, SKIPPED, Mark, stand_in
from tk_ckpt._format.values import Encoder, refusal
from tk_ckpt._state import baseline
from tk_ckpt._state.objects import is_from_torch_or_tk, is_object, is_stateful, nature_of
from tk_ckpt._state.per_rank import PerRank

OVERWRITTEN = (torch.Tensor, np.ndarray, set, deque)  # In place only if the run did so too.
_SHARED = (*OVERWRITTEN, *DICTS, list, itertools.count)
_VALUES = (*columns.IMMUTABLE, np.ndarray, torch.Tensor)  # In columns, these have no identity.


class Exporter:
    """Exports values that may share parts. Inside an object, a part that is elsewhere is a `Mark`.

    Args:
        homes: Where values are saved, by their ids.
        state_of: Returns what to save for an object with a state dict. Without it, that is refused.
        lenient: Skip what cannot be saved, for attributes that the user never listed.

    Attributes:
        in_place: The places of the tensors, arrays, sets and deques that the script began with.
        nbytes: The size of the tensors and arrays that were met.
        in_graph: Whether one of them is the result of a forward pass.
        incomplete: Whether an object has an attribute that was skipped.
    """

    def __init__(
        self,
        homes: Mapping[int, Place] | None = None,
        state_of: Callable[[Place, Any], Any] | None = None,
        *,
        lenient: bool = False,
    ) -> None:
        self._known, self._state_of, self._lenient = homes or {}, state_of, lenient
        self._homes: dict[int, Place] = {}
        self._alive: list[Any] = []  # So that no id in `_homes` is used again.
        self._deep: tuple[Place, list[Any]] | None = None  # The outermost object's `DEEP_FIELD`.
        self.in_place: list[Place] = []
        self.nbytes, self.in_graph, self.incomplete, self.per_rank = 0, False, False, False

    def export(self, value: Any, place: Place, inside: bool = False) -> Any:
        """Return the tree for `value`, which is `inside` an object or else is listed in `state`."""
        kind = type(value)
        if kind in ATOMS or (kind is torch.Tensor and not inside and not self._lenient):
            return value
        if self._lenient and _is_machinery(value):
            return SKIPPED
        if isinstance(value, PerRank):
            self.per_rank = True
            return self.export(value.obj, place, inside)
        is_deep = len(place) > DEEP and is_object(value) and not isinstance(value, tuple)
        if is_deep and self._deep and not self._mark(value):
            self._home(value, (*self._deep[0], len(self._deep[1])))
            self._deep[1].append(value)
        home = self._home(value, place) if _has_identity(value) else place
        if inside and home != place and label(home) != label(place):
            return Mark("same", label(home))
        if isinstance(value, OVERWRITTEN) and baseline.is_original(value):
            self.in_place.append(place)
        if kind in DICTS or kind in SEQUENCES or kind in (set, frozenset):
            return self._container(value, place, inside)
        try:
            return self._other(value, place, inside)
        except TypeError:
            if not self._lenient:
                raise
            return SKIPPED

    def _home(self, value: Any, place: Place) -> Place:
        self._alive.append(value)
        return self._known.get(id(value)) or self._homes.setdefault(id(value), place)

    def _other(self, value: Any, place: Place, inside: bool) -> Any:
        kind = nature_of(value)
        self.per_rank |= hasattr(type(value), "reshard_state")
        if kind == "leaf" and not (inside and is_object(value)):
            return self._leaf(value, place, inside)
        if not self._lenient and is_stateful(value):
            if self._state_of is None:
                raise refusal(place, f"a {type(value).__name__} inside a state dict")
            return self._state_of(place, value)
        if kind == "tool" and inside:
            return SKIPPED
        if isinstance(value, DataLoader) and not inside:
            raise TypeError(
                f"Cannot save '{label(place)}': a DataLoader does not show its position. Use "
                "tk.Loader, or leave it out of state and save only between epochs."
            )
        if not (is_object(value) or records.kind_of(value)):
            raise refusal(place, f"of type {type(value).__module__}.{type(value).__qualname__}")
        check_depth(place)
        record, values = records.kind_of(value), records.fields(value)
        fields = self._fields(values, place, inside, is_tuple=record == "namedtuple")
        self.incomplete |= any(item is SKIPPED for item in fields.values())
        if (start := baseline.start_of(value)) and not record:
            fields |= dict.fromkeys(sorted(start.attributes.keys() - values.keys()), DELETED)
        try:
            return stand_in(record or "object", type(value).__name__, fields)
        except ValueError as error:
            raise refusal(place, f"an object that cannot be read back ({error})") from None

    def _fields(self, values: Any, place: Place, inside: bool, is_tuple: bool) -> dict[str, Any]:
        if self._deep or is_tuple:
            inside = inside or not is_tuple
            return {
                name: self.export(item, (*place, name), inside) for name, item in values.items()
            }
        at, deep = self._deep = (*place, DEEP_FIELD), []
        try:
            fields = self._fields(values, place, True, False)
            items = [self.export(item, (*at, index), True) for index, item in enumerate(deep)]
        finally:
            self._deep = None
        return fields | {DEEP_FIELD: items} if items else fields

    def _leaf(self, value: Any, place: Place, inside: bool) -> Any:
        if inside and isinstance(value, np.memmap) and not value.flags.writeable:
            return SKIPPED  # It is an open file.
        if type(value) is itertools.count and not inside:
            raise refusal(place, "a count, which cannot be set in place")
        if type(value) not in (bytes, bytearray) and not torch.nn.parameter.is_lazy(value):
            Encoder().encode(value, place)  # Raises for what cannot be stored.
        if isinstance(value, torch.Tensor | np.ndarray):
            self._count([value])
        return value

    def _count(self, arrays: Sequence[Any]) -> None:
        if isinstance(arrays[0], np.ndarray):
            self.nbytes += sum(array.nbytes for array in arrays)
        elif self._lenient:
            self.nbytes += sum(tensor.numel() * tensor.itemsize for tensor in arrays)
            self.in_graph |= any(tensor.grad_fn for tensor in arrays)

    def _container(self, value: Any, place: Place, inside: bool) -> Any:
        check_depth(place)
        kind = type(value)
        if kind in (set, frozenset):
            return kind(self._key(item, place) for item in value)
        if len(value) > columns.MANY:
            with contextlib.suppress(columns.UnlikeError):
                return self._pack(value, place)
        pairs = value.items() if kind in DICTS else enumerate(value)
        changes = {
            key: self.export(item, (*place, key), inside)
            for key, item in pairs
            if type(item) not in ATOMS
        }
        if value and sum(item is SKIPPED for item in changes.values()) == len(value):
            return SKIPPED  # Such as a list of callbacks, which the script may have changed since.
        result = replaced(value, changes)
        if kind in DICTS and not ATOMS.issuperset(map(type, value)):
            items = {self._key(key, place): item for key, item in result.items()}
            records.refill(result, items, kind)
        return result

    def _key(self, key: Any, place: Place) -> Any:
        """Return a dict's key or a set's member. An object can be one if it is saved elsewhere."""
        if type(key) in ATOMS:
            return key
        try:
            Encoder().encode(key, (*place, "(key)"), key=True)
        except TypeError:
            if not (mark := self._mark(key)):
                raise
            return mark
        return key

    def _mark(self, value: Any) -> Mark | None:
        home = self._known.get(id(value)) or self._homes.get(id(value))
        return Mark("same", label(home)) if home else None

    def _pack(self, container: Any, place: Place) -> Any:
        is_dict = type(container) in DICTS
        items = list(container.values() if is_dict else container)
        kinds = set(map(type, items))
        if is_dict and torch.Tensor in kinds and str in set(map(type, container)):
            raise columns.UnlikeError  # It may be a state dict, whose tensors are wanted by name.
        if torch.Tensor in kinds and (start := baseline.start_of(items[0])) and start.restored:
            raise columns.UnlikeError  # The script began with them, perhaps as views of weights.
        if mutable := {kind for kind in kinds if not issubclass(kind, _VALUES)}:
            for index, key in enumerate(container if is_dict else range(len(items))):
                at = (*place, key)
                if type(items[index]) in mutable and self._home(items[index], at) != at:
                    items[index] = self._mark(items[index])
        return columns.pack(container, items, self._screen)

    def _screen(self, items: Sequence[Any], nested: bool) -> Sequence[Any]:
        first = items[0]
        if type(first) in (np.ndarray, torch.Tensor):
            self._count(items)
            return items
        if isinstance(first, columns.IMMUTABLE):
            return items
        is_plain = is_object(first) and not (is_stateful(first) or is_from_torch_or_tk(first))
        if not (is_plain or type(first) in (dict, list)):
            raise columns.UnlikeError
        items = [self._mark(item) or item for item in items] if nested else items
        ids = [id(item) for item in items if type(item) is not Mark]
        if len(set(ids)) < len(ids):  # Columns cannot say that two items share a part.
            raise columns.UnlikeError
        return items


def _has_identity(value: Any) -> bool:
    """Tell whether it matters that two places hold this one value, and not equal ones."""
    if isinstance(value, _SHARED) or is_generator(value):
        return True
    return not isinstance(value, tuple) and (is_object(value) or is_stateful(value))


def _is_machinery(value: Any) -> bool:
    """Tell whether a module's or an optimizer's attribute is part of how it works."""
    if isinstance(value, torch.Tensor) and not isinstance(value, torch.nn.Parameter):
        if any(placement.is_partial() for placement in getattr(value, "placements", ())):
            return True
        held = local(value)  # FSDP frees the memory of the weights that it has gathered.
        is_dense = type(held) is torch.Tensor and held.layout == torch.strided
        return is_dense and held.numel() > 0 and not held.untyped_storage().nbytes()
    if nature_of(value) == "leaf":
        return isinstance(value, torch.nn.Parameter | torch.device)
    return is_from_torch_or_tk(value) or isinstance(value, torch.nn.Module | torch.optim.Optimizer)
