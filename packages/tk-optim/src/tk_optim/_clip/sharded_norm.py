"""A norm of DTensors whose bits do not depend on how they are sharded."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tk_optim._tensors import local, widened

# Elements worked on at once: what fits a CPU's cache, and enough to keep a GPU busy.
_CPU_ELEMENTS, _GPU_ELEMENTS = 2**17, 2**25
# Arbitrary, so that a round norm such as 1 is far from where the choice of scale changes.
_OFFSET = 1.2345678


def exact_norm(batches: list[list[Any]], estimate: Tensor, order: float) -> Tensor:
    """Return the 1-norm or 2-norm in float64, given an estimate of it that all ranks share.

    The tensors of a batch have one mesh, placement and dtype, and none is a partial sum.
    They are scaled by a power of two so that their terms add up to just under 2**62. The terms
    are then cut to integers, whose sum is the same in any order. That loses less than 2**-60 of
    the total for each element.
    """
    exponent = torch.frexp(estimate * _OFFSET).exponent.long().clamp(-900, 900)
    # Made from its bits, since `pow` need not be exact.
    scale = ((1023 + int(62 / order) - exponent) << 52).view(torch.float64)
    total = torch.zeros_like(estimate, dtype=torch.int64)
    for tensors in batches:
        mesh, placements = tensors[0].device_mesh, tensors[0].placements
        part = _sum_of_terms(list(map(local, tensors)), scale, order).to(mesh.device_type)
        for dimension, placement in enumerate(placements):
            if not placement.is_replicate():
                dist.all_reduce(part, group=mesh.get_group(dimension))
        total += part.to(total.device)
    scaled = total.double().sqrt() if order == 2 else total.double()
    # Zero, infinity and NaN are the same in any order. The others here are beyond the scales.
    in_range = (estimate > 2.0**-90) & (estimate < 2.0**120)
    return torch.where(in_range, scaled / scale, estimate)


def _sum_of_terms(shards: list[Tensor], scale: Tensor, order: float) -> Tensor:
    device, dtype = shards[0].device, widened(shards[0].dtype)
    limit = _CPU_ELEMENTS if device.type == "cpu" else _GPU_ELEMENTS
    factor = scale.to(device, dtype)
    total = torch.zeros((), dtype=torch.int64, device=device)
    pieces: list[Tensor] = []
    size = 0
    for piece in (piece for shard in shards for piece in shard.flatten().split(limit)):
        pieces.append(piece)
        size += len(piece)
        if size >= limit:
            total += _add_up(pieces, factor, order)
            pieces, size = [], 0
    return total + _add_up(pieces, factor, order) if pieces else total


def _add_up(pieces: list[Tensor], factor: Tensor, order: float) -> Tensor:
    flat = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
    terms = flat.to(factor.dtype) * factor
    return (terms.mul_(terms) if order == 2 else terms.abs_()).long().sum()
