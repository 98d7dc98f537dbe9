"""Finds the state dict among a file's entries, such as "model" beside "optimizer"."""

from collections import OrderedDict
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch

from tk_ckpt._base.text import some
from tk_ckpt._format.tensor_info import Stored
from tk_ckpt._weights.formats.rebuild import Placeholder, describe

_MAX_DEPTH = 3
_MAX_PICKLED_MODULES = 100_000


def find_weights(
    contents: Any, key: str | None, model_names: Collection[str], label: str
) -> tuple[Mapping[Any, Any], str]:
    """Return the state dict within `contents`, and the key that leads to it."""
    if not isinstance(contents := _as_mapping(contents), Mapping):
        raise ValueError(f"{label} holds {describe(contents)}, not a mapping of weights.")
    entry = contents
    for name in [key] if key in contents else key.split(".") if key else ():
        entry = _as_mapping(entry.get(name)) if isinstance(entry, Mapping) else None
    found = _candidates(entry, key or "", model_names) if isinstance(entry, Mapping) else {}
    if key in found:
        return entry, key
    if not found:
        names = some([repr(name) for name in contents if isinstance(name, str)], 10)
        under = f" under key={key!r}" if key else ""
        raise ValueError(f"{label} has no weights{under}. Its entries are: {names or 'none'}.")
    depth = min(place.count(".") for place in found)
    for name in "state_dict", "model":
        if len(named := [p for p in found if p.split(".")[depth:] == [name]]) == 1:
            return found[named[0]], named[0]
    place, *others = found
    if others:
        raise ValueError(f"{label} has weights under {some([*map(repr, found)], 10)}; pass `key`.")
    return found[place], place


def _candidates(entry: Any, start: str, model_names: Collection[str]) -> dict[str, Any]:
    """Return the mappings at or below `entry` that hold weights, by the keys that lead to them."""
    mappings = [(start, entry, 0)]
    # Both by id, since a pickle can hold one entry any number of times.
    opened: dict[int, Any] = {}
    arrays: dict[int, list[str]] = {}
    for place, mapping, depth in mappings:
        if id(mapping) in arrays:
            continue
        named = {k: v for k, v in mapping.items() if isinstance(k, str) and "_extra_state" not in k}
        arrays[id(mapping)] = [name for name, value in named.items() if _is_array(value)]
        for name, value in named.items() if depth < _MAX_DEPTH else ():
            if id(value) not in opened:
                opened[id(value)] = value, _as_mapping(value)  # The value keeps its id taken.
            if isinstance(inner := opened[id(value)][1], Mapping):
                mappings.append((f"{place}.{name}".lstrip("."), inner, depth + 1))
    # A network's tensors have dotted names, or the model's. A loss or a generator's state has not.
    networks = {i for i, keys in arrays.items() if any("." in k or k in model_names for k in keys)}
    chosen = networks or {i for i, keys in arrays.items() if keys}
    return {place: mapping for place, mapping, _ in mappings if id(mapping) in chosen}


def _is_array(value: Any) -> bool:
    return isinstance(value, (torch.Tensor, np.ndarray, Stored)) or (
        isinstance(value, Placeholder) and value.name.startswith("torch._utils._rebuild")
    )


def _as_mapping(value: Any) -> Any:
    """Return the state dict of a live or a pickled module, and any other value as it is."""
    if isinstance(value, torch.nn.Module):
        return value.state_dict()
    if not _is_pickled_module(value):
        return value
    weights: dict[str, Any] = OrderedDict()
    modules = [("", value)]
    for prefix, module in modules:
        if len(modules) + len(weights) > _MAX_PICKLED_MODULES or len(prefix) > 2000:
            raise ValueError(f"The pickled module {value.name} is too large or contains itself.")
        state = module.state
        unsaved = state.get("_non_persistent_buffers_set")
        for name, tensor in (state["_parameters"] | state["_buffers"]).items():
            if tensor is not None and not (isinstance(unsaved, set) and name in unsaved):
                weights[f"{prefix}{name}"] = tensor
        children = state["_modules"].items()
        modules += [(f"{prefix}{n}.", child) for n, child in children if _is_pickled_module(child)]
    return weights


def _is_pickled_module(value: Any) -> bool:
    match value:
        case Placeholder(state={"_parameters": dict(), "_buffers": dict(), "_modules": dict()}):
            return True
    return False
