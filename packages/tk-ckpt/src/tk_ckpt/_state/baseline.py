"""The objects as the script set them up, when a Checkpointer first saw them.

Comparing with that tells what training has changed, which a restore must bring back, from what the
script has chosen, which a restore must leave to the script.
"""

import dataclasses
import weakref
from typing import Any

from torch.utils.hooks import RemovableHandle

from tk_ckpt._base.tree import Place


@dataclasses.dataclass(slots=True)
class Start:
    """What one object was like. It holds nothing that could keep the object alive."""

    reference: Any
    late: bool  # It was first seen at a save, so the script made it in mid-run.
    place: Place | None = None  # Where it was in `state`.
    restored: bool = False  # A restore has seen it, which shows that training had not begun.
    next_hook: int = dataclasses.field(default_factory=lambda: RemovableHandle.next_id)
    attributes: dict[str, Any] = dataclasses.field(default_factory=dict)
    facts: dict[str, Any] = dataclasses.field(default_factory=dict)  # An optimizer's options, say.


# By id, since objects may define ==. All Checkpointers share it, as a script may use several.
_starts: dict[int, Start] = {}


def start_of(obj: Any) -> Start | None:
    start = _starts.get(id(obj))
    return start if start is not None and start.reference() is obj else None


def facts(obj: Any) -> dict[str, Any]:
    return start.facts if (start := start_of(obj)) else {}


def add(obj: Any, late: bool, place: Place | None = None) -> Start | None:
    """Return a new object's empty record. Return None if it has one, or cannot have one."""
    if start_of(obj) or not type(obj).__weakrefoffset__:
        return None
    key, forget = id(obj), _starts.pop
    _starts[key] = Start(weakref.ref(obj, lambda _: forget(key, None)), late, place)
    return _starts[key]


def is_original(obj: Any) -> bool:
    """Tell whether the script made an object before training, so that a rerun makes it too."""
    return (start := start_of(obj)) is not None and not start.late
