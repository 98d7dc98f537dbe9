"""Which gradients exist on any rank. One all-reduce of small integers finds out."""

import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from tk_dist._group import (
    Group,
    all_reduce_in,
    gather_objects,
    plain_tensors,
    rank_in,
    size_of,
    to_wire,
    wire_device,
)

# A gradient's code is its dtype's place here, and 0 if there is none. Half precision comes first,
# so that the maximum over ranks is the wider dtype.
_DTYPES = (
    torch.uint8,
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.float64,
    torch.complex32,
    torch.complex64,
    torch.complex128,
)
_HEAD = 3  # The flag, and a checksum of the model with either sign.


class Census(NamedTuple):
    dense: dict[int, torch.dtype]  # By the parameter's position.
    sparse: dict[int, torch.dtype]  # Those that are sparse wherever they exist.
    excused: list[int]  # Ranks that called `excuse`. If there are any, the rest means nothing.
    flag: bool  # Whether any rank passed a true `flag`.


def describe(parameters: Iterable[Tensor]) -> str:
    """Return enough about parameters to tell that two ranks have different models."""
    sizes = [0 if nn.parameter.is_lazy(p) else p.numel() for p in parameters]
    return f"{sum(sizes)} weights in {len(sizes)} tensors"


def check_same_model(descriptions: Sequence[str]) -> None:
    for rank, description in enumerate(descriptions):
        if description != descriptions[0]:
            raise ValueError(
                f"Rank 0's model has {descriptions[0]}, but rank {rank}'s has {description}. "
                "Build the same model on every rank. If these are pipeline stages, pass the ranks "
                "that hold the same stage, as in group=mesh['dp'].get_group()."
            )


def take_census(
    parameters: Sequence[Tensor],
    parts: Sequence[Mapping[int, Tensor]],
    group: Group,
    *,
    flag: bool = False,
) -> Census:
    """Return what the `parts` of all ranks hold. They must have equally many `parameters`."""
    size, description = size_of(group), describe(parameters)
    checksum = zlib.crc32(description.encode()) // 2
    numbers = np.zeros(_HEAD + 2 * len(parameters) + size, np.int32)
    numbers[:_HEAD] = flag, checksum, -checksum
    for part in parts:
        for key, grad in part.items():
            numbers[_HEAD + 2 * key + grad.is_sparse] = _DTYPES.index(grad.dtype)
    if size > 1:
        sent = to_wire(torch.from_numpy(numbers), group)
        all_reduce_in(group, sent, dist.ReduceOp.MAX)
        numbers = sent.cpu().numpy()

    excused = np.flatnonzero(numbers[-size:]).tolist()
    if not excused and numbers[1] != -numbers[2]:  # Lazy modules may have grown to other sizes.
        check_same_model(gather_objects(description, group))
    codes = list(enumerate(numbers[_HEAD:-size].reshape(-1, 2).tolist()))
    return Census(
        {key: _DTYPES[dense] for key, (dense, _) in codes if dense},
        {key: _DTYPES[sparse] for key, (dense, sparse) in codes if sparse and not dense},
        excused,
        bool(numbers[0]),
    )


@plain_tensors()
def excuse(parameter_count: int, group: Group) -> None:
    """Answer the others' `take_census` without waiting, which would hold up an exception."""
    if (size := size_of(group)) > 1:
        start = _HEAD + 2 * parameter_count
        # Made on the device: a copy from the host would wait for the GPU.
        numbers = torch.arange(start + size, device=wire_device(group)) == start + rank_in(group)
        dist.all_reduce(numbers.int(), dist.ReduceOp.MAX, group, async_op=True)
