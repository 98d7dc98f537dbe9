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
import logging
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch

from tk_ckpt._base.tree import ATOMS, blaming, children, label
from tk_ckpt._restore.matching.options import Load
from tk_ckpt._restore.targets import DataTarget, ModuleTarget, OptimizerTarget, Target
from tk_ckpt._state.classes import Classes
from tk_ckpt._state.kinds.optimizers import overrides
from tk_ckpt._state.merge import Merger, build
from tk_ckpt._state.objects import is_from_torch_or_tk

logger = logging.getLogger("tk.ckpt")

_FIRST_STAGES = (ModuleTarget, OptimizerTarget, DataTarget)
_OTHER_OBJECTS, _GLOBAL_GENERATORS = 3, 4  # The stages after those.
_SEARCHED = 2000  # How many values are looked at to find what an object refers to.
_OPAQUE = (torch.nn.Module, torch.optim.Optimizer, torch.Tensor, type, ModuleType)


class Loading:
    def __init__(self, loads: list[Load], merger: Merger, classes: Classes) -> None:
        loads = [
            (
                target,
                build(saved, target.current, target.place, classes) if target.can_fail else saved,
            )
            for target, saved in loads
        ]
        self._loads = sorted(loads, key=lambda load: (_stage(load[0]), label(load[0].place)))
        self._data = [target for target, _ in self._loads if isinstance(target, DataTarget)]
        self._merger = merger
        self._backups: dict[Target, Callable[[], None]] = {}

    def load_what_can_fail(self) -> None:
        fallible = _in_dependency_order([load for load in self._loads if load[0].can_fail])
        self._backups = {target: target.backup() for target, _ in fallible}
        # Modules go first: a dict that starts out with a model's tensors must not overwrite them.
        for target, saved in self._loads:
            target.update(saved, self._merger)
        self._merger.commit()
        self._finish(implicit=False)
        if any(_may_read_tensors(target) for target, _ in fallible):
            self._merger.flush(undoable=True)
        for target, saved in fallible:
            with blaming(target.place):
                target.load(saved)

    def load_the_rest(self) -> None:
        self._finish(implicit=True)
        self._merger.flush(undoable=False)
        self._merger.reset_generators()
        self._merger.close()

    def _finish(self, *, implicit: bool) -> None:
        for target in self._data:
            if target.implicit == implicit:
                target.finish(self._merger)

    def undo(self) -> None:
        self._merger.undo()
        # Putting back a scheduler sets its optimizer's rates, so optimizers are put back again.
        optimizers = [target for target in self._backups if isinstance(target, OptimizerTarget)]
        pending = [*self._backups, *optimizers]
        for last_try in (False, True):
            pending, targets = [], pending
            for target in targets:
                try:
                    self._backups[target]()
                except Exception:
                    pending.append(target)
                    if last_try:
                        logger.exception("'%s' did not take back its state.", label(target.place))
        self._merger.reset_generators()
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


def _in_dependency_order(loads: list[Load]) -> list[Load]:
    """Put each object after the other objects that it refers to."""
    others = {id(load[0].obj): load for load in loads if _stage(load[0]) == _OTHER_OBJECTS}
    seen: set[Target] = set()
    return [one for load in loads for one in _with_needed(load, others, seen)]


def _with_needed(load: Load, others: dict[int, Load], seen: set[Target]) -> Iterator[Load]:
    if (target := load[0]) not in seen:
        seen.add(target)
        if len(others) > 1 and _stage(target) == _OTHER_OBJECTS:
            needed = {id(value) for value in _referents(target.obj)}
            for other in (other for key, other in others.items() if key in needed):
                yield from _with_needed(other, others, seen)
        yield load


def _referents(obj: object) -> Iterator[Any]:
    """Yield what an object's attributes lead to, the nearest first."""
    queue, seen = [obj], {id(obj)}
    for value in queue:
        if isinstance(value, MethodType):
            items: Any = [(None, value.__self__)]
        elif isinstance(value, FunctionType):  # What it uses of its closure and of the globals.
            items = []
            with contextlib.suppress(ValueError):  # A variable has no value yet.
                used = inspect.getclosurevars(value)
                items = [*used.nonlocals.items(), *used.globals.items()]
        elif (items := children(value)) is None:
            items = getattr(value, "__dict__", {}).items()
        # A bounded share of each, so that a list of samples does not use up the search.
        for _, (_, item) in zip(range(_SEARCHED // 10), items, strict=False):
            if type(item) not in ATOMS and id(item) not in seen and len(seen) < _SEARCHED:
                seen.add(id(item))
                yield item
                if not isinstance(item, _OPAQUE):
                    queue.append(item)
