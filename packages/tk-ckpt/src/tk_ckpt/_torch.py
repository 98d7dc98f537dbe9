"""The private torch names that this package uses. tests/test_ckpt_torch.py checks each."""

from collections.abc import Sequence
from typing import Any

import torch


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
