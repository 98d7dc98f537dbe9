"""Live state as JSON and named tensors. The tensors are not copied yet."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from tk_ckpt._base.tensors import describe
from tk_ckpt._base.tree import Place, blaming, label, listing, map_leaves
from tk_ckpt._common.generators import is_generator
from tk_ckpt._format.precision import precision_note
from tk_ckpt._format.values import Encoder, Share
from tk_ckpt._state import attributes, metrics, optimizers, zero
from tk_ckpt._state.baseline import Baseline, walk
from tk_ckpt._state.objects import is_from_torch_or_tk, is_per_rank, is_stateful, state_of
from tk_ckpt._state.parameters import first_names
from tk_ckpt._state.per_rank import PerRank


class Capture(NamedTuple):
    entries: dict[str, Any]  # By name: {"per_rank": bool, "value": {"data": JSON, ...}}.
    tensors: dict[str, torch.Tensor]  # The live tensors that the JSON names.
    warnings: list[str]  # Of state that is left out, unless an earlier save has warned of it.


def check_names(state: Mapping[str, Any]) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(
            f"state must map names to things, as in dict(model=model), not be a "
            f"{type(state).__name__}."
        )
    for name in state:
        if not isinstance(name, str):
            raise TypeError(f"The names in state must be strings, and {name!r} is not.")


_BASELINE = Baseline({})


def track(state: Mapping[str, Any]) -> None:
    """Check the names in `state`, and note its objects as the script has set them up."""
    check_names(state)
    _BASELINE.record(state, before_training=False)


def capture(
    state: Mapping[str, Any], baseline: Baseline | None = None, *, leaving: bool = False
) -> Capture:
    """Describe each entry of `state`. Raises TypeError, by name, for what cannot be saved.

    `baseline` is the run's. Without it, all of an object's attributes that may be state count.
    """
    check_names(state)
    capturing = _Capturing(state, baseline := baseline or _BASELINE)
    entries = {name: capturing.entry(name, value) for name, value in state.items()}
    warnings = [text for place, text in capturing.left_out.items() if place not in baseline.told]
    baseline.told.update(capturing.left_out)
    return Capture(entries, capturing.encoder.tensors, warnings)


def saved_form(value: Any) -> Any:
    """Return `value` with each object replaced by its state. The tensors are the live ones.

    An object that has state outside its state dict becomes a pair of that dict and the rest.
    """
    capturing = _Capturing({}, Baseline({}))

    def export(place: Place, leaf: Any) -> Any:
        if isinstance(leaf, PerRank):
            return saved_form(leaf.obj)
        if isinstance(leaf, torch.Generator):
            return leaf.get_state()
        if not is_stateful(leaf):
            return leaf
        state = state_of(leaf)
        hidden = capturing.hidden_state(place, leaf, state)
        return (state, hidden) if hidden else state

    return map_leaves(export, value)


class _Capturing:
    def __init__(self, state: Mapping[str, Any], baseline: Baseline) -> None:
        self._state, self._baseline = state, baseline
        self.encoder = Encoder()
        self.left_out: dict[str, str] = {}  # Warnings, by place.
        # What is saved beside the entry that is being described.
        self._per_rank = False
        self._notes: dict[Place, dict[str, Any]] = {}
        self._parameters: dict[str, list[Any]] = {}

    def entry(self, name: str, value: Any) -> dict[str, Any]:
        self._per_rank, self._parameters, self.encoder.shares = False, {}, []
        data = (pair for pair in walk(value, (name,)) if not is_stateful(pair[1]))
        self._notes = {at: self._baseline.changes(obj) for at, obj in data}
        encode = self.encoder.encode
        saved = {"data": encode(map_leaves(self._export, value, (name,)), (name,))}
        extras = {
            "parameters": self._parameters,
            "notes": {label(at): encode(note, at) for at, note in self._notes.items() if note},
            "shares": self.encoder.shares,
        }
        return {"per_rank": self._per_rank, "value": saved | {k: v for k, v in extras.items() if v}}

    def _export(self, place: Place, leaf: Any) -> Any:
        """Return what stands for a leaf of the entry, and note what is saved beside it."""
        if type(leaf) is torch.Tensor:
            return leaf
        self._per_rank = self._per_rank or is_per_rank(leaf)
        if isinstance(leaf, PerRank):
            return map_leaves(self._export, leaf.obj, place)
        if not is_stateful(leaf):
            return leaf
        with blaming(place):
            state = state_of(leaf)
            self._notes[place] = self._note(place, leaf, state)
            if isinstance(leaf, Optimizer):
                inner = optimizers.hidden_optimizers(leaf).items()
                for at, one in [(place, leaf), *(((*place, k), v) for k, v in inner)]:
                    self._parameters[label(at)] = list(map(describe, optimizers.parameters(one)))
        if zero.is_zero(leaf):
            return state | {"state": Share(state["state"], zero.ranks_of(leaf))}
        return state

    def _note(self, place: Place, obj: Any, state: Any) -> dict[str, Any]:
        note = {"class": zero.class_name(obj), **self._baseline.changes(obj)}
        if isinstance(obj, torch.nn.Module):
            note |= precision_note(obj)
        if isinstance(obj, Optimizer):
            note["names"] = [self._names.get(id(p)) for p in optimizers.parameters(obj)]
        if hidden := self.hidden_state(place, obj, state):
            note["attributes"] = hidden
        return note

    @functools.cached_property
    def _names(self) -> dict[int, str]:
        return first_names(self._state)

    def hidden_state(self, place: Place, obj: Any, state: Any) -> dict[str, Any]:
        """Return the state that `obj` keeps out of its state dict, by the attributes' paths."""
        empty = state is None or (isinstance(state, Mapping) and not state)
        if not isinstance(obj, torch.nn.Module | Optimizer):
            if empty and not is_from_torch_or_tk(obj):
                self._check_stateless(place, obj)
            return {}
        parameters = optimizers.parameters(obj) if isinstance(obj, Optimizer) else []
        ids = set(map(id, parameters))
        found, lost = {}, []
        for path, owner in attributes.owners(obj, parameters, empty).items():
            always = metrics.state_names(owner.obj) if metrics.is_metric(owner.obj) else ()
            for name, value in owner.values().items():
                if name not in always and self._baseline.is_setting(owner.obj, name, value):
                    continue
                if isinstance(obj, Optimizer) and value is getattr(owner.obj, "state", ()):
                    continue
                if attributes.is_data(saved := attributes.to_saved(value, parameters), ids):
                    found[path + name] = saved
                elif attributes.holds_state(value, ids):
                    lost.append(path + name)
        if isinstance(obj, Optimizer):
            found |= {k: v.state_dict() for k, v in optimizers.hidden_optimizers(obj).items()}
        # Whoever gave an optimizer a `state_dict` of its own has presumably seen to the rest.
        if lost and not (isinstance(obj, Optimizer) and optimizers.overrides(obj, "state_dict")):
            self._leave_out(place, obj, "its state dict lacks", lost)
        return found

    def _check_stateless(self, place: Place, obj: Any) -> None:
        """An object of unknown kind is not restored behind its back, as it may own resources."""
        moving = [
            name
            for name, value in getattr(obj, "__dict__", {}).items()
            if isinstance(value, torch.Tensor)
            or is_generator(value)
            or self._baseline.has_changed(obj, name, value)
            or (
                type(value) in (int, float)
                and value
                and not self._baseline.is_setting(obj, name, value)
            )
        ]
        if moving:
            self._leave_out(place, obj, "its state dict is empty, yet it has", moving)

    def _leave_out(self, place: Place, obj: Any, why: str, names: list[str]) -> None:
        self.left_out[label(place)] = (
            f"'{label(place)}' will not resume exactly: {why} {listing(names)}. Make "
            f"{type(obj).__name__}.state_dict() return that, and load_state_dict() restore it."
        )
