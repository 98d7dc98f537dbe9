"""A model's modules and tensors under their names without wrappers."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from tk_ckpt import _torch
from tk_ckpt._common.wrappers import WRAPPER_NAMES

_DATA_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)


def wrapped(module: nn.Module) -> nn.Module | None:
    """Return the module that `module` only wraps, if it is a wrapper."""
    if isinstance(module, _DATA_PARALLEL):
        return _torch.submodules(module)["module"]
    for name in WRAPPER_NAMES:
        if name in _torch.submodules(module):
            if name == "_fsdp_wrapped_module":
                raise TypeError(
                    "FullyShardedDataParallel flattens the parameters; load the weights before "
                    "wrapping the model, or shard it with fully_shard."
                )
            return _torch.submodules(module)[name]
    return None


def own_tensors(module: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield what the module itself puts in a state dict."""
    for name, parameter in _torch.parameter_slots(module).items():
        if parameter is not None:
            yield name, parameter
    for name, buffer in _torch.buffer_slots(module).items():
        if buffer is not None and name not in _torch.non_persistent_buffers(module):
            yield name, buffer


def is_torchs(hook: Callable[..., Any]) -> bool:
    """Tell whether a hook is torch's own. Those neither fail nor look at the loaded values."""
    return str(getattr(hook, "__module__", "")).startswith("torch.")


def has_own_loader(module: nn.Module) -> bool:
    """Tell whether loading `module` runs a hook or a method that is not torch's."""
    return (
        reads_state(module)
        or type(module).set_extra_state is not nn.Module.set_extra_state
        or has_own_post_hook(module)
    )


def reads_state(module: nn.Module) -> bool:
    """Tell whether the module has a custom pre-hook or `_load_from_state_dict`."""
    home = _torch.loader_of(type(module)).__module__
    # These only add or remove BatchNorm's counter.
    harmless = home.startswith(("torch.nn.modules.", "torchvision.ops."))
    return not (harmless and all(map(is_torchs, _torch.load_pre_hooks(module).values())))


def has_own_post_hook(module: nn.Module) -> bool:
    return not all(map(is_torchs, _torch.load_post_hooks(module).values()))


@dataclass
class ModelIndex:
    """A model's modules and tensors by name, with the names of wrappers left out."""

    root: nn.Module
    # The path of every module and tensor.
    names: set[str] = field(default_factory=set)
    # Each module by the prefix of its keys, such as "layer1.0.". Parents come first.
    modules: dict[str, nn.Module] = field(default_factory=dict)
    # Each tensor's module, and its name there.
    slots: dict[str, tuple[nn.Module, str]] = field(default_factory=dict)
    # The slots of each meta tensor, by its id. A tied one has several.
    meta: dict[int, list[tuple[nn.Module, str]]] = field(default_factory=dict)
    with_own_loader: set[int] = field(default_factory=set)  # Modules, by id.
    has_ddp: bool = False

    def tensor(self, name: str) -> Any:
        """Return the tensor of that name as it is now, or `None`."""
        return getattr(*self.slots[name], None) if name in self.slots else None


def index_model(model: nn.Module) -> ModelIndex:
    found = ModelIndex(model)
    fsdp = sys.modules.get("torch.distributed.fsdp")  # Slow to import.
    modules = [("", model)]
    for prefix, module in modules:
        if fsdp and isinstance(module, fsdp.FSDPModule):
            module.reshard()  # type: ignore[operator]  # A forward pass leaves gathered copies.
        if has_own_loader(module):
            found.with_own_loader.add(id(module))
        if (inner := wrapped(module)) is not None:
            modules.append((prefix, inner))
            found.has_ddp |= isinstance(module, nn.parallel.DistributedDataParallel)
            continue
        found.names.add(prefix[:-1])
        found.modules[prefix] = module
        for name, tensor in own_tensors(module):
            found.slots[prefix + name] = module, name
            if tensor.is_meta:
                found.meta.setdefault(id(tensor), []).append((module, name))
        for name, child in _torch.submodules(module).items():
            if child is not None:
                modules.append((f"{prefix}{name}.", child))
    found.names.update(found.slots)
    return found
