"""`load_state_dict` in two steps: all that can fail, and then the copying.

The first step walks the model as torch does, hooks included, but only notes which value goes
into which tensor. A module with custom loading code may read what it has loaded, so its tensors
are written at once, and their old values are kept until the load is sure to succeed.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from tk_ckpt import _torch
from tk_ckpt._base.tensors import is_dtensor
from tk_ckpt._common.wrappers import wrapped_name
from tk_ckpt._weights import copying
from tk_ckpt._weights.copying import read
from tk_ckpt._weights.formats.mapped import MappedFiles, is_plain
from tk_ckpt._weights.model import ModelIndex, has_extra_state, own_tensors
from tk_ckpt._weights.undo import Undo

State = dict[str, Any]

_STOCK = (_torch.loader_of(nn.Module), _torch.loader_of(_torch.NormBase))


class Plan:
    def __init__(
        self, model: ModelIndex, metadata: dict[str, Any], mapped: MappedFiles, undo: Undo
    ) -> None:
        self.model, self.metadata, self.mapped, self.undo = model, metadata, mapped, undo
        self.loaded: dict[str, None] = {}
        self.missing: list[str] = []
        self.unexpected: list[str] = []
        self.mismatched: dict[str, str] = {}  # With the reason.
        self.errors: list[str] = []
        self.conflicts: set[str] = set()  # Tied names whose value a later name has replaced.
        self.widened: set[str] = set()  # Names whose values had one byte each, as if quantized.
        # By the identity of a model's tensor: the names that filled it, and with what.
        self._given: dict[Hashable, tuple[list[str], Any]] = {}
        self._copies: dict[Hashable, tuple[Any, torch.Tensor]] = {}
        # The slots of each meta tensor, by its id. A tied one has several.
        self._meta = defaultdict(list)
        for slot in model.slots.values():
            if slot.tensor.is_meta:
                self._meta[id(slot.tensor)].append(slot)
        # torch's own post-hooks, which wait until the values have been copied.
        self._last_hooks: list[tuple[Callable[..., Any], nn.Module]] = []

    def prepare(self, state: State, optional: Collection[str]) -> dict[str, list[str]]:
        """Plan the load, and return its gaps. The `optional` names do not count as missing."""
        self._visit(self.model.root, state, "", at_once=False)
        missing = []
        for name in dict.fromkeys(self.missing):
            tensor = self.model.tensor(name)
            if tensor is not None and copying.tie(tensor) in self._given:
                self.loaded[name] = None  # Tied to one that the source has.
            # Old files lack BatchNorm's counter.
            is_there = name.replace("num_batches_tracked", "running_mean") in self.loaded
            if not (is_there or name in optional):
                missing.append(name)
        return {"missing": missing, "unexpected": self.unexpected, "mismatched": [*self.mismatched]}

    def commit(self) -> None:
        for value, target in self._copies.values():
            self._copy(value, target)
        for hook, module in self._last_hooks:
            hook(module, _torch.IncompatibleKeys([], []))

    def _visit(self, module: nn.Module, state: State, prefix: str, *, at_once: bool) -> None:
        """Load a module and its children; `at_once` if a post-hook will see their values."""
        post_hooks = _torch.load_post_hooks(module).values()
        at_once = at_once or not all(map(_is_torchs, post_hooks))
        if is_custom := _reads_state(module):
            state.update({key: read(value) for key, value in state.items()})
            self.mapped.may_be_edited = True
        is_custom = is_custom or has_extra_state(module)
        if at_once or is_custom:
            self.undo.keep_module(module)
        if name := wrapped_name(module):
            for hook in _torch.load_pre_hooks(module).values():
                if not _is_torchs(hook):  # torch's only put the wrapper's name back in the keys.
                    hook(*self._arguments(state, prefix))
            self._visit(getattr(module, name), state, prefix, at_once=at_once)
        else:
            self._load_own(module, state, prefix, at_once=at_once or is_custom, is_custom=is_custom)
            shares = _shares(module, state, prefix) if _torch.submodules(module) else {}
            for name, child in _torch.submodules(module).items():
                if child is None:
                    self.unexpected += shares[name]
                else:
                    self._visit(child, shares[name], f"{prefix}{name}.", at_once=at_once)
        for hook in post_hooks:
            if _is_torchs(hook):
                self._last_hooks.append((hook, module))
            else:
                hook(module, _torch.IncompatibleKeys(self.missing, self.unexpected))

    def _arguments(self, state: State, prefix: str) -> tuple[Any, ...]:
        metadata = dict(self.metadata.get(prefix[:-1], {}))
        return state, prefix, metadata, True, self.missing, self.unexpected, self.errors

    def _load_own(
        self, module: nn.Module, state: State, prefix: str, *, at_once: bool, is_custom: bool
    ) -> None:
        hooks: Any = _torch.load_pre_hooks(module)
        if not (hooks or is_custom) and _torch.loader_of(type(module)) in _STOCK:
            own = self._claim(module, state, prefix, at_once=at_once)
            if own.keys() != state.keys():
                self.missing += [key for key in own if key not in state]
                self.unexpected += [k for k in _shares(module, state, prefix)[None] if k not in own]
            return

        def intercept(state: State, prefix: str, *_: Any) -> None:
            # This runs after all other hooks. torch then copies each tensor onto itself.
            own = self._claim(module, state, prefix, at_once=at_once)
            state.update({key: tensor for key, tensor in own.items() if key in state})

        for tensor in filter(is_lazy, own_tensors(module).values()):
            self.undo.keep_values(tensor)
        if (extra := f"{prefix}_extra_state") in state:
            state[extra] = copy.deepcopy(read(state[extra]))  # It outlives the mapped file.
        offered, known = _shares(module, state, prefix)[None], len(self.unexpected)
        hooks[intercept] = intercept
        try:
            _torch.load_own_state(module, *self._arguments(state, prefix))
        finally:
            del hooks[intercept]
        if is_custom:
            refused = {*self.unexpected[known:], *self.mismatched}
            taken = list(_shares(module, state, prefix)[None])
            if removed := [key for key in offered if key not in state]:  # Used up, or renamed.
                taken += filter(_torch.own_state(module, prefix).__contains__, removed)
            self.loaded |= {key: None for key in taken if key not in refused}
            for value in (*vars(module).values(), *own_tensors(module).values()):
                if self.mapped.holds(value):  # It has kept a tensor that is mapped from the file.
                    value.data = value.data.clone()

    def _claim(self, module: nn.Module, state: State, prefix: str, *, at_once: bool) -> State:
        """Assign the values in `state` to the module's own tensors, and return those by name."""
        own = {prefix + name: tensor for name, tensor in own_tensors(module).items()}
        for key, target in own.items():
            if key not in state:
                continue
            value = copying.from_numpy(state[key])
            if not is_lazy(target) and not target.ndim and is_plain(value) and value.shape == (1,):
                value = value[0]  # Before 0.4, torch saved a scalar with one dimension.
            if reason := copying.misfit(value, target):
                self.mismatched[key] = reason
                continue
            if target.is_meta or is_lazy(target):
                own[key] = target = self._materialize(key, target, value)
            self._assign(key, value, target, at_once=at_once)
        return own

    def _assign(self, key: str, value: Any, target: torch.Tensor, at_once: bool) -> None:
        tie = copying.tie(target)
        names, earlier = self._given.get(tie, ([], value))
        if names and not copying.same_values(earlier, value, self.mapped):
            for name in names:  # As in torch, the last one wins.
                del self.loaded[name]
                self.mismatched[name] = f"tied to {key} in the model, but differs in the source"
            self.conflicts.update(names)
            names = []
        if value.dtype.itemsize == 1 < target.itemsize:
            self.widened.add(key)
        self._given[tie] = [*names, key], value
        self.loaded[key] = None
        value, part = copying.local_parts(key, value, target)
        if not self.mapped.maps and (origin := copying.tie(value)) != tie and origin in self._given:
            value = value.clone()  # It is one of the model's tensors, and will be overwritten.
        if at_once or not copying.cannot_fail(value, part):
            if not at_once:
                self.undo.keep_values(target)
            self._copies.pop(tie, None)
            self._copy(value, part)
        else:
            self._copies[tie] = value, part

    def _copy(self, value: Any, target: torch.Tensor) -> None:
        for source, destination in self.mapped.pieces(read(value), target):
            destination.copy_(source)

    def _materialize(self, key: str, target: Any, value: Any) -> torch.Tensor:
        """Give memory to a lazy or meta tensor, and return the tensor to fill."""
        if is_lazy(target):
            self.undo.keep_values(target)
            target.materialize(value.shape)
        if not target.is_meta:
            return target  # type: ignore[no-any-return]
        if is_dtensor(target):
            raise ValueError(f"{key} is sharded on the meta device; call model.to_empty() first.")
        real = torch.empty_like(target, device="cpu")
        if isinstance(target, nn.Parameter):
            real = nn.Parameter(real, target.requires_grad)
        for slot in self._meta[id(target)]:
            self.undo.on_error(setattr, slot.owner, slot.key, target)
            setattr(slot.owner, slot.key, real)
        return real


def _shares(module: nn.Module, state: State, prefix: str) -> dict[str | None, State]:
    """Split the state under `prefix` among the module's children. The rest is under `None`."""
    children = _torch.submodules(module)
    shares: dict[str | None, State] = defaultdict(dict)
    for key, value in state.items():
        if key.startswith(prefix):
            name, dot, _ = key[len(prefix) :].partition(".")
            shares[name if dot and name in children else None][key] = value
    return shares


def _is_torchs(hook: Callable[..., Any]) -> bool:
    """Tell whether a hook is torch's own. Those neither fail nor look at the loaded values."""
    return str(getattr(hook, "__module__", "")).startswith("torch.")


def _reads_state(module: nn.Module) -> bool:
    """Tell whether the module has a custom pre-hook or `_load_from_state_dict`."""
    home = _torch.loader_of(type(module)).__module__
    # These only add or remove BatchNorm's counter.
    harmless = home.startswith(("torch.nn.modules.", "torchvision.ops."))
    return not (harmless and all(map(_is_torchs, _torch.load_pre_hooks(module).values())))
