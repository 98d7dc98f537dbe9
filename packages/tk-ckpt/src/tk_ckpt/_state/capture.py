"""Live state as JSON and named tensors. The tensors are not copied yet."""

import functools
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from tk_ckpt._base import records
from tk_ckpt._base.tensors import describe
from tk_ckpt._base.tree import Place, blaming, label
from tk_ckpt._common.wrappers import strip_wrappers
from tk_ckpt._format.manifest import IMPLICIT
from tk_ckpt._format.precision import precision_note
from tk_ckpt._format.values import Encoder, Share
from tk_ckpt._state import baseline
from tk_ckpt._state.export import OVERWRITTEN, Exporter
from tk_ckpt._state.implicit import attributes, caches, gradients
from tk_ckpt._state.implicit.generators import Generators
from tk_ckpt._state.kinds import metrics, modules, optimizers, options, zero
from tk_ckpt._state.objects import bulk_objects, is_from_torch_or_tk, is_object, is_stateful, walk


class Capture(NamedTuple):
    entries: dict[str, Any]  # By name: {"per_rank": bool, "value": {"data": JSON, ...}}.
    tensors: dict[str, torch.Tensor]  # The live tensors that the JSON names.


class Inventory:
    """What is in `state` at one moment. Making one puts its new objects in the baseline.

    Attributes:
        homes: The place at which each value is saved, by its id.
        objects: Those that have a state dict.
    """

    def __init__(self, state: Mapping[str, Any], *, late: bool, restoring: bool = False) -> None:
        if not isinstance(state, Mapping):
            raise TypeError(
                "state must map names to things, as in dict(model=model), not be a "
                f"{type(state).__name__}."
            )
        if bad := [name for name in state if not isinstance(name, str) or name == IMPLICIT]:
            raise TypeError(f"The names in state must be strings other than {IMPLICIT!r}: {bad}.")
        self.state, self.values = state, list(walk(state))
        self.homes: dict[int, Place] = {}
        self.objects = list({id(v): v for _, v in self.values if is_stateful(v)}.values())
        self.tracker = attributes.Tracker(self.homes)
        self._late, self._restoring = late, restoring
        has_plain = False
        for place, value in self.values:
            if self.homes.setdefault(id(value), place) is place:
                for key, item in bulk_objects(value):
                    self.homes.setdefault(id(item), (*place, key))
            if isinstance(value, OVERWRITTEN):
                baseline.add(value, late, place)
            if is_object(value) and not is_stateful(value):
                has_plain = True
                if start := baseline.add(value, late, place):
                    start.attributes = dict.fromkeys(records.fields(value))
            if restoring and (start := baseline.start_of(value)):
                start.restored = True
        if has_plain:  # A parameter that a plain object refers to is saved with its module.
            self.homes.update({key: (name,) for key, name in self.names.items()})
        for obj in [*self.objects, *optimizers.among(self.objects)]:
            self.remember(obj)

    @functools.cached_property
    def named(self) -> dict[str, torch.Tensor]:
        """The modules' parameters, then the bare trained tensors. One may have several names."""
        in_modules, bare = {}, {}
        for place, value in self.values:
            if isinstance(value, nn.Module):
                prefix, named = label(place), value.named_parameters(remove_duplicate=False)
                in_modules.update({f"{prefix}/{strip_wrappers(key)}": p for key, p in named})
            elif isinstance(value, torch.Tensor) and value.requires_grad:
                bare[label(place)] = value
        return in_modules | bare

    @functools.cached_property
    def names(self) -> dict[int, str]:
        """The first name of each of those, by its id."""
        return {id(tensor): name for name, tensor in reversed(self.named.items())}

    @property
    def lists_generators(self) -> bool:
        return any(hasattr(type(obj), "_holds_global_generators") for obj in self.objects)

    def remember(self, obj: Any) -> None:
        """Put a stateful object and its parts in the baseline."""
        if baseline.start_of(obj) and self._late:
            return
        owners = attributes.owners(obj, (), self.homes)
        for part in [obj, *owners.values()]:
            if start := baseline.add(part, self._late, self.homes.get(id(part))):
                options.remember(part, start)
                if isinstance(part, Optimizer):
                    gradients.watch(part, start.facts)
                if part is not obj or owners.get("") is obj:
                    self.tracker.remember(part, start)
            if self._restoring and (start := baseline.start_of(part)):
                start.restored = True


def track(state: Mapping[str, Any]) -> None:
    """Check the names in `state`, and note its objects as the script has set them up."""
    Inventory(state, late=False)


def check(inventory: Inventory, skip: Collection[str]) -> None:
    """Raise TypeError, by name, if an entry holds something opaque."""
    exporter = Exporter(inventory.homes, lambda place, obj: None)
    for name, value in inventory.state.items():
        if name not in skip:
            exporter.export(value, (name,))
    for obj in inventory.objects if optimizers.among(inventory.objects) else ():
        if isinstance(obj, nn.Module | Optimizer):
            for path, owner in attributes.owners(obj, (), inventory.homes).items():
                place = (*inventory.homes[id(obj)], path)
                attributes.refuse_iterators(attributes.values(owner), place)


def capture(state: Mapping[str, Any]) -> Capture:
    """Describe each entry of `state`. Raises TypeError, by name, for what cannot be saved."""
    return _Capturing(Inventory(state, late=True)).run()


def state_of(obj: Any) -> Any:
    """Return the state dict of a stateful object, as it is saved."""
    if isinstance(obj, nn.Module):
        return modules.state_dict(obj)
    return zero.state_dict(obj) if zero.is_zero(obj) else obj.state_dict()


class _Capturing:
    def __init__(self, inventory: Inventory) -> None:
        self._inventory, self._encoder = inventory, Encoder()
        facts = [baseline.facts(one) for one in optimizers.among(inventory.objects)]
        self._is_training, self._steps = bool(facts), sum(one.get("steps", 0) for one in facts)
        self._began_unseen = not all(one.get("unused", True) for one in facts)
        self._lenient = Exporter(inventory.homes, lenient=True)
        self._implicit_notes: dict[Place, dict[str, Any]] = {}
        # What is saved beside the entry that is being described.
        self._notes: dict[Place, dict[str, Any]] = {}
        self._parameters: dict[str, list[Any]] = {}

    def run(self) -> Capture:
        inventory, entries = self._inventory, {}
        exporter = Exporter(inventory.homes, self._state_of)
        for name, value in inventory.state.items():
            self._notes, self._parameters, self._encoder.shares = {}, {}, []
            exporter.in_place, exporter.per_rank = [], False
            data = exporter.export(value, (name,))
            entries[name] = self._entry(name, data, exporter, self._notes)
        implicit: dict[str, Any] = {}
        if self._is_training and not inventory.lists_generators:
            implicit["generators"] = Generators().state_dict()
        if self._is_training:
            implicit["gradients"] = gradients.unused(inventory.objects, inventory.names)
        if implicit or self._implicit_notes:
            self._parameters, self._encoder.shares = {}, []
            entries[IMPLICIT] = self._entry(IMPLICIT, implicit, self._lenient, self._implicit_notes)
        return Capture(entries, self._encoder.tensors)

    def _entry(self, name: str, data: Any, exporter: Exporter, notes: dict[Place, Any]) -> Any:
        encode = self._encoder.encode
        notes = notes | {place: {"in_place": True} for place in exporter.in_place}
        prefix = (IMPLICIT,) if name == IMPLICIT else ()
        value = {"data": encode(data, (name,))}
        extras = {
            "parameters": self._parameters,
            "notes": {label(at): encode(note, (*prefix, *at)) for at, note in notes.items()},
            "shares": self._encoder.shares,
        }
        value |= {key: extra for key, extra in extras.items() if extra}
        return {"per_rank": exporter.per_rank, "value": value}

    def _state_of(self, place: Place, obj: Any) -> Any:
        """Return an object's state dict, and note what is saved beside it."""
        with blaming(place):
            state = state_of(obj)
            self._note(place, obj)
            found = self._attributes(place, obj, state)
            if isinstance(obj, Optimizer):
                for path, inner in optimizers.hidden_optimizers(obj).items():
                    self._note((*place, path), inner)
                    found[path] = inner.state_dict()
        if found:
            self._implicit_notes[place] = {"attributes": found}
        if zero.is_zero(obj):
            return state | {"state": Share(state["state"], zero.ranks_of(obj))}
        is_known = isinstance(obj, nn.Module | Optimizer) or is_from_torch_or_tk(obj)
        return state if is_known else Exporter().export(state, place)

    def _note(self, place: Place, obj: Any) -> None:
        note = self._notes[place] = {"class": zero.class_name(obj), **options.note(obj)}
        if isinstance(obj, nn.Module):
            note |= precision_note(obj)
        if isinstance(obj, Optimizer):
            parameters = optimizers.parameters(obj)
            note["names"] = [self._inventory.names.get(id(p)) for p in parameters]
            self._parameters[label(place)] = list(map(describe, parameters))

    def _attributes(self, place: Place, obj: Any, state: Any) -> dict[str, Any]:
        inventory, tracker = self._inventory, self._inventory.tracker
        parameters = optimizers.parameters(obj) if isinstance(obj, Optimizer) else []
        is_empty = state is None or (isinstance(state, Mapping) and not state)
        whole = is_empty or isinstance(obj, Optimizer)
        changes = {}
        for path, owner in attributes.owners(obj, parameters, inventory.homes).items():
            if not (whole or isinstance(owner, nn.Module)):
                continue  # Its state dict says what its state is.
            if not (baseline.start_of(owner) or isinstance(owner, torch.Tensor)):
                inventory.remember(owner)
            now = attributes.values(owner)
            if self._is_training:
                attributes.refuse_iterators(now, (*place, path))
            for change in tracker.changes(owner, now, parameters, whole, self._began_unseen):
                if change.name not in attributes.MODES or self._is_training:
                    changes[path + change.name] = change
        found = {}
        for path, change in caches.without_caches(obj, state, changes, self._steps).items():
            # A metric's sums are merged on a new world size, so each must be there in full.
            exporter = Exporter(lenient=True) if metrics.is_metric(change.owner) else self._lenient
            found[path] = exporter.export(change.value, (*place, "attributes", path), inside=True)
        return found
