"""Telling objects in `state` where the loop is. tk-log needs that to log each row exactly once.

An object takes part by having a method `_on_checkpoint(name, event, step)`. The events are:

- "resume": it has been loaded from this run's own checkpoint.
- "fork": it has been loaded from another run's, by `fork` or as a fallback.
- "save": its `state_dict` is about to be taken.
- "step": `maybe_save` has been called. A true result means that the script logs a row before the
  next call, so a stop for a signal is put off until then.
"""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

from tk_ckpt._base.tree import label
from tk_ckpt._state.objects import unmarked_leaves

Observer = Callable[[str, int], bool | None]


def observers(state: Mapping[str, Any], skip: Collection[str] = ()) -> list[Observer]:
    return [
        functools.partial(leaf._on_checkpoint, label(place))
        for name in state
        if name not in skip
        for place, leaf in unmarked_leaves(state[name], (name,))
        if hasattr(type(leaf), "_on_checkpoint")
    ]
