"""The live things that a restore changes: how each is checked, loaded and put back."""

import contextlib
import copy
import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from tk_ckpt._base.tensors import identity, is_dtensor, local
from tk_ckpt._base.tree import Place, label, leaves, listing, map_leaves
from tk_ckpt._format.tensor_info import Record, Stored, is_tensor
from tk_ckpt._state import modules, optimizers
from tk_ckpt._state.capture import is_stateful, state_of
from tk_ckpt._state.in_place import Filled, copy_into, is_real, same_container, updated

logger = logging.getLogger("tk.ckpt")


class Target:
    """A stateful object or a generator. Its loading may fail, so its state is backed up first."""

    can_fail = True

    def __init__(self, place: Place, obj: Any) -> None:
        self.place, self.obj = place, obj
        self.current = self._current()
        self.tensors = {at: leaf for at, leaf in leaves(self.current) if is_real(leaf)}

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

    def load(self, saved: Any, filled: Filled) -> None:
        if isinstance(self.obj, torch.Generator):
            self.obj.set_state(saved)
        else:
            self.obj.load_state_dict(saved)

    def backup(self) -> Callable[[], None]:
        """Return a function that undoes `load`. The copies stay off the accelerator."""
        contents = [(t, local(t).to("cpu", copy=True)) for t in self.tensors.values()]
        before = map_leaves(
            lambda _, leaf: copy.copy(leaf) if type(leaf) in (np.ndarray, set, bytearray) else leaf,
            self.current,
        )

        def undo() -> None:
            for tensor, content in contents:
                with contextlib.suppress(RuntimeError):  # What takes no copy was not changed.
                    local(tensor).copy_(content)
            self.load(before, {})

        return undo


class ModuleTarget(Target):
    """A module. Most are only copied into, which cannot fail once the shapes are checked."""

    def __init__(self, place: Place, obj: Any) -> None:
        super().__init__(place, obj)
        self.can_fail = not modules.loads_by_copying(obj)

    def device_for(self, at: Place, stored: Stored) -> torch.device | None:
        if at in self.tensors and not str(at[0]).endswith("_extra_state"):
            return _device_to_copy_from(self.tensors[at])
        return super().device_for(at, stored)

    def check(self, saved: Any) -> None:
        # A module with loading code of its own may rename keys or resize buffers.
        if not self.can_fail:
            modules.check_fit(self.place, self.current, saved)
        _check_writable(self, saved)

    def load(self, saved: Any, filled: Filled) -> None:
        if self.can_fail:
            modules.load_state_dict(self.obj, saved)
            return
        # `load_state_dict` takes time that is quadratic in the number of a module's children.
        for key, tensor in self.current.items():
            copy_into(tensor, saved[key], filled)

    def claim(self, saved: Any, filled: Filled) -> None:
        """Note which tensors the module's own loading has filled."""
        filled.update(
            {
                identity(t): saved.get(at[0])
                for at, t in self.tensors.items()
                if t.layout == torch.strided
            }
        )


class OptimizerTarget(Target):
    """An optimizer. Its state is saved by parameter, and may not exist yet in the live one."""

    def __init__(self, place: Place, obj: Any) -> None:
        super().__init__(place, obj)
        self.then: list[Record] | None = None  # The parameters when it was saved.
        self._parameters = dict(enumerate(optimizers.parameters(obj)))

    def _parameter(self, at: Place) -> torch.Tensor | None:
        return self._parameters.get(at[1]) if len(at) > 2 and at[0] == "state" else None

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

    def check(self, saved: Any) -> None:
        if optimizers.is_standard(saved):
            optimizers.check_fit(self.place, self.obj, saved, self.then)
        elif optimizers.is_standard(self.current):
            raise ValueError(
                f"'{label(self.place)}' is an optimizer, but no optimizer's state was saved."
            )

    def load(self, saved: Any, filled: Filled) -> None:
        if optimizers.is_standard(saved):
            optimizers.load_state_dict(self.obj, saved, self.then)
        else:
            self.obj.load_state_dict(saved)

    def backup(self) -> Callable[[], None]:
        if not optimizers.loads_by_replacing(self.obj):
            return super().backup()
        state, groups = self.obj.state, self.obj.param_groups
        options = [dict(group) for group in groups]  # A scheduler's loading may change these.

        def undo() -> None:
            self.obj.state, self.obj.param_groups = state, groups
            for group, before in zip(groups, options, strict=True):
                group.clear()
                group.update(before)

        return undo


class DataTarget(Target):
    """A tensor or plain data. `rebind` replaces it where it cannot change in place."""

    can_fail = False

    def __init__(self, place: Place, obj: Any, rebind: Callable[[Any], None] | None) -> None:
        super().__init__(place, obj)
        self._rebind = rebind

    def _current(self) -> Any:
        return self.obj

    def device_for(self, at: Place, stored: Stored) -> torch.device | None:
        return _device_to_copy_from(self.tensors[at]) if at in self.tensors else None

    def check(self, saved: Any) -> None:
        misfits = [
            (at, leaf)
            for at, leaf in leaves(saved)
            if at in self.tensors and is_tensor(leaf) and leaf.shape != self.tensors[at].shape
        ]
        if () in self.tensors and saved is not None and not is_tensor(saved):
            misfits.append(((), saved))
        for at, leaf in misfits:
            raise ValueError(
                f"The tensor '{label(self.place + at)}' has shape {tuple(self.tensors[at].shape)} "
                f"but was saved as {modules.describe_shape(leaf)}. Give it that shape, or put "
                "None in its place to accept whatever was saved."
            )
        _check_writable(self, saved)
        in_place = is_tensor(saved) if () in self.tensors else same_container(self.obj, saved)
        if self._rebind is None and not in_place:
            raise TypeError(
                f"Cannot restore '{label(self.place)}': it cannot change in place, and what holds "
                "it is immutable. Keep it in a dict or a list."
            )

    def load(self, saved: Any, filled: Filled) -> None:
        result = updated(self.obj, saved, filled, top=True)
        if result is not self.obj and self._rebind is not None:
            self._rebind(result)


def target_for(place: Place, obj: Any, rebind: Callable[[Any], None] | None) -> Target:
    if isinstance(obj, torch.nn.Module):
        return ModuleTarget(place, obj)
    if isinstance(obj, torch.optim.Optimizer):
        return OptimizerTarget(place, obj)
    if is_stateful(obj) or isinstance(obj, torch.Generator):
        return Target(place, obj)
    return DataTarget(place, obj, rebind)


def _device_to_copy_from(live: torch.Tensor) -> torch.device:
    """What is only copied into a live tensor waits on the CPU, where there is room for it."""
    return live.device if is_dtensor(live) else torch.device("cpu")


def _check_writable(target: Target, saved: Any) -> None:
    """Refuse live tensors that cannot take a copy, and mention copies that will convert."""
    converted = []
    for at, leaf in leaves(saved):
        if (live := target.tensors.get(at)) is None or not is_tensor(leaf):
            continue
        expanded = live.layout == torch.strided and any(
            stride == 0 and size > 1 for stride, size in zip(live.stride(), live.shape, strict=True)
        )
        if live.is_meta or (not target.can_fail and (expanded or live.layout != torch.strided)):
            raise ValueError(
                f"Cannot restore into '{label(target.place + at)}': a meta, sparse or expanded "
                "tensor has no memory for each element. Give it some, with to_empty() or clone()."
            )
        if live.dtype != leaf.dtype:
            converted.append(f"{label(target.place + at)} ({leaf.dtype} to {live.dtype})")
    if converted:
        logger.warning("Restoring converts %s.", listing(converted, 3))
