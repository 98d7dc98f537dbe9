"""The live things that a restore changes: how each is checked, loaded and put back."""

import contextlib
import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from tk_ckpt._base.tensors import is_dtensor
from tk_ckpt._base.tree import Place, children, label, leaves, listing, map_leaves
from tk_ckpt._common.generators import generator_kind, is_generator
from tk_ckpt._format.manifest import ABSENT
from tk_ckpt._format.tensor_info import Record, Stored, as_tensor
from tk_ckpt._state import attributes, modules, optimizers, parameters, zero
from tk_ckpt._state.in_place import (
    Updater,
    backup_of,
    can_hold,
    copy_into,
    is_expanded,
    is_real,
    same_kind_of_generator,
)
from tk_ckpt._state.objects import is_stateful, state_of

Rebind = Callable[[Any], None] | None  # Puts another value in an entry's place; ABSENT removes it.


class Target:
    """A stateful object. Its loading may fail, so its state is backed up first."""

    can_fail = True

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

    def update(self, saved: Any, updater: Updater) -> None:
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
            self._reload(map_leaves(copied, before))  # Its loading may take that apart.

        return undo

    def _reload(self, before: Any) -> None:
        self.load(before)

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
            modules.check_fit(self.place, self.current, saved, self._grown.keys())
        self._check_writable(saved)

    def update(self, saved: Any, updater: Updater) -> None:
        for key, (owner, name) in self._grown.items():
            updater.on_undo(setattr, owner, name, old := getattr(owner, name))
            setattr(owner, name, saved[key] if old is None else saved[key].to(old.device))
        for at, tensor in self.tensors.items():
            if self.can_fail:
                updater.reserve(tensor, saved.get(at[0]) if isinstance(saved, Mapping) else None)
            elif at[0] not in self._grown:
                # `load_state_dict` takes time that is quadratic in the number of children.
                updater.copy(tensor, saved[at[0]])

    def load(self, saved: Any) -> None:
        modules.load_state_dict(self.obj, saved)


class OptimizerTarget(Target):
    """An optimizer. Its state is saved by parameter, and may not exist yet in the live one."""

    def __init__(self, place: Place, obj: Any) -> None:
        super().__init__(place, obj)
        self.parameters: Sequence[Any] = optimizers.parameters(obj)  # In the saved order.
        self._match: parameters.Match | None = None
        self._requires_grad: dict[int, bool] = {}

    def match(
        self,
        saved: Any,
        then: list[Record] | None,
        note: dict[str, Any],
        named: Mapping[str, torch.Tensor],
        regroup: bool,
    ) -> Any:
        """Check the fit, and return the part of `saved` to load. See `parameters.match`."""
        if not optimizers.is_standard(saved):
            if optimizers.is_standard(self.current):
                raise ValueError(
                    f"'{label(self.place)}' is an optimizer, but no optimizer's state was saved."
                )
            return saved
        self._match = found = parameters.match(
            self.place, self.obj, saved, then, note, named, regroup
        )
        self.parameters, self._requires_grad = found.in_saved_order, note.get("requires_grad", {})
        self.warnings += [found.warning] if found.warning else []
        return zero.own_part(self.obj, found.saved) if zero.is_zero(self.obj) else found.saved

    def _parameter(self, at: Place) -> torch.Tensor | None:
        live = self._match.parameters if self._match else self.parameters
        is_state = len(at) > 2 and at[0] == "state" and type(at[1]) is int
        return live[at[1]] if is_state and 0 <= at[1] < len(live) else None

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

    def update(self, saved: Any, updater: Updater) -> None:
        """Repeat what the script did to the optimizer in mid-run, before the checkpoint."""
        for index, parameter in enumerate(self.parameters):
            if parameter is not None and index in self._requires_grad:
                updater.on_undo(parameter.requires_grad_, parameter.requires_grad)
                parameter.requires_grad_(bool(self._requires_grad[index]))
        if self._match is not None and (added := self._match.added):
            for group, options in zip(added, saved["param_groups"][-len(added) :], strict=True):
                names = options.get("param_names")
                named = list(zip(names, group, strict=True)) if names else group
                options = {key: value for key, value in options.items() if key != "param_names"}
                self.obj.add_param_group(options | {"params": named})

    def load(self, saved: Any) -> None:
        self._load(saved, self._match and self._match.then)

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
    """A tensor or plain data. `rebind` replaces it where it cannot change in place."""

    can_fail = False

    def __init__(self, place: Place, obj: Any, rebind: Rebind) -> None:
        self._old = obj
        super().__init__(place, None if obj is ABSENT else obj)
        self._rebind = rebind

    def _current(self) -> Any:
        return self.obj

    def device_for(self, at: Place, stored: Stored) -> torch.device | None:
        return _device_to_copy_from(self.tensors[at]) if at in self.tensors else None

    def check(self, saved: Any) -> None:
        found = dict(leaves(saved))
        if children(self.obj) is None and saved is not None:
            found[()] = saved
        in_place = can_hold(self.obj, saved)
        for at, live in leaves(self.obj):
            if at in found:
                fits = self._fits(at, live, found[at])
                in_place = in_place if at else fits
        self._check_writable(saved)
        if self._rebind is None and not in_place:
            raise TypeError(
                f"Cannot restore '{label(self.place)}': it cannot change in place, and what holds "
                "it is immutable. Keep it in a dict or a list."
            )

    def _fits(self, at: Place, live: Any, saved: Any) -> bool:
        """Tell whether a live leaf changes in place. Raise if it should, but cannot."""
        place, tensor = self.place + at, as_tensor(saved)
        if is_real(live) and (tensor is not None or not at):
            if modules.fits(live, saved):
                return True
            if not live.numel() and not live.requires_grad:  # It is there to be grown.
                return False
            raise ValueError(
                f"The tensor '{label(place)}' has shape {modules.describe_shape(live)} but was "
                f"saved as {modules.describe_shape(saved)}. Give it that shape, or put None in its "
                "place to accept whatever was saved."
            )
        if is_generator(live) and (is_generator(saved) or not at):
            if same_kind_of_generator(live, saved) or (
                isinstance(live, torch.Generator) and tensor is not None
            ):
                return True
            was = generator_kind(saved) if is_generator(saved) else "something else"
            raise ValueError(
                f"'{label(place)}' is a {generator_kind(live)} but was saved as {was}. Make the "
                "same kind of generator."
            )
        return False

    def update(self, saved: Any, updater: Updater) -> None:
        result = updater.update(self.obj, saved, top=True)
        if result is not self._old and self._rebind is not None:
            updater.on_undo(self._rebind, self._old)
            self._rebind(result)


class AttributesTarget(Target):
    """What an object keeps out of its state dict. It is set once the object has loaded that."""

    can_fail = False

    def __init__(self, of: Target) -> None:
        self._parameters = of.parameters if isinstance(of, OptimizerTarget) else ()
        self.owners = attributes.owners(of.obj, self._parameters, empty=not of.current)
        super().__init__((*of.place, "attributes"), of.obj)

    def _current(self) -> Any:
        present = [parameter for parameter in self._parameters if parameter is not None]
        found = {
            path + name: attributes.to_saved(value, present)
            for path, owner in self.owners.items()
            for name, value in owner.values().items()
        }
        ids = set(map(id, present))
        return {path: value for path, value in found.items() if attributes.is_data(value, ids)}

    def device_for(self, at: Place, stored: Stored) -> torch.device | None:
        return self.tensors[at].device if at in self.tensors else None

    def owner_of(self, path: str) -> tuple[attributes.Owner | None, str]:
        """Return the object that has the attribute at `path`, and the attribute's name."""
        head, dot, name = path.rpartition(".")
        return self.owners.get(head + dot), name

    def update(self, saved: Any, updater: Updater) -> None:
        for path, value in saved.items():
            owner, name = self.owner_of(path)
            assert owner is not None
            live = getattr(owner.obj, name, None)
            by_parameter = attributes.from_saved(value, self._parameters)
            if by_parameter is not None and isinstance(live, dict):  # It may be a defaultdict.
                live.clear()
                live.update(by_parameter)
                value = live
            elif by_parameter is not None:
                value = by_parameter
            # An optimizer may have views of its tensors. A metric's may be its defaults, which
            # must not be written to.
            elif attributes.are_generators(live) or not isinstance(self.obj, torch.nn.Module):
                value = updater.update(live, value, retype=True)
            owner.set(name, value)


def target_for(place: Place, obj: Any, rebind: Rebind) -> Target:
    if isinstance(obj, torch.nn.Module):
        return ModuleTarget(place, obj)
    if isinstance(obj, torch.optim.Optimizer):
        return OptimizerTarget(place, obj)
    return Target(place, obj) if is_stateful(obj) else DataTarget(place, obj, rebind)


def _device_to_copy_from(live: torch.Tensor) -> torch.device:
    """What is only copied into a live tensor waits on the CPU, where there is room for it."""
    return live.device if is_dtensor(live) else torch.device("cpu")
