"""Which live parameter each of a saved optimizer's belongs to. torch goes by position alone."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from tk_ckpt._base.tree import Place, label
from tk_ckpt._format.tensor_info import Record, is_tensor
from tk_ckpt._restore import fixes
from tk_ckpt._state.kinds import optimizers

# A torch.save file does not describe the parameters, but these states have their shapes.
_ELEMENTWISE = ("exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "sum", "ax", "prev")


class Match(NamedTuple):
    """A saved optimizer's state, with keys and groups that are the live optimizer's."""

    saved: dict[str, Any]
    then: list[Any] | None  # Each parameter's `Record` at the save; None if it is new.
    parameters: list[torch.Tensor]  # The live ones, with those of `added`.
    added: list[list[torch.Tensor]]  # The groups that the script added in mid-run.
    in_saved_order: list[Any]  # The live ones again, with None for any that is gone.


def match(
    place: Place,
    optimizer: Optimizer,
    saved: dict[str, Any],
    then: list[Record] | None,
    note: dict[str, Any],
    named: Mapping[str, torch.Tensor],
    regroup: bool,
) -> Match:
    """Raise if the optimizer does not fit. With `regroup`, it may have other parameters."""
    keys, live = optimizers.saved_keys(saved), optimizers.parameters(optimizer)
    groups = [group["params"] for group in optimizer.param_groups]
    saved_sizes = [len(group["params"]) for group in saved["param_groups"]]
    names = note.get("names") if keys == list(range(len(keys))) else None
    was = _by_name(names, named, live) if names and len(names) == len(keys) else None
    rest = iter(was or ())
    saved_groups = [[next(rest) for _ in range(size)] for size in saved_sizes] if was else []

    def misfit() -> ValueError:
        return ValueError(
            f"The optimizer '{label(place)}' does not fit the checkpoint: its groups have "
            f"{[*map(len, groups)]} parameters, the saved ones {saved_sizes}. {fixes.UNFREEZING} "
            + fixes.without(place[0])
        )

    grew = 0 < len(saved_sizes) - len(groups) <= note.get("added_groups", 0)
    added = saved_groups[len(groups) :] if grew else []
    if grew and (regroup or optimizers.overrides(optimizer, "add_param_group") or not added):
        raise misfit()
    groups = groups + added
    same_groups = [{*map(id, g)} for g in groups] == [{*map(id, g)} for g in saved_groups]
    if then is not None and len(then) != len(keys):
        raise misfit()
    if was and (same_groups or regroup):
        result = _rekeyed(saved, then, was, groups)._replace(added=added)
    elif list(map(len, groups)) != saved_sizes or added:
        raise misfit()
    else:
        result = Match(saved, then, live, [], list(live))
    _check_shapes(place, result)
    if was and names and not (same_groups or regroup):
        first = next(i for i, parameter in enumerate(was) if parameter is not live[i])
        raise ValueError(
            f"The optimizer '{label(place)}' was saved with {names[first]} as its parameter "
            f"{first}, and now has another there. Build it as it was, or fork into a new folder."
        )
    return result


def _by_name(
    names: list[Any], named: Mapping[str, torch.Tensor], live: list[torch.Tensor]
) -> list[Any] | None:
    """Return the live tensor for each saved name, or None if the names do not settle it."""
    if not any(names):
        return None
    # A parameter that is in no entry has no name, and keeps its position.
    by_position = live if len(live) == len(names) else [None] * len(names)
    found = [named.get(str(n)) if n else p for n, p in zip(names, by_position, strict=True)]
    distinct = {id(parameter) for parameter in found if parameter is not None}
    return found if len(distinct) == len(found) else None


def _rekeyed(
    saved: dict[str, Any], then: list[Any] | None, was: list[Any], groups: list[list[Any]]
) -> Match:
    """Number the saved state as the live optimizer numbers its parameters."""
    live = [parameter for group in groups for parameter in group]
    new_key = {id(parameter): index for index, parameter in enumerate(live)}
    old_key = {id(parameter): index for index, parameter in enumerate(was)}
    state = {}
    for key, value in saved["state"].items():
        if type(key) is not int or not 0 <= key < len(was):
            state[key] = value
        elif id(was[key]) in new_key:
            state[new_key[id(was[key])]] = value
    group_of = {key: group for group in saved["param_groups"] for key in group["params"]}
    new_groups = []
    for index, group in enumerate(groups):
        kept = [old_key[id(parameter)] for parameter in group if id(parameter) in old_key]
        same_index = saved["param_groups"][index : index + 1] if not group else []
        options = dict(group_of[kept[0]] if kept else next(iter(same_index), {}))
        if kept != list(options.get("params", ())):
            options.pop("param_names", None)  # torch then keeps the live ones.
        new_groups.append(options | {"params": [new_key[id(parameter)] for parameter in group]})
    described = then and [then[old_key[id(p)]] if id(p) in old_key else None for p in live]
    in_saved_order = [parameter if id(parameter) in new_key else None for parameter in was]
    rekeyed = saved | {"state": state, "param_groups": new_groups}
    return Match(rekeyed, described, live, [], in_saved_order)


def _check_shapes(place: Place, found: Match) -> None:
    """Compare with the parameters as they were saved, as a fresh optimizer has no state yet."""
    keys = optimizers.saved_keys(found.saved)
    for index, (key, now) in enumerate(zip(keys, found.parameters, strict=True)):
        if found.then is None:
            states = [found.saved["state"].get(key, {}).get(name) for name in _ELEMENTWISE]
            shapes = [state.shape for state in states if is_tensor(state) and state.shape]
        else:
            shapes = [found.then[index].shape] if found.then[index] else []
        for shape in shapes:
            if not torch.nn.parameter.is_lazy(now) and shape != now.shape:
                raise ValueError(
                    f"The optimizer '{label(place)}' does not fit the checkpoint: parameter "
                    f"{index} has shape {tuple(now.shape)} but was saved as {tuple(shape)}. "
                    f"Build the same optimizer. {fixes.without(place[0])}"
                )
