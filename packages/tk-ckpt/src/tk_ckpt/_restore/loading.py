"""Changing all of the live state or none of it, in an order that does not depend on its listing.

1. Plain data, which objects may depend on: a list may be a loader's dataset.
2. Modules with loading code of their own, and optimizers.
3. Other objects, each after those that it refers to.
4. The global generators, since any loading code may draw from them.
5. Copies into tensors, which cannot fail, and so need no backup. They come before 2 instead if
   an object of an unknown class might read them.
"""

import logging
from collections.abc import Callable, Iterator
from types import MethodType, ModuleType
from typing import Any

import torch

from tk_ckpt._base.tree import ATOMS, blaming, children, label, map_leaves
from tk_ckpt._state.in_place import Updater
from tk_ckpt._state.objects import is_from_torch_or_tk
from tk_ckpt._state.optimizers import overrides
from tk_ckpt._state.targets import (
    AttributesTarget,
    DataTarget,
    ModuleTarget,
    OptimizerTarget,
    Target,
)

logger = logging.getLogger("tk.ckpt")

Load = tuple[Target, Any]  # A target, and what was saved for it.

_FIRST_STAGES = (ModuleTarget, OptimizerTarget, DataTarget)
_OTHER_OBJECTS, _GLOBAL_GENERATORS = 3, 4  # The stages after those.
_SEARCHED = 2000  # How many values are looked at to find what an object refers to.
_OPAQUE = (torch.nn.Module, torch.optim.Optimizer, torch.Tensor, type, ModuleType)


class Loading:
    def __init__(self, loads: list[Load], updater: Updater) -> None:
        self._loads = sorted(loads, key=lambda load: (_stage(load[0]), label(load[0].place)))
        self._updater = updater
        self._backups: dict[Target, Callable[[], None]] = {}

    def load_what_can_fail(self) -> None:
        fallible = _in_dependency_order([load for load in self._loads if load[0].can_fail])
        self._backups = {target: target.backup() for target, _ in fallible}
        # Modules go first: a dict that starts out with a model's tensors must not overwrite them.
        for target, saved in self._loads:
            if not isinstance(target, AttributesTarget):
                with blaming(target.place):
                    target.update(saved, self._updater)
        if any(_may_read_tensors(target) for target, _ in fallible):
            self._updater.flush(undoable=True)
        saved_for = dict(fallible)

        def load(target: Target) -> None:
            saved = saved_for[target]
            if type(target) is Target:  # It may be tried again, and may take its argument apart.
                saved = map_leaves(lambda _, leaf: leaf, saved)
            with blaming(target.place):
                target.load(saved)

        _run([target for target, _ in fallible], load)

    def undo(self) -> None:
        self._updater.undo()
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
        self._updater.reset_generators()

    def load_the_rest(self) -> None:
        for target, saved in self._loads:
            if isinstance(target, AttributesTarget):
                target.update(saved, self._updater)
        self._updater.flush(undoable=False)
        self._updater.reset_generators()


def _run(targets: list[Target], load: Callable[[Target], None]) -> None:
    """Load in order. An object that fails may need a later one, so it is tried again after it."""
    waiting: dict[Target, Exception] = {}
    for target in targets:
        if waiting and _stage(target) != _stage(next(iter(waiting))):
            break
        try:
            load(target)
        except Exception as error:
            if type(target) is not Target:
                raise
            waiting[target] = error
            continue
        for earlier in list(waiting):
            try:
                load(earlier)
                del waiting[earlier]
            except Exception as error:
                waiting[earlier] = error
    if waiting:
        raise next(iter(waiting.values()))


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
        elif (items := children(value)) is None:
            items = getattr(value, "__dict__", {}).items()
        # A bounded share of each, so that a list of samples does not use up the search.
        for _, (_, item) in zip(range(_SEARCHED // 10), items, strict=False):
            if type(item) not in ATOMS and id(item) not in seen and len(seen) < _SEARCHED:
                seen.add(id(item))
                yield item
                if not isinstance(item, _OPAQUE):
                    queue.append(item)
