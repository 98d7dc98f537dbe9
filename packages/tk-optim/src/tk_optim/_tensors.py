"""Treating plain tensors and DTensors alike."""

from typing import Any

import torch
from torch import Tensor


def mesh_of(tensor: Tensor) -> Any:
    """Return a DTensor's device mesh, and `None` for any other tensor."""
    return getattr(tensor, "device_mesh", None)


def local(tensor: Any) -> Tensor:
    """Return this rank's shard of a tensor, sharing its memory. Call it under `no_grad`."""
    shard: Tensor = tensor if mesh_of(tensor) is None else tensor.to_local()
    return shard


def widened(dtype: torch.dtype) -> torch.dtype:
    """Return float32 for a narrower float, and any other dtype as it is."""
    if dtype == torch.complex32:
        return torch.complex64
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype
