"""Giving live tensors, containers and generators their saved values without replacing them."""

import copy
import functools
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch

from tk_ckpt import _torch
from tk_ckpt._base import records
from tk_ckpt._base.tensors import identity, local
from tk_ckpt._base.tree import ATOMS, DICTS, children
from tk_ckpt._common import generators


def is_real(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value)


def is_expanded(tensor: torch.Tensor) -> bool:
    if tensor.layout != torch.strided or 0 not in (strides := tensor.stride()):
        return False
    return any(stride == 0 and size > 1 for stride, size in zip(strides, tensor.shape, strict=True))


def copy_into(live: torch.Tensor, saved: torch.Tensor) -> None:
    with torch.inference_mode(live.is_inference()):
        if live.layout == torch.strided:
            if (held := local(live)).numel():
                held.copy_(local(saved))
            return
        with torch.no_grad():  # A detached sparse tensor would get indices of its own.
            if live.layout == torch.sparse_coo:
                live.sparse_resize_and_clear_(saved.shape, saved.sparse_dim(), saved.dense_dim())
            else:
                live.resize_as_sparse_(saved.to(live.device))
            live.copy_(saved.to(live.device))


def backup_of(tensor: torch.Tensor) -> torch.Tensor:
    """Copy this rank's part of a tensor, off the accelerator."""
    return local(tensor).to("cpu", copy=True)


def can_hold(live: Any, saved: Any) -> bool:
    """Tell whether a live container can take a saved one's items."""
    if type(live) in DICTS:
        return type(saved) in DICTS
    if records.kind_of(live):
        return type(live) is type(saved) and not records.is_frozen(live)
    return type(live) is type(saved) is list


class Updater:
    """One restore's changes to data, which can be undone. Tensors are copied only at `flush`."""

    def __init__(self) -> None:
        # The ids of arrays, sets and deques that the run changed in place. One that it replaced
        # instead may still be in use, as what the entry began as.
        self.mutated: set[int] = set()
        self._taken: dict[Hashable, Any] = {}  # The live tensors and containers that have a value.
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._generators: list[tuple[Any, Any, Any]] = []  # With the old and the new state.
        self._undo: list[Callable[[], object]] = []

    def on_undo(self, function: Callable[..., object], *arguments: Any) -> None:
        self._undo.append(functools.partial(function, *arguments))

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()
        self._generators = [(live, old, old) for live, old, _ in reversed(self._generators)]

    def reserve(self, live: torch.Tensor, saved: Any) -> None:
        """Note that a tensor gets this value, so that no other is copied into it."""
        self._taken[_key(live)] = saved

    def copy(self, live: torch.Tensor, saved: torch.Tensor) -> None:
        self.reserve(live, saved)
        self._copies.append((live, saved))

    def flush(self, *, undoable: bool) -> None:
        copies, self._copies = self._copies, []
        for live, saved in copies:
            if undoable:
                self.on_undo(copy_into, live, backup_of(live))
            copy_into(live, saved)

    def reset_generators(self) -> None:
        """Take back what any object's loading code has drawn since `update` or `undo`."""
        for generator, _, state in self._generators:
            generators.set_state(generator, state)

    def update(self, live: Any, saved: Any, *, top: bool = False, retype: bool = False) -> Any:
        """Return `saved`, made of the live values where those can hold it.

        One that is in two places, as in `[[]] * 2`, cannot hold two values and is used once, unless
        it is at the `top`: two entries may be one dict on purpose. With `retype`, a tensor of
        another dtype is replaced rather than converted.
        """
        if live is None:
            return saved
        if is_real(live) and isinstance(saved, torch.Tensor):
            return self._tensor(live, saved, retype)
        if generators.is_generator(live):
            return self._generator(live, saved)
        if type(live) in (np.ndarray, set):
            return self._array_or_set(live, saved)
        items, old = children(saved), children(live)
        if items is None or old is None:
            return saved
        known = dict(old)
        result = {
            key: item if type(item) in ATOMS else self.update(known.get(key), item, retype=retype)
            for key, item in items
        }
        if type(saved) is tuple:
            return tuple(result.values())
        fits = (top or type(live) is type(saved)) and can_hold(live, saved)
        fits = fits or (type(live) is type(saved) is deque and id(live) in self.mutated)
        if fits and (top or id(live) not in self._taken):
            self._taken[id(live)] = live
            self.on_undo(_fill, live, known, _torch.metadata(live))
            _fill(live, result, _torch.metadata(saved) if type(live) is type(saved) else None)
            return live
        if records.kind_of(saved):
            return records.build(type(saved), result)
        _fill(saved, result, None)
        return saved

    def _tensor(self, live: torch.Tensor, saved: torch.Tensor, retype: bool) -> torch.Tensor:
        fits = (live.shape, live.layout) == (saved.shape, saved.layout)
        if retype:
            fits = fits and live.dtype == saved.dtype and not is_expanded(live)
        if not fits or self._taken.setdefault(_key(live), saved) is not saved:
            return saved.to(live.device)
        self._copies.append((live, saved))
        return live

    def _generator(self, live: Any, saved: Any) -> Any:
        if isinstance(live, torch.Generator) and isinstance(saved, torch.Tensor):
            state = saved
        elif same_kind_of_generator(live, saved):
            state = generators.get_state(saved)
        else:
            return saved
        self._generators.append((live, generators.get_state(live), state))
        generators.set_state(live, state)
        return live

    def _array_or_set(self, live: Any, saved: Any) -> Any:
        if type(saved) is not type(live) or id(live) not in self.mutated:
            return saved
        if type(live) is np.ndarray and (
            (live.shape, live.dtype) != (saved.shape, saved.dtype) or not live.flags.writeable
        ):
            return saved
        self.on_undo(_overwrite, live, copy.copy(live))
        _overwrite(live, saved)
        return live


def same_kind_of_generator(live: Any, saved: Any) -> bool:
    kind = generators.generator_kind(live)
    return generators.is_generator(saved) and generators.generator_kind(saved) == kind


def _key(tensor: torch.Tensor) -> Hashable:
    return identity(tensor) if tensor.layout == torch.strided else id(tensor)


def _fill(container: Any, items: dict[Any, Any], versions: Any) -> None:
    if records.kind_of(container):
        records.assign(container, items)
        return
    container.clear()
    if type(container) not in DICTS:
        container.extend(items.values())
        return
    for key, item in items.items():
        container[key] = item
    if versions is not None:
        _torch.set_metadata(container, versions)


def _overwrite(live: Any, saved: Any) -> None:
    if type(live) is set:
        live.clear()
        live.update(saved)
    else:
        np.copyto(live, saved)
