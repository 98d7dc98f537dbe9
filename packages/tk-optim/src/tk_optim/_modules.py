"""Looking through the wrappers around modules and tensors."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

# By name, since importing these classes takes seconds.
_WRAPPERS = {
    "DataParallel": "module",
    "DistributedDataParallel": "module",
    "OptimizedModule": "_orig_mod",
    "ActivationWrapper": "_checkpoint_wrapped_module",
}


def unwrap(module: nn.Module) -> nn.Module:
    for base in type(module).__mro__:
        if base.__name__ in _WRAPPERS and base.__module__.startswith("torch."):
            return unwrap(getattr(module, _WRAPPERS[base.__name__]))
    return module


def children(module: nn.Module) -> dict[str, nn.Module]:
    return {name: unwrap(child) for name, child in module._modules.items() if child is not None}


def walk(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield each module with the prefix of its keys, free of wrappers. Shared ones repeat."""
    module = unwrap(module)
    yield prefix, module
    for name, child in children(module).items():
        yield from walk(child, f"{prefix}{name}.")


def named_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    """Return the parameters by their unwrapped names; a tied one under each of its names."""
    return {
        prefix + name: parameter
        for prefix, owner in walk(module)
        for name, parameter in owner._parameters.items()
        if parameter is not None
    }


def check_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"Pass the model itself, a torch.nn.Module, not a {type(model).__name__}.")


def is_fsdp(module: nn.Module) -> bool:
    """Tell a module that `fully_shard` was called on."""
    return hasattr(type(module), "_get_fsdp_state")


def reshard(modules: Iterable[Any]) -> None:
    """Put back FSDP2's shards, which a forward pass with no backward leaves swapped out."""
    for module in filter(is_fsdp, modules):
        module.reshard()


def is_norm(module: nn.Module) -> bool:
    """Tell a normalization layer by its name, as every library has classes of its own."""
    endings = ("Norm", "Norm1d", "Norm2d", "Norm3d")
    named = any(base.__name__.endswith(endings) for base in type(module).__mro__)
    # timm's ConvNorm and LinearNorm, for example, are blocks that only contain one.
    plain = not isinstance(module, nn.Linear | nn.modules.conv._ConvNd)
    return named and plain and not any(list(child.parameters()) for child in module.children())


def mesh_of(tensor: Tensor) -> Any:
    """Return a DTensor's device mesh, and `None` for any other tensor."""
    return getattr(tensor, "device_mesh", None)


def local(tensor: Any) -> Tensor:
    """Return this rank's part of a tensor, sharing its memory. Call it under `no_grad`."""
    part: Tensor = tensor if mesh_of(tensor) is None else tensor.to_local()
    return part


def widened(dtype: torch.dtype) -> torch.dtype:
    """Return float32 for a narrower float, and any other dtype as it is."""
    if dtype == torch.complex32:
        return torch.complex64
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype
