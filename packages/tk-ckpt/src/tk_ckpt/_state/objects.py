"""What counts as an object with state, and what its state is."""

from collections.abc import Iterator
from typing import Any

import torch

from tk_ckpt._base.tree import Place, leaves
from tk_ckpt._state import modules, zero
from tk_ckpt._state.per_rank import PerRank


def is_stateful(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def is_per_rank(value: object) -> bool:
    return isinstance(value, PerRank) or hasattr(value, "reshard_state")


def is_from_torch_or_tk(obj: object) -> bool:
    """Tell whether the object's state dict is known to be whole, and its loading self-contained."""
    return type(obj).__module__.startswith(("torch.", "tk_"))


def state_of(obj: Any) -> Any:
    """Return the state of a stateful object, as it is saved."""
    if isinstance(obj, torch.nn.Module):
        return modules.state_dict(obj)
    return zero.state_dict(obj) if zero.is_zero(obj) else obj.state_dict()


def stateful_objects(state: Any) -> list[tuple[Place, Any]]:
    """Return the objects in `state` that have a state dict, with their places."""
    return [pair for pair in unmarked_leaves(dict(state), ()) if is_stateful(pair[1])]


def unmarked_leaves(value: Any, place: Place) -> Iterator[tuple[Place, Any]]:
    """Yield the `leaves` of a value, and those inside each `PerRank`."""
    for at, leaf in leaves(value, place):
        if isinstance(leaf, PerRank):
            yield from unmarked_leaves(leaf.obj, at)
        else:
            yield at, leaf
