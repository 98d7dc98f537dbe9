"""The private torch names that this package uses. tests/test_ckpt_torch.py checks each."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn


def local_shard(dtensor: Any) -> torch.Tensor:
    """Return a DTensor's own memory. `to_local()` would return a view, through autograd."""
    shard: torch.Tensor = dtensor._local_tensor
    return shard


def shard_shape_and_offset(
    shape: Sequence[int], mesh: Any, placements: Sequence[Any]
) -> tuple[Sequence[int], Sequence[int]]:
    """Return the shape of this rank's shard of a DTensor, and where it starts in the whole."""
    # Importing DTensor takes a second, and most scripts never need it.
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    return compute_local_shape_and_global_offset(torch.Size(shape), mesh, placements)


def storage_id(tensor: torch.Tensor) -> int:
    """Identify a tensor's storage. Unlike an address, this also works for an empty one."""
    return tensor.untyped_storage()._cdata


def default_store() -> Any:
    """Return the key-value store through which the ranks of the default group met."""
    return torch.distributed.distributed_c10d._get_default_store()


def write_count(tensor: torch.Tensor) -> int:
    """Return how often a tensor has been written in place. Writes to `.data` do not count."""
    return tensor._version


def negated_view(tensor: torch.Tensor) -> torch.Tensor:
    return torch._neg_view(tensor)


# What `load_weights` needs to walk a model as `load_state_dict` does. The public iterators leave
# out repeated and `None` members, and there is no public way to load one module alone.

NormBase = nn.modules.batchnorm._NormBase
IncompatibleKeys = nn.modules.module._IncompatibleKeys


def submodules(module: nn.Module) -> dict[str, nn.Module | None]:
    return module._modules


def parameter_slots(module: nn.Module) -> dict[str, nn.Parameter | None]:
    return module._parameters


def buffer_slots(module: nn.Module) -> dict[str, torch.Tensor | None]:
    return module._buffers


def non_persistent_buffers(module: nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


def load_pre_hooks(module: nn.Module) -> dict[Any, Any]:
    return module._load_state_dict_pre_hooks


def load_post_hooks(module: nn.Module) -> dict[Any, Any]:
    return module._load_state_dict_post_hooks


def loader_of(kind: type[nn.Module]) -> Any:
    """Return the function with which modules of a class load their own tensors."""
    return kind._load_from_state_dict


def load_own_state(module: nn.Module, *arguments: Any) -> None:
    module._load_from_state_dict(*arguments)


def own_state(module: nn.Module, prefix: str) -> dict[str, Any]:
    """Return what a module puts in a state dict, without its submodules' entries."""
    state: dict[str, Any] = {}
    module._save_to_state_dict(state, prefix, keep_vars=True)
    return state
