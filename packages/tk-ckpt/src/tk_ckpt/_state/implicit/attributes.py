"""What training has changed in the attributes of modules and optimizers, outside their state dicts.

An attribute is named by its path, such as "head.calls". A module's train mode is one of them.
"""

import copy
import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from tk_ckpt import _torch
from tk_ckpt._base.tensors import local, memory
from tk_ckpt._base.tree import ATOMS, DICTS, Place, label
from tk_ckpt._common import wrappers
from tk_ckpt._common.generators import is_generator
from tk_ckpt._format.manifest import ABSENT, checksum
from tk_ckpt._format.stand_ins import DELETED, SKIPPED
from tk_ckpt._format.values import Encoder
from tk_ckpt._state import baseline
from tk_ckpt._state.export import OVERWRITTEN, Exporter
from tk_ckpt._state.kinds import metrics, optimizers, zero
from tk_ckpt._state.objects import is_from_torch_or_tk, nature_of, walk

# Restored only when training goes on: the train mode, and DDP's flag to broadcast its buffers.
MODES = ("training", "require_forward_param_sync")
_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))
# How a dict that has an item for each parameter is saved: {(TAG, index): item}.
_BY_PARAMETER, _BY_ID = "parameter", "id of parameter"

Homes = Mapping[int, Place]


def owners(obj: Any, parameters: Sequence[Any], homes: Homes) -> dict[str, Any]:
    """Return the parts of a stateful object that have attributes, by paths such as "head."."""
    if isinstance(obj, nn.Module):
        found, outer = dict(wrappers.walk(obj)), obj
        while name := wrappers.wrapped_name(outer):
            found |= {"(DDP).": outer} if isinstance(outer, DistributedDataParallel) else {}
            outer = getattr(outer, name)
        return found
    if isinstance(obj, Optimizer):
        parts = optimizers.family(obj).items()
        found = {k: v for k, v in parts if not (zero.is_zero(v) or type(v).__module__[:3] == "tk_")}
        if not all(map(is_from_torch_or_tk, found.values())):
            found |= {f"params.{i}.": p for i, p in enumerate(parameters) if p is not None}
        return found
    found = {} if is_from_torch_or_tk(obj) else {"": obj}
    for name, value in getattr(obj, "__dict__", {}).items():
        if isinstance(value, nn.Module) and id(value) not in homes:  # Such as an EMA's copy.
            found.update(wrappers.walk(value, f"{name}."))
    return found


def values(owner: Any) -> dict[str, Any]:
    """Return the attributes that may be state, with a module's non-persistent buffers."""
    own = getattr(owner, "__dict__", {})
    if isinstance(owner, DistributedDataParallel):
        return {MODES[1]: own[MODES[1]]}
    is_module = isinstance(owner, nn.Module)
    torchs = _MODULE_ATTRIBUTES if is_module else ()
    # Hooks are not saved, so a flag that says they are installed, as transformers has, must not be.
    found = {k: own[k] for k in own if k not in torchs and k[:2] != "__" and "_hooks" not in k}
    if is_module:
        found = {k: v for k, v in found.items() if not isinstance(v, RemovableHandle)}
        found["training"], buffers = owner.training, _torch.buffer_slots(owner)
        for name in sorted(_torch.non_persistent_buffers(owner)):
            found[name] = buffers[name] if name in buffers else None  # noqa: SIM401 (TorchScript)
    elif isinstance(owner, torch.Tensor):  # Adahessian keeps `hess` on its parameters.
        kept = (item for item in found.items() if item[0][0] != "_" and "grad" not in item[0])
        return {name: value for name, value in kept if isinstance(value, torch.Tensor)}
    elif isinstance(owner, Optimizer):
        loaded = {id(own.get("state")), id(own.get("param_groups"))}
        names = (name for name in found if name not in _torch.OPTIMIZER_ATTRIBUTES)
        return {name: found[name] for name in names if id(found[name]) not in loaded}
    if metrics.is_metric(owner):
        found = {name: value for name, value in found.items() if name not in metrics.CONSTANTS}
        found |= dict.fromkeys(metrics.CACHES)
    return found


def refuse_iterators(now: dict[str, Any], place: Place) -> None:
    """Raise for an iterator. Other opaque attributes, such as a tokenizer, may well be constant."""
    for name, value in now.items():
        if isinstance(value, Iterator) and nature_of(value) == "opaque":
            raise TypeError(
                f"Cannot save '{label(place)}{name}': it is a running {type(value).__name__}, "
                "which does not show its position. Keep a count or an index in its place."
            )


def assign(owner: Any, name: str, value: Any) -> None:
    """Set an attribute without the side effects of a class's own `__setattr__`."""
    if isinstance(owner, nn.Module) and name in _torch.buffer_slots(owner):
        _torch.buffer_slots(owner)[name] = None if value is ABSENT else value
    elif value is ABSENT:
        vars(owner).pop(name, None)
    elif name == "training":  # TorchScript keeps it elsewhere.
        owner.training = value
    else:
        vars(owner)[name] = value


def by_index(value: Any, parameters: Sequence[torch.Tensor]) -> Any:
    """Replace a dict's keys that are an optimizer's parameters, or their ids, by their indices."""
    if not isinstance(value, dict) or not value or not parameters:
        return value
    index = {id(parameter): i for i, parameter in enumerate(parameters)}
    if all(id(key) in index for key in value):
        return {(_BY_PARAMETER, index[id(key)]): item for key, item in value.items()}
    if all(type(key) is int and key in index for key in value):
        return {(_BY_ID, index[key]): item for key, item in value.items()}
    return value


def by_parameter(saved: Any, parameters: Sequence[Any]) -> Any:
    """Undo `by_index`."""
    first = next(iter(saved), None) if type(saved) is dict and parameters else None
    if type(first) is not tuple or first[:1] not in ((_BY_PARAMETER,), (_BY_ID,)):
        return saved
    return {
        parameters[index] if tag == _BY_PARAMETER else id(parameters[index]): item
        for (tag, index), item in saved.items()
        if parameters[index] is not None
    }


def is_simple(value: Any) -> bool:
    """Tell whether a value is a number, text or None, or one container of those."""
    kind = type(value)
    if kind in DICTS:
        return ATOMS.issuperset(map(type, value)) and ATOMS.issuperset(map(type, value.values()))
    return kind in ATOMS or (kind in (tuple, list, set) and ATOMS.issuperset(map(type, value)))


def first_values(owner: Any) -> dict[str, Any]:
    """Return what to assign to take back the changes to an owner's simple attributes."""
    start, now = baseline.start_of(owner), values(owner)
    if start is None or isinstance(owner, torch.Tensor):
        return {}
    firsts = {name: start.attributes.get(name, DELETED) for name in now}
    return {
        name: copy.copy(old) if is_simple(old) else DELETED
        for name, old in firsts.items()
        if type(old) is not _Fingerprint and _differ(old, now[name])
        if not _Exported(now[name], {}).is_skipped
    }


def _differ(old: Any, new: Any) -> bool:
    return old is not new and (type(old) is not type(new) or old != new)


class _Fingerprint(NamedTuple):
    nbytes: int  # Of a value's tensors and arrays.
    digest: str | None
    is_tensor: bool = False


class _Exported:
    """One attribute's value, as it would be saved."""

    def __init__(self, value: Any, homes: Homes) -> None:
        self.value, exporter, self._encoder = value, Exporter(homes, lenient=True), Encoder()
        try:
            tree = exporter.export(value, ("",), inside=True)
            self._json = self._encoder.encode(tree, ())
        except (TypeError, ValueError):
            tree = self._json = None
        self.is_skipped = tree is SKIPPED or (tree is None and value is not None)
        self.nbytes, self.in_graph = exporter.nbytes, exporter.in_graph
        self.incomplete = exporter.incomplete

    @functools.cached_property
    def fingerprint(self) -> _Fingerprint:
        """It covers the tensors' bytes, since a write to `.data` or to an array leaves no trace."""
        if self.in_graph or self.is_skipped:
            return _Fingerprint(0, None)
        parts = [json.dumps(self._json)]
        for tensor in self._encoder.tensors.values():
            data = local(tensor).cpu().resolve_conj().resolve_neg().contiguous()
            parts.append(f"{data.dtype}{data.shape}{checksum(memory(data))}")
        is_tensor = isinstance(self.value, torch.Tensor)
        return _Fingerprint(self.nbytes, checksum("".join(parts).encode()), is_tensor)


class Change(NamedTuple):
    owner: Any
    name: str
    value: Any
    new_bytes: int = 0  # Its size, if it has more in tensors than the script gave it.
    in_graph: bool = False
    was_tensor: bool = False  # The script began it as one, if an empty one.


class Tracker:
    """Compares attributes with the baseline. One serves one save or restore."""

    def __init__(self, homes: Homes) -> None:
        self._homes = homes
        self._exported: dict[int, _Exported] = {}  # All layers of a model may share a config.

    def remember(self, owner: Any, start: baseline.Start) -> None:
        for name, value in values(owner).items():
            if is_simple(value):
                start.attributes[name] = copy.copy(value)
            elif not isinstance(owner, nn.Module | Optimizer):
                start.attributes[name] = _Fingerprint(0, None)  # It may be gigabytes of data.
            else:
                start.attributes[name] = self._export(value).fingerprint
                for _, part in walk({name: value}):
                    if isinstance(part, OVERWRITTEN):
                        baseline.add(part, start.late)

    def changes(
        self, owner: Any, now: dict[str, Any], parameters: Any, whole: bool, began_unseen: bool
    ) -> list[Change]:
        """Return what a restore must bring back of an owner's `values`, which are `now`.

        Args:
            whole: The owner keeps all its state in attributes.
            began_unseen: An optimizer had stepped before a Checkpointer saw it.
        """
        start, found = baseline.start_of(owner), []
        before, always = start.attributes if start else {}, set()
        if metrics.is_metric(owner):
            whole, always = True, {*metrics.state_names(owner), *metrics.CACHES}
        if (whole or began_unseen) and not (start and start.restored):
            # The baseline may be from mid-run, so all counts but the constructor's settings.
            given = optimizers.argument_names(type(owner)) | {"rank", "world_size"}
            unknown = (k for k in now if not (k.strip("_") in given and is_simple(now[k])))
            always.update(name for name in unknown if whole or _is_small(now[name]))
        builds_lazily = False  # It has made a function, or a helper that cannot be saved whole.
        for name, value in now.items():
            old = before.get(name, DELETED)
            if old is value and name not in always:
                continue
            if is_simple(value := by_index(value, parameters)):
                if name in always or _differ(old, value):
                    found.append(Change(owner, name, value))
                continue
            new, is_new = self._export(value), old is None or old is DELETED
            if new.is_skipped or (is_new and new.incomplete):
                builds_lazily |= is_new and (callable(value) or new.incomplete)
            elif new.in_graph or new.nbytes > (old.nbytes if type(old) is _Fingerprint else 0):
                size, was_tensor = 0 if whole else new.nbytes, getattr(old, "is_tensor", False)
                found.append(Change(owner, name, value, size, new.in_graph, was_tensor))
            elif name in always or _are_generators(value) or old != new.fingerprint:
                found.append(Change(owner, name, value))
        if found and start and isinstance(owner, nn.Module):
            found = _without_guards(owner, start, found, builds_lazily)
        return found + [Change(owner, name, DELETED) for name in before if name not in now]

    def _export(self, value: Any) -> _Exported:
        if id(value) not in self._exported:
            self._exported[id(value)] = _Exported(value, self._homes)
        return self._exported[id(value)]


def _without_guards(
    module: nn.Module, start: baseline.Start, changes: list[Change], builds_lazily: bool
) -> list[Change]:
    """Drop what says that a module has built a function, a hook or a child, which is not saved.

    The rerun must build that again, so it must not find `self.built` or `self.size` set.
    """
    children = () if start.late else wrappers.children(module).values()
    new = [child for child in children if not baseline.is_original(child)]
    settings = [v for c in new for v in values(c).values() if is_simple(v) and type(v) is not bool]

    def is_guard(change: Change) -> bool:
        value, was_none = change.value, start.attributes.get(change.name, DELETED) is None
        if change.name in MODES or type(value) not in (bool, int, str, tuple):
            return False
        return type(value) is bool or (is_simple(value) and (was_none or value in settings))

    kept = [change for change in changes if not is_guard(change)]
    has_built = len(kept) < len(changes) and (builds_lazily or new or _has_hooked(module, start))
    return kept if has_built else changes


def _has_hooked(module: nn.Module, start: baseline.Start) -> bool:
    """Tell whether a module's own code has installed a hook in mid-run."""
    classes = tuple(f"{cls.__qualname__}." for cls in type(module).__mro__)
    new = (hook for key, hook in _torch.hooks_within(module) if key >= start.next_hook)
    return any(getattr(getattr(h, "func", h), "__qualname__", "").startswith(classes) for h in new)


def _is_small(value: Any) -> bool:
    is_array = isinstance(value, torch.Tensor | np.ndarray)
    return np.prod(value.shape) <= 4096 if is_array else is_simple(value)  # type: ignore[return-value]


def _are_generators(value: Any) -> bool:
    """A generator counts even if it has not drawn yet, as the script may not have seeded it."""
    items = value.values() if type(value) is dict else value
    return any(map(is_generator, items if type(value) in (dict, list, tuple) else [value]))
