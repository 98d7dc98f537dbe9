"""Changing all of the live state or none of it, in an order that does not depend on its listing.

1. Plain data, which objects may depend on: a list may be a loader's dataset.
2. Modules with loading code of their own, and optimizers.
3. Other objects, each after those that it refers to.
4. The global generators, since any loading code may draw from them.
5. Attributes and gradients, and copies into tensors, which cannot fail and so need no backup. The
   copies come before 2 instead if an object of an unknown class might read them.
"""

import contextlib
import inspect
import itertools
import logging
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch

from tk_ckpt._base.tree import ATOMS, blaming, children, label
from tk_ckpt._restore.targets import DataTarget, Load, ModuleTarget, OptimizerTarget, Target
from tk_ckpt._state.classes import Classes
from tk_ckpt._state.kinds.optimizers import overrides
from tk_ckpt._state.merge import Merger, build
from tk_ckpt._state.objects import is_from_torch_or_tk

logger = logging.getLogger("tk.ckpt")

_FIRST_STAGES = (ModuleTarget, OptimizerTarget, DataTarget)
_OTHER_OBJECTS, _GLOBAL_GENERATORS = 3, 4  # The stages after those.
_SEARCHED = 2000  # How many values are looked at to find what an object refers to.
_NOT_SEARCHED = (torch.nn.Module, torch.optim.Optimizer, torch.Tensor, type, ModuleType)


class Loading:
    """Call `load_what_can_fail`. Once all ranks have, call `load_the_rest`, or else `undo`."""

    def __init__(self, merger: Merger, classes: Classes) -> None:
        self._merger, self._classes = merger, classes
        self._implicit: list[DataTarget] = []
        self._backups: dict[Target, Callable[[], None]] = {}

    def load_what_can_fail(self, loads: list[Load]) -> None:
        loads = sorted(loads, key=lambda load: (_stage(load[0]), label(load[0].place)))
        fallible = {
            target: build(saved, target.current, target.place, self._classes)
            for target, saved in loads
            if target.can_fail
        }
        order = _in_dependency_order(list(fallible))
        self._backups = {target: target.backup() for target in order}
        # Modules go first: a dict that starts out with a model's tensors must not overwrite them.
        for target, saved in loads:
            target.update(fallible.get(target, saved), self._merger)
        self._merger.commit()
        for target in (target for target, _ in loads if isinstance(target, DataTarget)):
            if target.implicit:
                self._implicit.append(target)
            else:
                target.finish(self._merger)
        if any(map(_may_read_tensors, order)):
            self._merger.flush(undoable=True)
        for target in order:
            with blaming(target.place):
                target.load(fallible[target])

    def load_the_rest(self) -> None:
        for target in self._implicit:
            target.finish(self._merger)
        self._merger.flush(undoable=False)
        self._merger.close()

    def undo(self) -> None:
        self._merger.undo()
        # Putting back a scheduler sets its optimizer's rates, so optimizers are put back again.
        optimizers = [target for target in self._backups if isinstance(target, OptimizerTarget)]
        for target in [*self._backups, *optimizers]:
            try:
                self._backups[target]()
            except Exception:
                logger.exception("'%s' did not take back its state.", label(target.place))
        self._merger.close()


def _stage(target: Target) -> int:
    for stage, kind in enumerate(_FIRST_STAGES):
        if isinstance(target, kind):
            return stage
    # An object that saves the global generators has the bytes of torch's in its state.
    like_rng = torch.uint8, torch.get_rng_state().shape
    has_rng = any((tensor.dtype, tensor.shape) == like_rng for tensor in target.tensors.values())
    return _GLOBAL_GENERATORS if has_rng else _OTHER_OBJECTS


def _may_read_tensors(target: Target) -> bool:
    if isinstance(target, OptimizerTarget) and not overrides(target.obj, "load_state_dict"):
        return False
    return not isinstance(target, ModuleTarget) and not is_from_torch_or_tk(target.obj)


def _in_dependency_order(targets: list[Target]) -> list[Target]:
    """Put each object after the other objects that it refers to."""
    others = {id(target.obj): target for target in targets if _stage(target) == _OTHER_OBJECTS}
    seen: set[Target] = set()
    return [one for target in targets for one in _with_needed(target, others, seen)]


def _with_needed(target: Target, others: dict[int, Target], seen: set[Target]) -> Iterator[Target]:
    if target not in seen:
        seen.add(target)
        needed = _referents(target.obj) if id(target.obj) in others else ()
        for other in (other for key, other in others.items() if key in needed):
            yield from _with_needed(other, others, seen)
        yield target


def _referents(obj: Any) -> set[int]:
    """Return the ids of what an object's attributes, and the names in its loading code, lead to."""
    queue, seen = [obj, getattr(obj.load_state_dict, "__func__", None)], {id(obj)}
    for value in queue:
        if isinstance(value, MethodType):
            items: Any = [(None, value.__self__)]
        elif isinstance(value, FunctionType):
            items = []
            with contextlib.suppress(ValueError):  # A variable has no value yet.
                used = inspect.getclosurevars(value)
                items = [*used.nonlocals.items(), *used.globals.items()]
        elif (items := children(value)) is None:
            items = getattr(value, "__dict__", {}).items()
        # A bounded share of each, so that a list of samples does not use up the search.
        for _, item in itertools.islice(items, _SEARCHED // 10):
            if type(item) not in ATOMS and id(item) not in seen and len(seen) < _SEARCHED:
                seen.add(id(item))
                queue += [] if isinstance(item, _NOT_SEARCHED) else [item]
    return seen
