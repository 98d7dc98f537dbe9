"""Finds the state dict among a file's entries, such as "model" beside "optimizer"."""

from collections import OrderedDict
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch

from tk_ckpt._base.text import some
from tk_ckpt._format.tensor_info import Stored
from tk_ckpt._weights.formats.rebuild import Placeholder

_PREFERRED = ("state_dict", "model")
# The names under which training scripts save their weights.
_USUAL = {
    *_PREFERRED,
    *("model_state", "model_state_dict", "module", "net", "network", "params", "weights"),
    *("ema", "model_ema", "params_ema", "state_dict_ema", "student", "teacher"),
    *("generator", "discriminator", "blobs"),
}
_MAX_DEPTH = 3
MAX_PICKLED_MODULES = 100_000

Place = tuple[str, ...]


def find_weights(
    contents: Any, key: str | None, model_names: Collection[str], label: str
) -> tuple[Mapping[Any, Any], str]:
    """Return the state dict within `contents`, and the key that leads to it."""
    contents = _as_mapping(contents)
    if not isinstance(contents, Mapping):
        raise ValueError(f"{label} holds {describe(contents)}, not a mapping of weights.")
    if key is not None and isinstance(chosen := _follow(contents, key), Mapping):
        # The entry may itself be a checkpoint, with the weights further down.
        if key and not _is_weights(chosen) and _candidates(chosen):
            return find_weights(chosen, None, model_names, f"{key!r} of {label}")[0], key
        return chosen, key
    found = _candidates(contents)
    if key is not None:
        options = f"Weights are under {_listed(found)}" if found else "Leave `key` out"
        raise ValueError(f"{label} has no weights under key={key!r}. {options}.")
    usual = [place for place in found if place[-1] in _USUAL]
    if not usual:
        has_arrays = any(map(_is_array, contents.values()))
        if _names_layers(contents, model_names) or (has_arrays and not found):
            return contents, ""
        found = {p: w for p, w in found.items() if _names_layers(w, model_names)} or found
    if not found:
        names = [repr(name) for name in contents]
        raise ValueError(f"{label} holds no weights; its entries are: {some(names) or 'none'}.")
    place = _choose(found, usual, label)
    return found[place], ".".join(place)


def describe(value: Any) -> str:
    if isinstance(value, Placeholder):
        return f"an unreadable {value.name}"
    return f"a {type(value).__name__}"


def _choose(found: dict[Place, Mapping[Any, Any]], usual: list[Place], label: str) -> Place:
    top = min(map(len, usual), default=0)
    for name in _PREFERRED:
        if len(named := [p for p in usual if p[-1] == name and len(p) == top]) == 1:
            return named[0]
    # An entry with an unusual name is a candidate too if it shares keys with a usual one.
    rivals = [
        place
        for place, weights in found.items()
        if not usual or place[-1] in _USUAL or not found[usual[0]].keys().isdisjoint(weights)
    ]
    if len(rivals) > 1:
        raise ValueError(
            f"{label} has weights under {_listed(rivals)}; "
            f"choose with `key`, as in key={'.'.join(rivals[0])!r:.80}."
        )
    return rivals[0]


def _listed(places: Collection[Place]) -> str:
    return some([repr(".".join(place)) for place in places], most=10)


def _follow(contents: Any, key: str) -> Any:
    """Return the entry `key`, where dots may lead into nested entries."""
    if key in contents:
        return _as_mapping(contents[key])
    for name in key.split(".") if key else ():
        contents = _as_mapping(contents.get(name)) if isinstance(contents, Mapping) else None
    return contents


def _candidates(contents: Mapping[Any, Any]) -> dict[Place, Mapping[Any, Any]]:
    """Return the nested entries that look like state dicts."""
    found = {}
    # A pickle can hold one entry any number of times, so each is looked at once. By id: the
    # entry, which keeps the id taken, and its state dict if it is one.
    seen: dict[int, tuple[Any, Any]] = {}
    containers: list[tuple[Place, Mapping[Any, Any]]] = [((), contents)]
    for place, container in containers:
        for name, entry in container.items():
            if _is_array(entry) or not isinstance(name, str) or name.endswith("_extra_state"):
                continue
            if id(entry) not in seen and isinstance(mapping := _as_mapping(entry), Mapping):
                is_weights = _is_weights(mapping)
                seen[id(entry)] = entry, mapping if is_weights else None
                if not is_weights and len(place) + 1 < _MAX_DEPTH:
                    containers.append(((*place, name), mapping))
            if weights := seen.get(id(entry), (None, None))[1]:
                found[*place, name] = weights
    return found


def _is_weights(entry: Mapping[Any, Any]) -> bool:
    arrays = sum(map(_is_array, entry.values()))
    holds_more = any(isinstance(entry.get(name), Mapping) for name in _USUAL)
    return arrays > 0 and 2 * arrays >= len(entry) and not holds_more


def _names_layers(entry: Mapping[Any, Any], model_names: Collection[str]) -> bool:
    """Tell a network's tensors from others, such as a loss or a generator's state."""
    names = (str(name) for name, value in entry.items() if _is_array(value))
    return any("." in name or name == "weight" or name in model_names for name in names)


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
        if len(modules) + len(weights) > MAX_PICKLED_MODULES or len(prefix) > 2000:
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
