"""Modules: their keys without wrappers, and whether a saved state fits."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from tk_ckpt import _torch
from tk_ckpt._base.tree import Place, label, listing
from tk_ckpt._base.wrappers import strip_wrappers
from tk_ckpt._format.tensor_info import is_tensor

# The norm layers override loading only to upgrade keys from before torch 1.0.
_STOCK = {f"torch.nn.modules.{name}" for name in ("module", "batchnorm", "instancenorm")}


def _wrapped_name(module: nn.Module | None) -> str | None:
    """Return the attribute under which a wrapper holds its model. It goes by type, not by name."""
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return "module"
    return _torch.compiled_attribute(module)


def unwrap(module: nn.Module) -> nn.Module:
    while name := _wrapped_name(module):
        module = getattr(module, name)
    return module


def _saved_key(root: nn.Module, key: str) -> str:
    parts = []
    module: nn.Module | None = root
    for part in key.split("."):
        if part != _wrapped_name(module):
            parts.append(part)
        if module is not None:
            # Activation checkpointing leaves its own attribute out of the keys.
            inner = _torch.checkpointed(module)
            if inner is not None and _torch.submodule(module, part) is None:
                module = inner
                if part == _wrapped_name(module):
                    parts.pop()
            module = _torch.submodule(module, part)
    return ".".join(parts)


def _renamed(state: Any, rename: Any) -> Any:
    result: Any = OrderedDict((rename(key), value) for key, value in state.items())
    if (versions := _torch.metadata(state)) is not None:
        _torch.set_metadata(result, OrderedDict((rename(key), v) for key, v in versions.items()))
    return result


def state_dict(module: nn.Module) -> Any:
    """Return the module's state dict as it would be without DDP and `torch.compile`."""
    module = unwrap(module)
    state = module.state_dict()
    if not any(map(_wrapped_name, module.modules())):
        return state
    return _renamed(state, lambda key: _saved_key(module, key))


def load_state_dict(module: nn.Module, saved: Any) -> None:
    module = unwrap(module)
    if any(map(_wrapped_name, module.modules())):
        live = module.state_dict()
        keys = {_saved_key(module, key): key for key in [*(_torch.metadata(live) or ()), *live]}
        saved = _renamed(saved, lambda key: keys.get(key, key))
    module.load_state_dict(saved)


def buffer_keys(module: nn.Module) -> set[str]:
    module = unwrap(module)
    live = module.state_dict(keep_vars=True)
    buffers = set(map(id, module.buffers()))
    return {_saved_key(module, key) for key, value in live.items() if id(value) in buffers}


def match_foreign_keys(saved: Any, live: Mapping[str, Any]) -> Any:
    """Rename the keys of a `torch.save` file, whose wrappers can only be told by name."""
    if not isinstance(saved, dict) or saved.keys() == live.keys():
        return saved
    known = {strip_wrappers(key): key for key in live}
    result = _renamed(saved, lambda key: known.get(strip_wrappers(str(key)), key))
    if len(result) != len(saved):
        return saved
    if (versions := _torch.metadata(saved)) is not None:
        prefixes = {strip_wrappers(f"{key}.x"): key for key in _torch.metadata(live) or ()}
        renamed = {prefixes.get(strip_wrappers(f"{key}.x"), key): v for key, v in versions.items()}
        _torch.set_metadata(result, renamed)
    return result


def loads_by_copying(module: nn.Module) -> bool:
    """Tell whether `load_state_dict` would do no more than copy into the state dict's tensors."""
    parts = [part for part in unwrap(module).modules() if not _wrapped_name(part)]
    return all(
        getattr(kind, method).__module__ in _STOCK
        for kind in set(map(type, parts))
        for method in _torch.MODULE_STATE_METHODS
    ) and not any(
        _torch.has_state_hooks(part)
        or not vars(part).keys().isdisjoint(_torch.MODULE_STATE_METHODS)
        for part in parts
    )


def check_fit(place: Place, live: Mapping[str, torch.Tensor], saved: Any) -> None:
    if not isinstance(saved, Mapping):
        raise ValueError(f"'{label(place)}' is a module, but what was saved is no state dict.")
    problems = []
    if missing := [key for key in live if key not in saved]:
        problems.append(f"the checkpoint lacks {listing(missing)}")
    if unexpected := [key for key in saved if key not in live]:
        problems.append(f"the module lacks {listing(unexpected)}")
    if misfits := [
        f"{key} has shape {tuple(tensor.shape)} but was saved as {describe_shape(saved[key])}"
        for key, tensor in live.items()
        if key in saved and not (is_tensor(saved[key]) and saved[key].shape == tensor.shape)
    ]:
        problems.append(listing(misfits))
    if problems:
        raise ValueError(
            f"The module '{label(place)}' does not fit the checkpoint: {'; '.join(problems)}. "
            "Build the same model, or skip it and use load_weights for the parts that fit."
        )


def describe_shape(saved: Any) -> str:
    return str(tuple(saved.shape)) if is_tensor(saved) else "something other than a tensor"
