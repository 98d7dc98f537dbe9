"""Shards, dtypes and alignment of tensors."""

from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from tk_optim._torch import local


def mesh_of(tensor: Tensor) -> Any:
    """Return a DTensor's device mesh, and `None` for any other tensor."""
    return getattr(tensor, "device_mesh", None)


def fingerprint(tensors: Iterable[Tensor]) -> str:
    """Describe this rank's shards by their sums and some elements. It waits for the device."""
    found = []
    for shard in (local(tensor).detach() for tensor in tensors):
        if shard.layout == torch.strided and not shard.is_meta:
            sample = shard.flatten()[:: shard.numel() // 64 + 1]
            found += [shard.sum(dtype=widened(shard.dtype)).item(), sample.tolist()]
    return repr(found)  # As text, NaN equals itself.


def is_misaligned(tensor: Tensor) -> bool:
    """Return whether a GPU would sum this tensor in another order than a fresh copy of it.

    CUDA's reductions use vector loads, of 16 bytes or 4 elements, only at aligned addresses.
    Gradients that are views into DDP's buckets can start anywhere, and move after a process's
    first step, so a resumed run has them at other addresses than an unbroken one.
    """
    return not tensor.is_cpu and tensor.data_ptr() % max(16, 4 * tensor.itemsize) != 0


def runs(tensors: list[Tensor], limit: int) -> list[slice]:
    """Cut a list into runs of at most `limit` elements in all, or of one larger tensor."""
    starts, size = [0], 0
    for index, tensor in enumerate(tensors):
        if index and size + tensor.numel() > limit:
            starts.append(index)
            size = 0
        size += tensor.numel()
    return [slice(*ends) for ends in pairwise([*starts, len(tensors)])]


def widened(dtype: torch.dtype) -> torch.dtype:
    """Return float32 for a narrower float, and any other dtype as it is."""
    if dtype == torch.complex32:
        return torch.complex64
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype
