"""Telling objects in `state` where the loop is. tk-log needs that to log each row exactly once.

An object takes part by having a method `_on_checkpoint(name, event, step)`. The events are:

- "resume": it has been loaded from this run's own checkpoint.
- "fork": it has been loaded from another run's, by `fork` or as a fallback.
- "save": its `state_dict` is about to be taken.
- "step": `maybe_save` has been called. A true result means that the script logs a row before the
  next call, so a stop for a signal is put off until then.
"""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from tk_ckpt._base.tree import Place, label, leaves
from tk_ckpt._state.per_rank import PerRank

Observer = Callable[[str, int], bool | None]


def observers(state: Mapping[str, Any], skip: Collection[str] = ()) -> list[Observer]:
    def find(value: Any, place: Place) -> Iterator[Observer]:
        for at, leaf in leaves(value, place):
            if isinstance(leaf, PerRank):
                yield from find(leaf.obj, at)
            elif hasattr(type(leaf), "_on_checkpoint"):
                yield functools.partial(leaf._on_checkpoint, label(at))

    return [found for name in state if name not in skip for found in find(state[name], (name,))]
