"""Modules: their keys without wrappers, and whether a saved state fits."""

from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from tk_ckpt import _torch
from tk_ckpt._base.tree import Place, label, listing
from tk_ckpt._common.wrappers import strip_wrappers
from tk_ckpt._format.tensor_info import as_tensor
from tk_ckpt._state import fixes

# The norm layers override loading only to upgrade keys from before torch 1.0.
_STOCK = {f"torch.nn.modules.{name}" for name in ("module", "batchnorm", "instancenorm")}
_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)


def _wrapped_name(module: nn.Module | None) -> str | None:
    """Return the attribute under which a wrapper holds its model. It goes by type, not by name."""
    if isinstance(module, _PARALLEL):
        return "module"
    return _torch.compiled_attribute(module)


def unwrap(module: nn.Module) -> nn.Module:
    while name := _wrapped_name(module):
        module = getattr(module, name)
    return module


def _one_of_each_class(root: nn.Module) -> Iterable[nn.Module]:
    """It takes a fraction of the time of `modules()`, which also builds each one's name."""
    found, seen = [root], {id(root)}
    for module in found:
        for _, child in _torch.submodules(module).items():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return {type(module): module for module in found}.values()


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


def state_dict(module: nn.Module, **options: Any) -> Any:
    """Return the module's state dict as it would be without DDP and `torch.compile`."""
    module = unwrap(module)
    state = module.state_dict(**options)
    if not any(map(_wrapped_name, _one_of_each_class(module))):
        return state
    return _renamed(state, lambda key: _saved_key(module, key))


def load_state_dict(module: nn.Module, saved: Any) -> None:
    module = unwrap(module)
    if any(map(_wrapped_name, module.modules())):
        live = module.state_dict()
        keys = {_saved_key(module, key): key for key in [*(_torch.metadata(live) or ()), *live]}
        saved = _renamed(saved, lambda key: keys.get(key, key))
    module.load_state_dict(saved)


def named_parts(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yield a module and those in it, less wrappers, each with the prefix of its keys."""
    module = unwrap(module)
    parts = list(module.named_modules())
    samples = {type(part): part for _, part in parts}.values()
    wrapped = any(_wrapped_name(part) or _torch.checkpointed(part) is not None for part in samples)
    for name, part in parts:
        prefix = f"{name}." if name else ""
        if not wrapped:
            yield prefix, part
        elif not _wrapped_name(part) and _torch.checkpointed(part) is None:
            yield _torch.without_checkpointing(_saved_key(module, prefix)), part


def grown_buffers(
    module: nn.Module, live: Mapping[str, Any], saved: Mapping[str, Any]
) -> dict[str, tuple[nn.Module, str]]:
    """Return the buffers that are None or empty, but had been filled at the save, by key."""
    keys = {
        key
        for key, value in saved.items()
        if (key not in live or _is_empty(live[key]))
        and as_tensor(value) is not None
        and not (key in live and fits(live[key], value))
    }
    return {
        prefix + name: (part, name)
        for prefix, part in (named_parts(module) if keys else ())
        for name in [*_torch.unset_buffers(part), *dict(part.named_buffers(recurse=False))]
        # A norm layer without running statistics was built so on purpose.
        if prefix + name in keys and not hasattr(part, "track_running_stats")
    }


def _is_empty(value: Any) -> bool:
    return type(value) is torch.Tensor and not value.numel()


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


def fits(live: torch.Tensor, saved: Any) -> bool:
    """Tell whether a saved tensor, read or not, can be copied into a live one."""
    tensor = as_tensor(saved)
    return tensor is not None and (live.shape, live.layout) == (tensor.shape, _layout(tensor))


def check_fit(
    place: Place, live: Mapping[str, torch.Tensor], saved: Any, grown: Collection[str]
) -> None:
    if not isinstance(saved, Mapping):
        raise ValueError(f"'{label(place)}' is a module, but what was saved is no state dict.")
    problems = []
    if missing := [key for key in live if key not in saved]:
        problems.append(f"the checkpoint lacks {listing(missing)}")
    if unexpected := [key for key in saved if key not in live and key not in grown]:
        problems.append(f"the module lacks {listing(unexpected)}")
    if misfits := [
        f"{key} has shape {describe_shape(tensor)} but was saved as {describe_shape(saved[key])}"
        for key, tensor in live.items()
        if key in saved and key not in grown and not fits(tensor, saved[key])
    ]:
        problems.append(listing(misfits))
    if problems:
        raise ValueError(
            f"The module '{label(place)}' does not fit the checkpoint: {'; '.join(problems)}. "
            "To resume, build the model as it was at the save. To start a new run from the parts "
            f"that fit, use load_weights. {fixes.without(place[0])}"
        )


def describe_shape(value: Any) -> str:
    if (tensor := as_tensor(value)) is None:
        return "something other than a tensor"
    return f"{tuple(tensor.shape)}" + f" in {_layout(tensor)}" * (_layout(tensor) != torch.strided)


def _layout(tensor: Any) -> torch.layout:
    return getattr(tensor, "layout", torch.strided)
