"""Looking through the wrappers of DDP, `torch.compile` and activation checkpointing."""

from collections.abc import Iterator

from torch import nn

# Each wrapper's class, and its child. By name, since importing the classes takes seconds.
_CHILDREN = {
    "DataParallel": "module",
    "DistributedDataParallel": "module",
    "OptimizedModule": "_orig_mod",
    "ActivationWrapper": "_checkpoint_wrapped_module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
}
# No model has attributes of these names, so a key alone shows that they are a wrapper's.
WRAPPER_NAMES = frozenset(_CHILDREN.values()) - {"module"}


def wrapped_name(module: object) -> str | None:
    """Return the name of the child that `module` wraps, or None if it is no wrapper."""
    for base in type(module).__mro__:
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
