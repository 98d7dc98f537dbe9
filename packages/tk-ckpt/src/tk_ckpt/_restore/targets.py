"""The live things that a restore changes: how each is checked, loaded and put back."""

import contextlib
import copy
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from tk_ckpt._base.tensors import backup_of, copy_into, is_dtensor, is_expanded, is_real
from tk_ckpt._base.tree import Place, label, leaves, listing, map_leaves
from tk_ckpt._common.generators import is_generator
from tk_ckpt._format.stand_ins import is_stand_in
from tk_ckpt._format.tensor_info import Stored, as_tensor
from tk_ckpt._restore import fixes
from tk_ckpt._restore.matching import parameters
from tk_ckpt._state.capture import state_of
from tk_ckpt._state.implicit import caches
from tk_ckpt._state.kinds import modules, optimizers, zero
from tk_ckpt._state.merge import Merger

Rebind = Callable[[Any], None]


class Target:
    """A stateful object. Its loading may fail, so its state is backed up first."""

    can_fail, implicit, joins_shards = True, False, False

    def __init__(self, place: Place, obj: Any) -> None:
        self.place, self.obj = place, obj
        self.current = self._current()
        self.tensors = {at: leaf for at, leaf in leaves(self.current) if is_real(leaf)}
        self.warnings: list[str] = []  # Logged if the restore succeeds.

    def _current(self) -> Any:
        return state_of(self.obj)

    def model_for(self, at: Place, stored: Stored) -> torch.Tensor | None:
        """Return the live tensor whose sharding a saved one should take."""
        return self.tensors.get(at)

    def device_for(self, at: Place, stored: Stored) -> torch.device | None:
        """Return where a saved tensor should go; None for the kind of device it came from."""
        live = self.tensors.get(at)
        return None if live is None or live.is_cpu else live.device

    def check(self, saved: Any) -> None:
        """Raise if `saved`, read or not, is known not to fit."""

    def update(self, saved: Any, merger: Merger) -> None:
        """Make the changes that need none of the user's code. This comes before any `load`."""

    def load(self, saved: Any) -> None:
        """Run the object's own loading code. Only called if it `can_fail`."""
        self.obj.load_state_dict(saved)

    def backup(self) -> Callable[[], None]:
        """Return a function that undoes `load`."""
        contents = [(tensor, backup_of(tensor)) for tensor in self.tensors.values()]

        def copied(_: Place, leaf: Any) -> Any:
            if is_generator(leaf):
                return copy.deepcopy(leaf)
            return copy.copy(leaf) if type(leaf) in (np.ndarray, set, bytearray) else leaf

        before = map_leaves(copied, self.current)

        def undo() -> None:
            for tensor, content in contents:
                # A tensor that refuses `copy_` refused the restore too, so it has not changed.
                with contextlib.suppress(RuntimeError):
                    copy_into(tensor, content)
            self._reload(map_leaves(copied, before))  # A copy, since loading may consume it.

        return undo

    def _reload(self, before: Any) -> None:
        self.obj.load_state_dict(before)

    def _check_writable(self, saved: Any) -> None:
        """Refuse live tensors that cannot take a copy, and mention copies that will convert."""
        converted = []
        for at, leaf in leaves(saved):
            if (live := self.tensors.get(at)) is None or (tensor := as_tensor(leaf)) is None:
                continue
            if live.is_meta or (not self.can_fail and is_expanded(live)):
                raise ValueError(
                    f"Cannot restore into '{label(self.place + at)}': a meta or expanded tensor "
                    "has no memory for each element. Give it some, with to_empty() or clone()."
                )
            if live.dtype != tensor.dtype and live.shape == tensor.shape:
                converted.append(f"{label(self.place + at)} ({tensor.dtype} to {live.dtype})")
        if converted:
            self.warnings.append(f"Restoring converts {listing(converted, 3)}.")


class ModuleTarget(Target):
    """A module. Most are only copied into, which cannot fail once the shapes are checked."""

    def __init__(self, place: Place, obj: Any) -> None:
        super().__init__(place, obj)
        self.can_fail = not modules.loads_by_copying(obj)
        self._grown: dict[str, tuple[torch.nn.Module, str]] = {}

    def _current(self) -> Any:
        state = modules.state_dict(self.obj)
        if any(is_real(value) and value.layout != torch.strided for value in state.values()):
            return modules.state_dict(self.obj, keep_vars=True)  # See `copy_into`.
        return state

    def device_for(self, at: Place, stored: Stored) -> torch.device | None:
        if at in self.tensors and not str(at[0]).endswith("_extra_state"):
            return _device_to_copy_from(self.tensors[at])
        return super().device_for(at, stored)

    def check(self, saved: Any) -> None:
        if isinstance(saved, Mapping):
            self._grown = modules.grown_buffers(self.obj, self.current, saved)
        # A module with loading code of its own may rename keys or resize buffers.
        if not self.can_fail:
            self._check_fit(saved)
        self._check_writable(saved)

    def _check_fit(self, saved: Any) -> None:
        name, live, shape = label(self.place), self.current, modules.describe_shape
        if not isinstance(saved, Mapping):
            raise ValueError(f"'{name}' is a module, but what was saved is no state dict.")
        problems = []
        if missing := [key for key in live if key not in saved]:
            problems.append(f"the checkpoint lacks {listing(missing)}")
        if unexpected := [key for key in saved if key not in live and key not in self._grown]:
            problems.append(f"the module lacks {listing(unexpected)}")
        if misfits := [
            f"{key} has shape {shape(tensor)} but was saved as {shape(saved[key])}"
            for key, tensor in live.items()
            if key in saved and key not in self._grown and not modules.fits(tensor, saved[key])
        ]:
            problems.append(listing(misfits))
        if problems:
            raise ValueError(
                f"The module '{name}' does not fit the checkpoint: {'; '.join(problems)}. To "
                "resume, build the model as it was at the save. To start a new run from the parts "
                f"that fit, use load_weights. {fixes.without(self.place[0])}"
            )

    def update(self, saved: Any, merger: Merger) -> None:
        for key, (owner, name) in self._grown.items():
            merger.on_undo(setattr, owner, name, old := getattr(owner, name))
            setattr(owner, name, saved[key] if old is None else saved[key].to(old.device))
        for (key, *_), tensor in self.tensors.items():
            # Copied directly, as `load_state_dict` is quadratic in the number of children.
            value = saved.get(key) if isinstance(saved, Mapping) else None
            merger.reserve(tensor, value, copy=not (self.can_fail or key in self._grown))

    def load(self, saved: Any) -> None:
        modules.load_state_dict(self.obj, saved)

    _reload = load  # type: ignore[assignment]


class OptimizerTarget(Target):
    """An optimizer. Its state is saved by parameter, and may not exist yet in the live one."""

    def __init__(self, place: Place, obj: Any) -> None:
        super().__init__(place, obj)
        self.parameters: list[Any] = optimizers.parameters(obj)  # In the saved order.
        self._match = parameters.Match({}, None, self.parameters, [], self.parameters)
        self._requires_grad: dict[int, bool] = {}

    def match(
        self, saved: Any, then: Any, note: dict[str, Any], named: Mapping[str, Any], regroup: bool
    ) -> Any:
        """Check the fit, and return the part of `saved` to load. See `parameters.match`."""
        if not optimizers.is_standard(saved):
            if optimizers.is_standard(self.current):
                raise ValueError(f"'{label(self.place)}' was not saved as an optimizer's state.")
            return saved
        found = parameters.match(self.place, self.obj, saved, then, note, named, regroup)
        self._match, self.parameters = found, found.in_saved_order
        self._requires_grad = note.get("requires_grad", {})
        fresh = {*map(id, found.parameters)} - {*map(id, found.in_saved_order)}
        if new := listing((name for name, tensor in named.items() if id(tensor) in fresh), 3):
            name = label(self.place)
            self.warnings.append(f"'{name}' has no saved state for {new}, which start afresh.")
        return zero.own_part(self.obj, found.saved) if zero.is_zero(self.obj) else found.saved

    def _parameter(self, at: Place) -> torch.Tensor | None:
        live, is_state = self._match.parameters, len(at) > 2 and at[0] == "state"
        return live[at[1]] if is_state and type(at[1]) is int and 0 <= at[1] < len(live) else None

    def model_for(self, at: Place, stored: Stored) -> torch.Tensor | None:
        parameter = self._parameter(at)
        if at in self.tensors or parameter is None or not is_real(parameter):
            return self.tensors.get(at)
        return parameter if parameter.shape == stored.shape and stored.shape else None

    def device_for(self, at: Place, stored: Stored) -> torch.device | None:
        parameter = self._parameter(at)
        if parameter is None:
            return super().device_for(at, stored)
        return torch.device("cpu") if stored.record.device == "cpu" else parameter.device

    def update(self, saved: Any, merger: Merger) -> None:
        """Repeat what the script did to the optimizer in mid-run, before the checkpoint."""
        for index, parameter in enumerate(self.parameters):
            if parameter is not None and index in self._requires_grad:
                merger.on_undo(parameter.requires_grad_, parameter.requires_grad)
                parameter.requires_grad_(bool(self._requires_grad[index]))
        if added := self._match.added:
            for group, options in zip(added, saved["param_groups"][-len(added) :], strict=True):
                names = options.get("param_names")
                named = list(zip(names, group, strict=True)) if names else group
                options = {key: value for key, value in options.items() if key != "param_names"}
                self.obj.add_param_group(options | {"params": named})

    def load(self, saved: Any) -> None:
        self._load(saved, self._match.then)

    def _reload(self, before: Any) -> None:
        self._load(before, None)

    def _load(self, saved: Any, then: list[Any] | None) -> None:
        if not optimizers.is_standard(saved):
            self.obj.load_state_dict(saved)
        elif zero.is_zero(self.obj):
            zero.load_state_dict(self.obj, saved, then)
        else:
            optimizers.load_state_dict(self.obj, saved, then)

    def backup(self) -> Callable[[], None]:
        containers = optimizers.Containers(self.obj)
        if optimizers.loads_by_replacing(self.obj):
            return containers.roll_back
        reload = super().backup()

        def undo() -> None:
            containers.roll_back()  # Removes any group that `update` has added.
            reload()
            containers.roll_back()

        return undo


class DataTarget(Target):
    """An entry less its stateful objects, what a `PerRank` holds, an attribute or a gradient.

    Args:
        rebind: Puts another value in its place. ABSENT removes it.
        implicit: It is set once its owner has loaded its state dict.

    Attributes:
        models: The live tensors that the saved ones should be like. Of these, `tensors` are
            copied into.
        kept: The places in it that other targets restore.
        combine: Turns the list of what all old ranks saved into this rank's value.
    """

    can_fail = False

    def __init__(
        self, place: Place, obj: Any, rebind: Rebind | None = None, *, implicit: bool = False
    ) -> None:
        self.place, self.obj, self.current, self.tensors, self.warnings = place, obj, obj, {}, []
        self.implicit, self.joins_shards, self._rebind = implicit, not implicit, rebind
        self.models: dict[Place, torch.Tensor] = {}
        self.kept: list[Place] = []
        self.combine: Callable[[list[Any]], Any] | None = None

    def model_for(self, at: Place, stored: Stored) -> torch.Tensor | None:
        return self.models.get(at)

    def device_for(self, at: Place, stored: Stored) -> torch.device | None:
        if at in self.tensors:
            return _device_to_copy_from(self.tensors[at])
        return None if at not in self.models or self.models[at].is_cpu else self.models[at].device

    def check(self, saved: Any) -> None:
        if self.tensors:
            self._check_writable(saved)

    def update(self, saved: Any, merger: Merger) -> None:
        saved = self.combine(saved) if self.combine else saved
        self._result = merger.merge(self.obj, saved, self.place)

    def finish(self, merger: Merger) -> None:
        """Put the result in its place, once `merger` has committed."""
        result = merger.resolve(vars(self).pop("_result"))
        if self.implicit and is_stand_in(type(result)):
            return  # Its owner can build it again, but cannot work with a stand-in.
        if self.implicit:
            caches.keep(result)
        if self._rebind and (self.implicit or result is not self.obj):
            self._rebind(result)
            merger.on_undo(self._rebind, self.obj)


Load = tuple[Target, Any]  # A target, and what was saved for it.


def target_for(place: Place, obj: Any) -> Target:
    if isinstance(obj, torch.optim.Optimizer):
        return OptimizerTarget(place, obj)
    return ModuleTarget(place, obj) if isinstance(obj, torch.nn.Module) else Target(place, obj)


def _device_to_copy_from(live: torch.Tensor) -> torch.device:
    """What is only copied into a live tensor waits on the CPU, where there is room for it."""
    return live.device if is_dtensor(live) else torch.device("cpu")
