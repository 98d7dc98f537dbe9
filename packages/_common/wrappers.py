"""Looking through the wrappers of DDP, FSDP, `torch.compile` and activation checkpointing."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch import nn

FSDP1_CHILD = "_fsdp_wrapped_module"
# Each wrapper's class, and its child. By name, since importing the classes takes seconds.
_CHILDREN = {
    "DataParallel": "module",
    "DistributedDataParallel": "module",
    "OptimizedModule": "_orig_mod",
    "ActivationWrapper": "_checkpoint_wrapped_module",
    "FullyShardedDataParallel": FSDP1_CHILD,
}
# No model has attributes of these names, so a key alone shows that they are a wrapper's.
WRAPPER_NAMES = frozenset(_CHILDREN.values()) - {"module"}


class Slot(NamedTuple):
    """A place in a module that holds a parameter, a buffer or `None`."""

    owner: nn.Module
    key: str
    registry: dict[str, Any]
    is_buffer: bool
    is_saved: bool  # Whether it is in the state dict.

    @property
    def tensor(self) -> Any:
        return self.registry[self.key]


def wrapped_name(module: object) -> str | None:
    """Return the name of the child that `module` wraps, or None if it is no wrapper."""
    return _child_name(type(module))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=1024)
def _child_name(kind: type) -> str | None:
    for base in kind.__mro__:
        if base.__name__ in _CHILDREN and base.__module__.startswith("torch."):
            return _CHILDREN[base.__name__]
    return None


def unwrap(module: nn.Module) -> nn.Module:
    while name := wrapped_name(module):
        module = getattr(module, name)
    return module


def children(module: nn.Module) -> dict[str, nn.Module]:
    """Return a module's unwrapped children. Unlike `named_children`, it keeps repeated ones."""
    return {name: unwrap(child) for name, child in module._modules.items() if child is not None}


def walk(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield each unwrapped module with its state-dict prefix. A shared module comes repeatedly."""
    module = unwrap(module)
    yield prefix, module
    for name, child in children(module).items():
        yield from walk(child, f"{prefix}{name}.")


def own_slots(module: nn.Module) -> Iterator[Slot]:
    # A ScriptModule's parameters and buffers have `items`, but cannot be iterated.
    for key, _ in module._parameters.items():
        yield Slot(module, key, module._parameters, False, True)
    for key, _ in module._buffers.items():
        is_saved = key not in module._non_persistent_buffers_set
        yield Slot(module, key, module._buffers, True, is_saved)


def slots(model: nn.Module) -> dict[str, Slot]:
    """Return all slots by unwrapped name, in the order of `state_dict()`."""
    return {prefix + slot.key: slot for prefix, module in walk(model) for slot in own_slots(module)}


def is_fsdp(module: object) -> bool:
    """Tell whether `fully_shard` was called on this very module."""
    return hasattr(type(module), "_get_fsdp_state")


def original_class(module: nn.Module) -> Any:
    """Return the class that a module had before `fully_shard` gave it another."""
    return next(base for base in type(module).__mro__ if not hasattr(base, "_get_fsdp_state"))


def reshard(modules: Iterable[Any]) -> None:
    """Shard FSDP2's parameters again. A forward pass with no backward leaves some gathered."""
    for module in filter(is_fsdp, modules):
        module.reshard()


def strip_wrappers(key: str) -> str:
    """Return `key` without DDP's leading `module.` and without the other wrappers' names.

    A key alone cannot show that its leading `module.` is a real attribute. Where that matters,
    ask the model.

    Examples:
        >>> strip_wrappers("_orig_mod.module.blocks.0._orig_mod.se_module.weight")
        'blocks.0.se_module.weight'
        >>> strip_wrappers("head.module.weight")
        'head.module.weight'
    """
    *path, leaf = key.split(".")
    path = [name for name in path if name not in WRAPPER_NAMES]
    start = next((i for i, name in enumerate(path) if name != "module"), len(path))
    return ".".join([*path[start:], leaf])
