"""The options with which the script built its optimizers and schedulers.

A checkpoint has them beside the values that training has led to, so that a resume can tell an
edited script from a loop or a scheduler that sets the learning rate.
"""

from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from tk_ckpt import _torch
from tk_ckpt._base.tree import ATOMS, children
from tk_ckpt._state.baseline import Start, start_of
from tk_ckpt._state.kinds import optimizers

_PROGRESS = ("params", "param_names", "_last_lr")


def remember(obj: Any, start: Start) -> None:
    if isinstance(obj, Optimizer) and hasattr(obj, "param_groups"):
        start.facts["options"] = [flat(group) for group in obj.param_groups]
        start.facts["flags"] = {id(p): p.requires_grad for p in optimizers.parameters(obj)}
        start.facts["unused"] = not getattr(obj, "state", None)
    elif isinstance(obj, LRScheduler) and position(state := obj.state_dict()) == 0:
        if not type(obj).__module__.startswith("tk_"):  # tk's own saves no setting.
            start.facts["settings"] = flat(state)
        if isinstance(obj, ReduceLROnPlateau):
            start.facts["first_rates"] = [float(g["lr"]) for g in obj.optimizer.param_groups]


def note(obj: Any) -> dict[str, Any]:
    """Return what a checkpoint says of how an object began, and of what the script did to it."""
    if (start := start_of(obj)) is None:
        return {}
    facts = start.facts
    found = {"late": start.late, **{key: facts.get(key) for key in ("settings", "first_rates")}}
    if "options" in facts:
        found["options"] = _first_options(obj, start)
        found["added_groups"] = max(len(obj.param_groups) - len(facts["options"]), 0)
        found["requires_grad"] = {
            index: parameter.requires_grad
            for index, parameter in enumerate(optimizers.parameters(obj))
            if parameter.requires_grad != facts["flags"].get(id(parameter))
        }
    if start.late:  # A rerun restores into the object that this one has replaced.
        found |= {"options": None, "settings": None}
    return {key: value for key, value in found.items() if value}


def _first_options(optimizer: Optimizer, start: Start) -> list[dict[str, Any]]:
    groups: list[dict[str, Any]] = start.facts["options"]
    if start.facts["unused"] and (start.restored or start.facts.get("steps")):
        return groups
    # It may have been seen only in mid-run. What its constructor was given is still known.
    given = flat(getattr(optimizer, "defaults", {}))
    return [
        {
            key: value
            for key, value in group.items()
            if key == "initial_lr" or (key, value) in given.items()
        }
        for group in groups
    ]


def flat(options: Any) -> dict[str, Any]:
    """Return a copy of the numbers and text in a group or a scheduler's state, by their keys."""
    plain = {key: _plain(value) for key, value in options.items() if key not in _PROGRESS}
    for index, part in enumerate(_torch.inner_schedulers(options)):
        plain |= {f"{key} of part {index}": value for key, value in flat(part).items()}
    return {
        k: v for k, v in plain.items() if type(k) is str and v is not ... and k != "_schedulers"
    }


def _plain(value: Any) -> Any:
    """Return `...` for what is not plain. A list equals a tuple, as configs have either."""
    if isinstance(value, torch.Tensor | np.generic):
        return value.item() if not value.ndim else ...
    if (items := children(value)) is None:
        return value if type(value) in ATOMS else ...
    plain = [_plain(pair if isinstance(value, dict) else pair[1]) for pair in items]
    return ... if ... in plain else tuple(plain)


def position(state: Any) -> float | None:
    """Return how often a scheduler has stepped, given its state dict."""
    if not isinstance(state, dict):
        return None
    for key in ("last_epoch", "step"):
        if isinstance(state.get(key), int | float):
            return state[key]  # type: ignore[no-any-return]
    return next(map(position, _torch.inner_schedulers(state)), None)
