"""Modules: their keys without wrappers, and whether a saved state fits."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from tk_ckpt import _torch
from tk_ckpt._common.wrappers import slots, strip_wrappers, wrapped_name
from tk_ckpt._format.tensor_info import as_tensor

# The norm layers override loading only to upgrade keys from before torch 1.0.
_STOCK = {f"torch.nn.modules.{name}" for name in ("module", "batchnorm", "instancenorm")}


def _prefix(module: nn.Module) -> str | None:
    """Return what a wrapper adds to keys. One with hooks, as FSDP1 has, removes that itself."""
    name = wrapped_name(module)
    return name if name and not _torch.has_state_hooks(module) else None


def _unwrap(module: nn.Module) -> nn.Module:
    while name := _prefix(module):
        module = getattr(module, name)
    return module


def _saved_key(root: nn.Module, key: str) -> str:
    parts = []
    module: Any = root
    for part in key.split("."):
        while (name := wrapped_name(module)) not in (None, part):  # Its hooks have removed it.
            module = getattr(module, name)  # type: ignore[arg-type]
        if name is None:
            parts.append(part)
        children = {} if module is None else _torch.submodules(module)
        module = children[part] if part in children else None  # noqa: SIM401 (TorchScript)
    return ".".join(parts)


def _renamed(state: Any, rename: Any) -> Any:
    result: Any = OrderedDict((rename(key), value) for key, value in state.items())
    if (versions := _torch.metadata(state)) is not None:
        _torch.set_metadata(result, OrderedDict((rename(key), v) for key, v in versions.items()))
    return result


def state_dict(module: nn.Module, **options: Any) -> Any:
    """Return the module's state dict as it would be without DDP and `torch.compile`."""
    module = _unwrap(module)
    state = module.state_dict(**options)
    if not any(map(_prefix, module.modules())):
        return state
    return _renamed(state, lambda key: _saved_key(module, key))


def load_state_dict(module: nn.Module, saved: Any) -> None:
    module = _unwrap(module)
    if any(map(_prefix, module.modules())):
        live = module.state_dict()
        keys = {_saved_key(module, key): key for key in [*(_torch.metadata(live) or ()), *live]}
        saved = _renamed(saved, lambda key: keys.get(key, key))
    module.load_state_dict(saved)


def grown_buffers(
    module: nn.Module, live: Mapping[str, Any], saved: Mapping[str, Any]
) -> dict[str, tuple[nn.Module, str]]:
    """Return the buffers that are None or empty, but had been filled at the save, by key."""
    keys = {
        key
        for key, value in saved.items()
        if (key not in live or (type(live[key]) is torch.Tensor and not live[key].numel()))
        and as_tensor(value) is not None
        and not (key in live and fits(live[key], value))
    }
    return {
        key: (slot.owner, slot.key)
        for key, slot in (slots(module).items() if keys else ())
        # A norm layer without running statistics was built so on purpose.
        if key in keys and slot.is_buffer and not hasattr(slot.owner, "track_running_stats")
    }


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
    parts = [part for part in _unwrap(module).modules() if not _prefix(part)]
    return all(
        getattr(kind, method).__module__ in _STOCK
        for kind in set(map(type, parts))
        for method in _torch.MODULE_STATE_METHODS
    ) and not any(
        _torch.has_state_hooks(part)
        or not vars(part).keys().isdisjoint(_torch.MODULE_STATE_METHODS)
        for part in parts
    )


def fits(live: torch.Tensor, saved: Any) -> bool:
    """Tell whether a saved tensor, read or not, can be copied into a live one."""
    tensor = as_tensor(saved)
    return tensor is not None and (live.shape, live.layout) == (tensor.shape, _layout(tensor))


def describe_shape(value: Any) -> str:
    if (tensor := as_tensor(value)) is None:
        return "something other than a tensor"
    return f"{tuple(tensor.shape)}" + f" in {_layout(tensor)}" * (_layout(tensor) != torch.strided)


def _layout(tensor: Any) -> torch.layout:
    return getattr(tensor, "layout", torch.strided)
