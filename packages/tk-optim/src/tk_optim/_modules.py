"""Looking through the wrappers of DDP, FSDP2, `torch.compile` and activation checkpointing."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from tk_optim import _torch


def unwrap(module: nn.Module) -> nn.Module:
    for base in type(module).__mro__:
        if base.__name__ in _torch.WRAPPERS and base.__module__.startswith("torch."):
            return unwrap(getattr(module, _torch.WRAPPERS[base.__name__]))
    return module


def children(module: nn.Module) -> dict[str, nn.Module]:
    named = _torch.own_modules(module).items()
    return {name: unwrap(child) for name, child in named if child is not None}


def walk(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield each unwrapped module with its state-dict prefix. A shared module comes repeatedly."""
    module = unwrap(module)
    yield prefix, module
    for name, child in children(module).items():
        yield from walk(child, f"{prefix}{name}.")


def named_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    """Return the parameters by their unwrapped names; a tied one under each of its names."""
    return {
        prefix + name: parameter
        for prefix, owner in walk(module)
        for name, parameter in _torch.own_parameters(owner).items()
        if parameter is not None
    }


def check_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"Pass the model itself, a torch.nn.Module, not a {type(model).__name__}.")


def is_fsdp(module: nn.Module) -> bool:
    """Return whether `fully_shard` was called on this very module."""
    return _torch.is_fsdp_class(type(module))


def reshard(modules: Iterable[Any]) -> None:
    """Shard FSDP2's parameters again. A forward pass with no backward leaves some gathered."""
    for module in filter(is_fsdp, modules):
        module.reshard()


def is_norm(module: nn.Module) -> bool:
    """Recognize a normalization layer by its class name, as every library has its own classes."""
    endings = ("Norm", "Norm1d", "Norm2d", "Norm3d")
    named = any(base.__name__.endswith(endings) for base in type(module).__mro__)
    # timm's ConvNorm and LinearNorm, for example, are blocks that only contain one.
    plain = not isinstance(module, nn.Linear | _torch.Conv)
    return named and plain and not any(list(child.parameters()) for child in module.children())
