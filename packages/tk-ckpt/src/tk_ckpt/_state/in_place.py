"""Giving live tensors, dicts and lists their saved values without replacing them."""

from collections.abc import Hashable
from typing import Any

import torch

from tk_ckpt._base.tensors import identity, local
from tk_ckpt._base.tree import DICTS, children

# The live tensors and containers that have been given a value, with that value.
Filled = dict[Hashable, Any]


def is_real(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value)


def copy_into(live: torch.Tensor, saved: torch.Tensor, filled: Filled) -> None:
    filled[identity(live)] = saved
    with torch.inference_mode(live.is_inference()):
        if local(live).numel():
            local(live).copy_(local(saved))


def same_container(live: Any, saved: Any) -> bool:
    return (type(live) in DICTS and type(saved) in DICTS) or type(live) is type(saved) is list


def updated(live: Any, saved: Any, filled: Filled, top: bool = False) -> Any:
    """Return `saved`, made of the live tensors, dicts and lists where those can hold it.

    One that is in two places, as in `[[]] * 2`, cannot hold two values and is used once.
    """
    if is_real(live) and isinstance(saved, torch.Tensor):
        if filled.get(identity(live), saved) is not saved:
            return saved.to(live.device)
        copy_into(live, saved, filled)
        return live
    items, old = children(saved), children(live)
    if items is None or old is None:
        return saved
    known = dict(old)
    result = {key: updated(known.get(key), item, filled) for key, item in items}
    if type(saved) is tuple:
        return tuple(result.values())
    if (top or type(live) is type(saved)) and same_container(live, saved):
        # Two entries may be one dict on purpose, so those are never parted.
        home = live if top or id(live) not in filled else saved
        filled[id(live)] = live
    else:
        home = saved
    home.clear()
    if type(home) in DICTS:
        for key, item in result.items():
            home[key] = item
        if hasattr(saved, "_metadata") and type(home) is type(saved):
            home._metadata = saved._metadata
    else:
        home.extend(result.values())
    return home
