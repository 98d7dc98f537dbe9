"""Telling objects in `state` where the loop is. tk-log needs that to log each row exactly once.

An object takes part by having a method `_on_checkpoint(name, event, step)`. The events are:

- "resume": it has been loaded from this run's own checkpoint.
- "fork": it has been loaded from another run's, by `fork` or as a fallback.
- "start": `restore` has found nothing to load.
- "save": its `state_dict` is about to be taken.
- "finish": the same, on leaving the block. A rerun may repeat what followed the last step.
- "step": `maybe_save` has been called. A true result means that this step's row may be yet to
  come, so a stop for a signal is put off until the next call.

Before any event, its `_saved_to(directory)` is given the checkpoints' Path, or their URL as a str.
"""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

from tk_ckpt._base.tree import label
from tk_ckpt._base.url import Address
from tk_ckpt._state.objects import stateful_objects

Observer = Callable[[str, int], bool | None]


def observers(
    state: Mapping[str, Any], directory: Address, skip: Collection[str] = ()
) -> list[Observer]:
    found: list[Observer] = []
    for place, obj in stateful_objects(state):
        if hasattr(type(obj), "_saved_to"):
            obj._saved_to(directory)
        if hasattr(type(obj), "_on_checkpoint") and place[0] not in skip:
            found.append(functools.partial(obj._on_checkpoint, label(place)))
    return found
